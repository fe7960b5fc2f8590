// A script's timers: Node's own, but they end with their run, and we know where each was set.
"use strict";

const { clearTimeout, setImmediate, setInterval, setTimeout } = require("node:timers");
const { promisify } = require("node:util");
const { define } = require("./variables");

const { defineProperties } = Object;

class Timers {
  /** For each timer that has yet to fire: the `site` that set it, and whether it `repeats`. */
  live = new Map();
  /** How many timers and immediates have ever been set. */
  started = 0;
  #bridge;
  #runsEnded = 0;

  constructor(bridge) {
    this.#bridge = bridge;
  }

  install() {
    define("setTimeout", this.#tracking(setTimeout));
    define("setInterval", this.#tracking(setInterval));
    define("setImmediate", this.#setImmediate);
    define("clearTimeout", this.#clear);
    define("clearInterval", this.#clear);
    globalThis.setTimeout[promisify.custom] = setTimeout[promisify.custom];
    globalThis.setImmediate[promisify.custom] = setImmediate[promisify.custom];
  }

  endRun() {
    this.#runsEnded++;
    for (const timer of this.live.keys()) clearTimeout(timer);
    this.live.clear();
  }

  #clear = (timer) => {
    const isId = typeof timer === "number" || typeof timer === "string";
    this.live.delete(isId ? [...this.live.keys()].find((other) => +other === +timer) : timer);
    clearTimeout(timer);
  };

  #tracking(set) {
    const { live } = this;
    const repeats = set === setInterval;
    return (callback, ...rest) => {
      function fire(...args) {
        if (!repeats) live.delete(timer);
        callback.apply(this, args);
      }
      const timer = set(typeof callback === "function" ? fire : callback, ...rest); // or Node refuses it
      const entry = { site: new Error(), repeats };
      const refresh = timer.refresh.bind(timer); // it can revive a timer that has fired
      defineProperties(timer, {
        refresh: { value: () => live.set(timer, entry) && refresh() },
        close: { value: () => this.#clear(timer) ?? timer },
      });
      this.started++;
      if (this.#bridge.isOpen) live.set(timer, entry);
      else clearTimeout(timer);
      return timer;
    };
  }

  /** A chain of these that outlived its run would keep a session's next run from ever ending. */
  #setImmediate = (callback, ...args) => {
    const run = this.#bridge.isOpen ? this.#runsEnded : null;
    const fire = () => run === this.#runsEnded && callback(...args);
    this.started++;
    return setImmediate(typeof callback === "function" ? fire : callback);
  };
}

module.exports = { Timers };
