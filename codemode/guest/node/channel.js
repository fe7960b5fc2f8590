// The worker's socket to the host, as lines of text.
"use strict";

const { Buffer } = require("node:buffer");
const { readSync, writeSync } = require("node:fs");
const { Socket } = require("node:net");
const { reallyExit } = require("node:process");

const READ_BYTES = 2 ** 18;
const NEWLINE = 10;

class Channel {
  /** While it is set, this takes the host's place, with methods `write(text)` and `read(buffer)`. */
  standIn = null;
  /** Whether the real host has sent anything, if only an empty line. */
  hasHeard = false;
  #fd;
  #onLine;
  #socket;
  #buffer = Buffer.allocUnsafeSlow(READ_BYTES);
  #partial = [];
  #keepsAlive = true;

  constructor(fd, onLine) {
    this.#fd = fd;
    this.#onLine = onLine;
    const callback = (size) => {
      this.hasHeard = true;
      this.#take(size);
    };
    const onread = { buffer: this.#buffer, callback };
    this.#socket = new Socket({ fd, writable: false, onread }).on("end", leave).on("error", leave);
  }

  /** Blocks until all is sent. The socket's own `write` would queue the rest for the event loop. */
  write(text) {
    let sent = 0;
    try {
      sent = writeSync(this.#fd, this.standIn ? "" : text); // a rehearsal is to compile Node's code too
    } catch (error) {
      if (error.code !== "EAGAIN") throw error;
    }
    if (this.standIn) this.standIn.write(text);
    else if (sent < Buffer.byteLength(text)) {
      this.#blocking(() => writeAll(this.#fd, Buffer.from(text).subarray(sent)));
    }
  }

  /** Blocks until more has come, and takes it. Otherwise the event loop brings it. */
  receive() {
    const size = this.standIn?.read(this.#buffer) ?? this.#blocking(this.#read);
    this.#take(size || leave());
  }

  /** Whether the socket keeps the event loop from running dry. */
  keepAlive(isWanted) {
    if (isWanted === this.#keepsAlive) return;
    this.#keepsAlive = isWanted;
    if (isWanted) this.#socket.ref();
    else this.#socket.unref();
  }

  /** Node has no public way to block on a socket, and polling it takes over twice as long. */
  #blocking(action) {
    this.#socket._handle.setBlocking(true);
    try {
      return action();
    } finally {
      this.#socket._handle.setBlocking(false);
    }
  }

  #read = () => {
    for (;;) {
      try {
        return readSync(this.#fd, this.#buffer, 0, READ_BYTES, -1);
      } catch (error) {
        if (error.code === "ECONNRESET") return 0;
        if (error.code !== "EINTR") throw error;
      }
    }
  };

  /** Takes the first `size` bytes of the buffer. */
  #take = (size) => {
    const buffer = this.#buffer;
    const end = buffer[size - 1] === NEWLINE ? size - 1 : buffer.lastIndexOf(NEWLINE, size - 1);
    let text = "";
    if (end >= 0 && this.#partial.length) {
      text = Buffer.concat([...this.#partial.splice(0), buffer.subarray(0, end)]).toString();
    } else if (end >= 0) {
      text = buffer.utf8Slice(0, end);
    }
    if (end + 1 < size) this.#partial.push(Buffer.from(buffer.subarray(end + 1, size)));
    for (const line of text.includes("\n") ? text.split("\n") : [text]) {
      if (line) this.#onLine(line);
    }
  };
}

/** The host has gone. */
const leave = () => reallyExit(0);

/** `data` is text or bytes. */
function writeAll(fd, data) {
  let sent = writeSync(fd, data);
  if (sent === Buffer.byteLength(data)) return;
  for (const bytes = Buffer.from(data); sent < bytes.length; ) sent += writeSync(fd, bytes, sent);
}

module.exports = { Channel, writeAll };
