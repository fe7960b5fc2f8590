// The worker's end of the line protocol.
"use strict";

const { nextTick } = require("node:process");
const { Channel } = require("./channel");
const { decode } = require("./values");

const BATCH = 64; // calls to a write, so that the host starts on them while the script makes more

class Bridge {
  isOpen = false;
  onRun = null;
  /** Called when the script pauses after making requests. */
  onPause = null;
  /** By the id of each request: something with a method `answer`, which takes the reply. */
  waiting = new Map();
  #lastId = 0;
  #outbox = "";
  #sincePause = 0;
  /** The start of a long list, which the next reply ends. */
  #parts = [];

  constructor(fd) {
    this.channel = new Channel(fd, this.#dispatch);
  }

  /**
   * Sends `fields`, the inside of a JSON object, and gives its id. The first request goes at once, so that
   * the host works on it while we do our bookkeeping. Those after it go together, when the script pauses.
   */
  request(fields) {
    if (!this.isOpen) throw new Error("tools can be called only while a run lasts");
    const id = ++this.#lastId;
    const line = `{${fields},"id":${id}}\n`;
    if (this.#sincePause % BATCH === 0) this.send(line);
    else this.#outbox += line;
    if (this.#sincePause++ === 0) nextTick(this.#pause);
    return id;
  }

  /** Blocks until the host answers a helper. `args` is an encoded list. */
  ask(name, args) {
    let reply;
    const id = this.request(`"type":"helper","name":"${name}","args":${args}`);
    this.waiting.set(id, { answer: (message) => (reply = message) });
    this.blockUntil(() => reply);
    if (reply.error) throw new (reply.error.type === "TypeError" ? TypeError : Error)(reply.error.message);
    return reply.value;
  }

  blockUntil(isDone) {
    this.send("");
    while (!isDone()) this.channel.receive();
  }

  /** Sends `line` after whatever has been held back. */
  send(line) {
    const text = this.#outbox + line;
    this.#outbox = "";
    if (text) this.channel.write(text);
  }

  #pause = () => {
    this.#sincePause = 0;
    this.send("");
    this.onPause();
  };

  #dispatch = (line) => {
    const message = decode(line);
    if (message.type === "run") return nextTick(this.onRun, message);
    if (message.type === "part") return void this.#parts.push(message);
    if (this.#parts.length) {
      const parts = [...this.#parts.splice(0), message];
      message.value = [].concat(...parts.map(({ value }) => value));
      message.error = parts.find(({ error }) => error)?.error;
    }
    const waiter = this.waiting.get(message.id);
    this.waiting.delete(message.id);
    waiter?.answer(message);
  };
}

module.exports = { Bridge };
