// The calls and timers that a run waits for. As in Node, it lasts until the event loop has nothing left.
"use strict";

const { nextTick } = require("node:process");
const { clearTimeout, setInterval, setTimeout } = require("node:timers");
const { promisify } = require("node:util");
const { Spinner } = require("./spinning");
const { define } = require("./variables");

const { Promise } = globalThis;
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
    globalThis.setTimeout[promisify.custom] = setTimeout[promisify.custom];

    // A race against a timer is a script's way to time out. Nobody wants the loser, however long it takes.
    const { race } = Promise;
    const pending = this;
    Promise.race = function (promises) {
      const winner = race.call(this, promises);
      const entrants = pending.#fresh;
      if (!entrants.some((entrant) => pending.#timers.has(entrant))) return winner;
      return winner.finally(() => pending.#loosen(entrants));
    };
  }

  #tracking(set) {
    const timers = this.#timers;
    return (callback, ...rest) => {
      function fire(...args) {
        if (set === setTimeout) timers.delete(timer);
        callback.apply(this, args);
      }
      const timer = set(typeof callback === "function" ? fire : callback, ...rest);
      timers.set(timer, { site: new Error(), repeats: set === setInterval });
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
