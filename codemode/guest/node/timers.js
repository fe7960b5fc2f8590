// A script's timers: Node's own, but they end with their run, and we know where each was set.
"use strict";

const { nextTick } = require("node:process");
const { clearTimeout, setImmediate, setInterval, setTimeout } = require("node:timers");
const { promisify } = require("node:util");
const { define } = require("./variables");

const { defineProperty } = Object;

class Timers {
  /** Those set since the script last paused. */
  fresh = [];
  #bridge;
  /** The place that set each timer, and whether it repeats. */
  #live = new Map();
  #runsEnded = 0;

  constructor(bridge) {
    this.#bridge = bridge;
  }

  install() {
    const clear = (timer) => {
      this.#live.delete(timer);
      clearTimeout(timer);
    };
    define("setTimeout", this.#tracking(setTimeout));
    define("setInterval", this.#tracking(setInterval));
    define("setImmediate", this.#setImmediate);
    define("clearTimeout", clear);
    define("clearInterval", clear);
    globalThis.setTimeout[promisify.custom] = setTimeout[promisify.custom];
    globalThis.setImmediate[promisify.custom] = setImmediate[promisify.custom];
  }

  intervals() {
    return [...this.#live].filter(([, { repeats }]) => repeats).map(([timer]) => timer);
  }

  oldestSite() {
    return this.#live.values().next().value?.site;
  }

  endRun() {
    this.#runsEnded++;
    for (const timer of this.#live.keys()) clearTimeout(timer);
    this.#live.clear();
  }

  #tracking(set) {
    const live = this.#live;
    const repeats = set === setInterval;
    return (callback, ...rest) => {
      function fire(...args) {
        if (!repeats) live.delete(timer);
        callback.apply(this, args);
      }
      const timer = set(typeof callback === "function" ? fire : callback, ...rest); // or Node refuses it
      const entry = { site: new Error(), repeats };
      const refresh = timer.refresh.bind(timer); // it can revive a timer that has fired
      defineProperty(timer, "refresh", { value: () => live.set(timer, entry) && refresh() });
      if (this.fresh.push(timer) === 1) nextTick(() => (this.fresh = []));
      if (this.#bridge.isOpen) live.set(timer, entry);
      else clearTimeout(timer);
      return timer;
    };
  }

  /** A chain of these that outlived its run would keep a session's next run from ever ending. */
  #setImmediate = (callback, ...args) => {
    const run = this.#bridge.isOpen ? this.#runsEnded : null;
    const fire = () => run === this.#runsEnded && callback(...args);
    return setImmediate(typeof callback === "function" ? fire : callback);
  };
}

module.exports = { Timers };
