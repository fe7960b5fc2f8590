// The calls and timers that a run waits for. As in Node, it lasts until the event loop has nothing left.
"use strict";

const { clearTimeout, setTimeout } = require("node:timers");
const { callOf } = require("./calls");
const { Spinner } = require("./spinning");
const { Timers } = require("./timers");

const { Promise } = globalThis;
const SETTLED = Promise.resolve();
const GRACE_MILLISECONDS = 500;

class Pending {
  #bridge;
  #calls;
  #timers;
  #spinner = new Spinner();
  /** Those made since the script last paused, that no race has claimed. */
  #freshCalls = [];
  /** What the run does not wait for, once its top level has ended. */
  #looseCalls = new Set();
  #looseTimers = [];
  #isWindingDown = false;
  #hasNewAnswers = false;
  #onAllAnswered = null;

  constructor(bridge) {
    this.#bridge = bridge;
    this.#calls = bridge.waiting;
    this.#timers = new Timers(bridge);
    bridge.onPause = () => {
      this.#freshCalls = [];
      this.#hold();
      if (this.#calls.size) this.#spinner.start();
    };
  }

  install() {
    this.#timers.install();
    const { race } = Promise;
    const pending = this;
    Promise.race = function (promises) {
      if (!promises?.[Symbol.iterator]) return race.call(this, promises);
      const racers = [...promises];
      return pending.#referee(racers, race.call(this, racers));
    };
  }

  /**
   * A race against a timer is a script's way to time out. Nobody wants the loser, however long it takes.
   * A call's own promise is known. Any other can only be guessed to wait for what was started just before.
   */
  #referee(racers, winner) {
    const calls = racers.map(callOf).filter(Boolean);
    const others = racers.length - calls.length;
    const timers = others ? this.#timers.fresh.slice(-others) : [];
    if (!timers.length) return winner;
    const wrapped = others > 1 ? this.#freshCalls.splice(0) : [];
    return winner.finally(() => this.#loosen([...calls, ...wrapped], timers));
  }

  #loosen(calls, timers) {
    for (const call of calls) if (this.#calls.has(call)) this.#looseCalls.add(call);
    for (const timer of timers) this.#looseTimers.push(timer);
    this.#hold();
  }

  /** Lets the event loop run dry, unless something that matters is under way. */
  #hold() {
    if (!this.#bridge.isOpen) return;
    let wanted = this.#calls.size;
    if (this.#isWindingDown) {
      wanted -= this.#looseCalls.size;
      for (const timer of this.#looseTimers.splice(0)) timer.unref();
    }
    this.#bridge.channel.keepAlive(wanted > 0);
  }

  begin(maySpin) {
    this.#spinner.isOn = maySpin;
    this.#isWindingDown = false;
    this.#hold();
  }

  noteCall(call) {
    this.#calls.add(call);
    this.#freshCalls.push(call);
  }

  /** What follows from it can wait until the script, whose turn is already queued, has made its next call. */
  noteAnswer(call) {
    if (this.#looseCalls.size) this.#looseCalls.delete(call);
    if (!this.#hasNewAnswers) SETTLED.then(this.#afterAnswers);
    this.#hasNewAnswers = true;
  }

  #afterAnswers = () => {
    this.#hasNewAnswers = false;
    this.#spinner.stop();
    this.#hold();
    if (!this.#calls.size) this.#onAllAnswered?.();
  };

  /** The top level has ended. An interval would never let a script with a value return it. */
  windDown(hasValue) {
    this.#isWindingDown = true;
    this.#loosen([], hasValue ? this.#timers.intervals() : []);
  }

  /** Calls `use` with where the oldest thing that the script waits for was started. That never ends now. */
  locate(use) {
    const [call] = this.#calls.all();
    if (call) call.locate((site) => new Promise(() => use(site)));
    else use(this.#timers.oldestSite());
  }

  /** Drops everything. With `grace`, calls that have started get a moment, so that their outcome is known. */
  abandon(grace, then) {
    this.#spinner.stop();
    this.#timers.endRun();
    this.#bridge.channel.keepAlive(true); // for a session's next run
    const finish = () => {
      clearTimeout(deadline);
      this.#onAllAnswered = null;
      this.#calls.clear();
      this.#looseCalls.clear();
      this.#looseTimers = [];
      then();
    };
    const deadline = grace && this.#calls.size ? setTimeout(finish, GRACE_MILLISECONDS) : undefined;
    if (!deadline) return finish();
    this.#onAllAnswered = finish;
    const cancels = this.#calls.all().map(({ id }) => `{"type":"cancel","id":${id}}\n`);
    this.#bridge.send(cancels.join(""));
  }
}

module.exports = { Pending };
