// The worker's end of the line protocol.
"use strict";

const { Buffer } = require("node:buffer");
const { readSync, writeSync } = require("node:fs");
const { Socket } = require("node:net");
const { performance } = require("node:perf_hooks");
const { nextTick, reallyExit } = require("node:process");
const { setImmediate } = require("node:timers");
const { decode } = require("./values");

const READ_BYTES = 2 ** 18;
const SPIN_MILLISECONDS = 0.2;
const MAX_RESTS = 255; // calls without a spin, after spins that saw no reply
const BATCH = 64; // calls to a write, so that the host starts on them while the script makes more
const NEWLINE = 10;

class Bridge {
  isOpen = false;
  maySpin = false;
  onRun = null;
  /** What to call with each reply, by id. */
  waiting = new Map();
  #lastId = 0;
  #outbox = "";
  #unsent = 0;
  #partial = [];
  #buffer = Buffer.allocUnsafeSlow(READ_BYTES);
  #spinUntil = 0;
  #isSpinning = false;
  #rests = 0;
  #penalty = 0;

  constructor(fd) {
    this.fd = fd;
    const onread = { buffer: this.#buffer, callback: (size) => void this.#receive(size) };
    this.socket = new Socket({ fd, writable: false, onread });
    this.socket.on("end", () => reallyExit(0)).on("error", () => reallyExit(0));
  }

  /** Sends `fields`, the inside of a JSON object, under a new id, once the script next pauses. */
  request(fields, onReply) {
    if (!this.isOpen) throw new Error("tools can be called only while a run lasts");
    const id = ++this.#lastId;
    this.waiting.set(id, onReply);
    this.#outbox += `{"id":${id},${fields}}\n`;
    if (++this.#unsent === 1) nextTick(this.#sendRequests);
    else if (this.#unsent >= BATCH) this.send("");
    return id;
  }

  /** Blocks until the host answers a helper. `args` is an encoded list. */
  ask(name, args) {
    let reply;
    this.request(`"type":"helper","name":"${name}","args":${args}`, (message) => (reply = message));
    this.blockUntil(() => reply);
    if (reply.error) throw new (reply.error.type === "TypeError" ? TypeError : Error)(reply.error.message);
    return reply.value;
  }

  blockUntil(isDone) {
    this.send("");
    this.#blocking(() => {
      while (!isDone()) this.#receive(readSync(this.fd, this.#buffer, 0, READ_BYTES, null) || reallyExit(0));
    });
  }

  send(line) {
    const text = this.#outbox + line;
    this.#outbox = "";
    this.#unsent = 0;
    let sent = 0;
    try {
      if (text) sent = writeSync(this.fd, text);
    } catch (error) {
      if (error.code !== "EAGAIN") reallyExit(0);
    }
    if (sent < Buffer.byteLength(text))
      this.#blocking(() => writeAll(this.fd, Buffer.from(text).subarray(sent)));
  }

  /** The event loop needs the socket not to block, so it does only for the length of `action`. */
  #blocking(action) {
    this.socket._handle.setBlocking(true);
    try {
      action();
    } finally {
      this.socket._handle.setBlocking(false);
    }
  }

  #sendRequests = () => {
    this.send("");
    if (this.maySpin && this.waiting.size && --this.#rests < 0) {
      this.#spinUntil = performance.now() + SPIN_MILLISECONDS;
      if (!this.#isSpinning) this.#spin();
    }
  };

  /** Keeps the event loop polling: being put to sleep and woken takes longer than most replies do. */
  #spin = () => {
    this.#isSpinning = this.waiting.size > 0 && performance.now() < this.#spinUntil;
    if (this.#isSpinning) setImmediate(this.#spin);
    // Node cannot yield its core, so a spin in vain may have kept the host from answering.
    else if (this.waiting.size) this.#rests = this.#penalty = Math.min(2 * this.#penalty + 1, MAX_RESTS);
  };

  #receive(size) {
    if (this.#isSpinning && this.#rests < 0 && performance.now() < this.#spinUntil) this.#penalty >>= 1;
    const buffer = this.#buffer;
    const end = buffer.lastIndexOf(NEWLINE, size - 1);
    let lines = [];
    if (end >= 0) {
      const parts = this.#partial.splice(0);
      const text = parts.length ? Buffer.concat([...parts, buffer.subarray(0, end)]) : buffer;
      lines = text.utf8Slice(0, parts.length ? text.length : end).split("\n");
    }
    if (end + 1 < size) this.#partial.push(Buffer.from(buffer.subarray(end + 1, size)));
    for (const line of lines) this.#dispatch(decode(line));
  }

  #dispatch(message) {
    if (message.type === "run") return nextTick(this.onRun, message);
    const onReply = this.waiting.get(message.id);
    this.waiting.delete(message.id);
    onReply?.(message);
  }
}

function writeAll(fd, data) {
  for (let sent = 0; sent < data.length;) sent += writeSync(fd, data, sent);
}

module.exports = { Bridge, writeAll };
