// A script's timers: Node's own, but they end with their run, and we know where each was set.
"use strict";

const { clearImmediate, clearTimeout, setImmediate, setInterval, setTimeout } = require("node:timers");
const { promisify } = require("node:util");
const { define } = require("./variables");

const { defineProperties } = Object;

class Timers {
  /** For each timer that has yet to fire: the `site` that set it, and whether it `repeats`. */
  live = new Map();
  /** The immediates that have yet to run. */
  immediates = new Set();
  /** How many timers and immediates have ever been set. */
  started = 0;
  #bridge;

  constructor(bridge) {
    this.#bridge = bridge;
  }

  install() {
    define("setTimeout", this.#tracking(setTimeout));
    define("setInterval", this.#tracking(setInterval));
    define("setImmediate", this.#setImmediate);
    define("clearImmediate", this.#clearImmediate);
    define("clearTimeout", this.#clear);
    define("clearInterval", this.#clear);
    globalThis.setTimeout[promisify.custom] = setTimeout[promisify.custom];
    globalThis.setImmediate[promisify.custom] = setImmediate[promisify.custom];
  }

  endRun() {
    this.immediates.clear();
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

  /** One that outlives its run does nothing, or a chain of them would keep the next run from ever ending. */
  #setImmediate = (callback, ...args) => {
    const fire = () => this.immediates.delete(immediate) && callback.apply(immediate, args);
    const immediate = setImmediate(typeof callback === "function" ? fire : callback);
    if (this.#bridge.isOpen) this.immediates.add(immediate);
    this.started++;
    return immediate;
  };

  #clearImmediate = (immediate) => {
    this.immediates.delete(immediate);
    clearImmediate(immediate);
  };
}

module.exports = { Timers };
