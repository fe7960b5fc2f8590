// The worker's end of the line protocol.
"use strict";

const { Buffer } = require("node:buffer");
const { readSync, writeSync } = require("node:fs");
const { Socket } = require("node:net");
const { nextTick, reallyExit } = require("node:process");
const { decode } = require("./values");

const READ_BYTES = 2 ** 18;
const BATCH = 64; // calls to a write, so that the host starts on them while the script makes more
const MAX_SHORTCUTS = 100; // in a row, before the event loop gets a turn
const SPIN_READS = 8;
const MAX_RESTS = 63; // calls without a spin, after spins that saw no reply
const NEWLINE = 10;

class Bridge {
  isOpen = false;
  maySpin = false;
  onRun = null;
  /** Called when the script pauses after making requests. */
  onPause = null;
  /** While it is set, this takes all that would go to the host. */
  standIn = null;
  /** What to call with each reply, by id. */
  waiting = new Map();
  buffer = Buffer.allocUnsafeSlow(READ_BYTES);
  #socket;
  #keepsAlive = true;
  #lastId = 0;
  #outbox = "";
  #unsent = 0;
  #partial = [];
  #shortcuts = 0;
  #rests = 0;
  #penalty = 0;

  constructor(fd) {
    this.fd = fd;
    const onread = { buffer: this.buffer, callback: (size) => void this.receive(size) };
    this.#socket = new Socket({ fd, writable: false, onread });
    this.#socket.on("end", () => reallyExit(0)).on("error", () => reallyExit(0));
    this.#socket._handle.setBlocking(true); // the host has given reads a timeout of a moment
  }

  /** Sends `fields`, the inside of a JSON object, under a new id, once the script next pauses. */
  request(fields, onReply) {
    if (!this.isOpen) throw new Error("tools can be called only while a run lasts");
    const id = ++this.#lastId;
    this.waiting.set(id, onReply);
    this.#outbox += `{"id":${id},${fields}}\n`;
    if (++this.#unsent === 1) nextTick(this.#pause);
    else if (this.#unsent % BATCH === 0) this.#flush();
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
    this.#flush();
    while (!isDone()) this.#read();
  }

  send(line) {
    this.#outbox += line;
    this.#flush();
  }

  #flush() {
    const text = this.#outbox;
    if (!text) return;
    this.#outbox = "";
    if (this.standIn) this.standIn(text);
    else writeAll(this.fd, text);
  }

  #pause = () => {
    this.#unsent = 0;
    this.#flush();
    this.onPause();
  };

  /** Waits a moment for a lone request's reply: a turn of the event loop costs as much as all the rest. */
  readQuickReply() {
    if (this.waiting.size !== 1 || ++this.#shortcuts % MAX_SHORTCUTS === 0) return;
    if (this.maySpin && --this.#rests < 0) this.#spin();
    if (this.waiting.size) this.#read();
  }

  /** Polls: being put to sleep and woken takes longer than most replies do. */
  #spin() {
    const { stackTraceLimit } = Error;
    Error.stackTraceLimit = 0; // each empty read throws
    this.#socket._handle.setBlocking(false);
    for (let tries = SPIN_READS; tries && this.waiting.size; tries--) this.#read();
    this.#socket._handle.setBlocking(true);
    Error.stackTraceLimit = stackTraceLimit;
    // Node cannot yield its core, so a spin in vain may be what kept the host from answering.
    this.#penalty = this.waiting.size ? Math.min(2 * this.#penalty + 1, MAX_RESTS) : 0;
    this.#rests = this.#penalty;
  }

  /** Whether the socket keeps the event loop from running dry. */
  keepAlive(isWanted) {
    if (isWanted !== this.#keepsAlive) this.#socket[isWanted ? "ref" : "unref"]();
    this.#keepsAlive = isWanted;
  }

  #read() {
    let size;
    try {
      size = readSync(this.fd, this.buffer, 0, READ_BYTES, -1);
    } catch (error) {
      if (error.code === "EAGAIN" || error.code === "EINTR") return;
      if (error.code !== "ECONNRESET") throw error;
    }
    this.receive(size || reallyExit(0));
  }

  /** Takes the first `size` bytes of the buffer. */
  receive(size) {
    const { buffer } = this;
    const end = buffer[size - 1] === NEWLINE ? size - 1 : buffer.lastIndexOf(NEWLINE, size - 1);
    let text = "";
    if (end >= 0 && this.#partial.length) {
      text = Buffer.concat([...this.#partial.splice(0), buffer.subarray(0, end)]).toString();
    } else if (end >= 0) {
      text = buffer.utf8Slice(0, end);
    }
    if (end + 1 < size) this.#partial.push(Buffer.from(buffer.subarray(end + 1, size)));
    if (text.includes("\n")) for (const line of text.split("\n")) this.#dispatch(decode(line));
    else if (text) this.#dispatch(decode(text));
  }

  #dispatch(message) {
    if (message.type === "run") return nextTick(this.onRun, message);
    const onReply = this.waiting.get(message.id);
    this.waiting.delete(message.id);
    onReply?.(message);
  }
}

/** `data` is text or bytes. */
function writeAll(fd, data) {
  let sent = writeSync(fd, data);
  if (sent === Buffer.byteLength(data)) return;
  for (const bytes = Buffer.from(data); sent < bytes.length;) sent += writeSync(fd, bytes, sent);
}

module.exports = { Bridge, writeAll };
