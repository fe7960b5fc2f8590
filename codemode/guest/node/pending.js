// The calls and timers that a run waits for. As in Node, it lasts until the event loop has nothing left.
"use strict";

const { nextTick } = require("node:process");
const { clearTimeout, setImmediate, setInterval, setTimeout } = require("node:timers");
const { promisify } = require("node:util");
const { callOf } = require("./calls");
const { Spinner } = require("./spinning");
const { define } = require("./variables");

const { Promise } = globalThis;
const { defineProperty } = Object;
const GRACE_MILLISECONDS = 500;

class Pending {
  #calls;
  #spinner = new Spinner();
  /** The place that set each timer. */
  #timers = new Map();
  /** What was started since the script last paused. */
  #fresh = [];
  /** What the run does not wait for, once its top level has ended. */
  #loose = new Set();
  #isWindingDown = false;
  #onAnswered = null;
  #runsEnded = 0;

  constructor(bridge) {
    this.bridge = bridge;
    this.#calls = bridge.waiting;
    bridge.onPause = () => {
      this.#age();
      this.#hold();
      if (this.#calls.size) this.#spinner.start();
    };
  }

  install() {
    const clear = (timer) => {
      this.#timers.delete(timer);
      clearTimeout(timer);
    };
    define("setTimeout", this.#tracking(setTimeout));
    define("setInterval", this.#tracking(setInterval));
    define("clearTimeout", clear);
    define("clearInterval", clear);
    define("setImmediate", this.#setImmediate);
    globalThis.setTimeout[promisify.custom] = setTimeout[promisify.custom];
    globalThis.setImmediate[promisify.custom] = setImmediate[promisify.custom];

    // A race against a timer is a script's way to time out. Nobody wants the loser, however long it takes.
    const { race } = Promise;
    const pending = this;
    Promise.race = function (promises) {
      if (!promises?.[Symbol.iterator]) return race.call(this, promises);
      const racers = [...promises];
      const winner = race.call(this, racers);
      const entrants = pending.#entrants(racers);
      return entrants.length ? winner.finally(() => pending.#loosen(entrants)) : winner;
    };
  }

  /**
   * The timers and calls behind a race's promises, if there is a timer. A call's own promise is known.
   * Any other can only be guessed to wait for what was started just before the race.
   */
  #entrants(racers) {
    const calls = racers.map(callOf).filter(Boolean);
    const others = racers.length - calls.length;
    const timers = others ? this.#fresh.filter((entrant) => this.#timers.has(entrant)).slice(-others) : [];
    if (!timers.length) return [];
    const wrapped = others > 1 ? this.#fresh.filter((entrant) => this.#calls.has(entrant)) : [];
    return [...timers, ...calls, ...wrapped];
  }

  /** A chain of these that outlived its run would keep a session's next run from ever ending. */
  #setImmediate = (callback, ...args) => {
    const runsEnded = this.#runsEnded;
    const isLive = this.bridge.isOpen;
    const fire = () => isLive && runsEnded === this.#runsEnded && callback(...args);
    return setImmediate(typeof callback === "function" ? fire : callback);
  };

  #tracking(set) {
    const timers = this.#timers;
    return (callback, ...rest) => {
      function fire(...args) {
        if (set === setTimeout) timers.delete(timer);
        callback.apply(this, args);
      }
      const timer = set(typeof callback === "function" ? fire : callback, ...rest);
      const entry = { site: new Error(), repeats: set === setInterval };
      timers.set(timer, entry);
      const refresh = timer.refresh.bind(timer); // it can revive a timer that has fired
      defineProperty(timer, "refresh", { value: () => timers.set(timer, entry) && refresh() });
      if (this.#fresh.push(timer) === 1) nextTick(this.#age);
      if (!this.bridge.isOpen) clearTimeout(timer);
      return timer;
    };
  }

  #age = () => void (this.#fresh = []);

  #loosen(entrants) {
    for (const entrant of entrants) {
      if (this.#calls.has(entrant) || this.#timers.has(entrant)) this.#loose.add(entrant);
    }
    this.#hold();
  }

  addCall(call) {
    this.#calls.add(call);
    this.#fresh.push(call);
  }

  /** False if the script is no longer there to take the reply. */
  noteAnswer() {
    this.#spinner.stop();
    if (!this.#calls.size && !this.bridge.isOpen) this.#onAnswered?.();
    else if (!this.#calls.size || this.#isWindingDown) this.#hold();
    return this.bridge.isOpen;
  }

  /** Lets the event loop run dry, unless something that matters is under way. */
  #hold() {
    if (!this.bridge.isOpen) return;
    let wanted = this.#calls.size;
    if (this.#isWindingDown) {
      for (const entrant of this.#loose) {
        if (this.#calls.has(entrant)) wanted--;
        else entrant.unref?.();
      }
    }
    this.bridge.channel.keepAlive(wanted > 0);
  }

  begin(maySpin) {
    this.#spinner.isOn = maySpin;
    this.#isWindingDown = false;
    this.#hold();
  }

  /** The top level has ended. An interval would never let a script with a value return it. */
  windDown(hasValue) {
    this.#isWindingDown = true;
    this.#loosen([...this.#timers].flatMap(([timer, { repeats }]) => (hasValue && repeats ? [timer] : [])));
  }

  /** Calls `use` with where the oldest thing that the script waits for was started. That never ends now. */
  locate(use) {
    const [call] = this.#calls.all();
    if (call) call.locate((site) => new Promise(() => use(site)));
    else use([...this.#timers.values()][0]?.site);
  }

  /** Drops everything. With `grace`, calls that have started get a moment, so that their outcome is known. */
  abandon(grace, then) {
    this.#runsEnded++;
    this.#spinner.stop();
    this.bridge.channel.keepAlive(true);
    for (const timer of this.#timers.keys()) clearTimeout(timer);
    const finish = () => {
      clearTimeout(deadline);
      this.#onAnswered = null;
      for (const collection of [this.#calls, this.#timers, this.#loose])
        collection.clear();
      then();
    };
    const deadline = grace && this.#calls.size ? setTimeout(finish, GRACE_MILLISECONDS) : undefined;
    if (!deadline) return finish();
    this.#onAnswered = finish;
    this.bridge.send(this.#calls.all().map(({ id }) => `{"type":"cancel","id":${id}}\n`).join(""));
  }
}

module.exports = { Pending };
