// The calls and timers that a run waits for. As in Node, it lasts until the event loop has nothing left.
"use strict";

const { nextTick } = require("node:process");
const { clearTimeout, setTimeout } = require("node:timers");
const { Races } = require("./races");
const { Timers } = require("./timers");

const { Promise, Set } = globalThis;
const SETTLED = Promise.resolve();
const GRACE_MILLISECONDS = 500;

class Pending {
  races = new Races(() => this.#reviewSoon());
  #bridge;
  #calls;
  #timers;
  #callsMade = 0;
  /** What the run does not wait for, once its top level has ended. */
  #looseCalls = new Set();
  #looseTimers = new Set();
  #isWindingDown = false;
  #dropsIntervals = false;
  #isReviewDue = false;
  #hasNewAnswers = false;
  #onAnswers = null;

  constructor(bridge) {
    this.#bridge = bridge;
    this.#calls = bridge.waiting;
    this.#timers = new Timers(bridge);
    this.#timers.install();
    bridge.onPause = () => this.#hold();
  }

  /** How many calls, timers and immediates have ever been started. */
  get started() {
    return this.#callsMade + this.#timers.started;
  }

  begin() {
    this.#isWindingDown = this.#dropsIntervals = false;
    this.#hold();
  }

  noteCall(call) {
    this.#calls.set(call.id, call);
    this.#callsMade++;
  }

  /** What follows from it can wait until the script, whose turn is already queued, has made its next call. */
  noteAnswer(call) {
    if (this.#looseCalls.size) this.#looseCalls.delete(call);
    if (!this.#hasNewAnswers) SETTLED.then(this.#afterAnswers);
    this.#hasNewAnswers = true;
  }

  #afterAnswers = () => {
    this.#hasNewAnswers = false;
    this.#hold();
    this.#onAnswers?.();
  };

  /** Lets the event loop run dry, unless a call that matters is under way. */
  #hold() {
    if (this.#bridge.isOpen) this.#bridge.channel.keepAlive(this.#calls.size > this.#looseCalls.size);
  }

  /** The top level has ended. `dropsIntervals` says not to wait for those that are running. */
  windDown(dropsIntervals) {
    this.#isWindingDown = true;
    this.#dropsIntervals = dropsIntervals;
    if (dropsIntervals || this.races.isWatching) this.#reviewSoon();
  }

  /** Promises take a few microtasks to link up, and a tick comes after all of those. */
  #reviewSoon() {
    if (!this.#isWindingDown || this.#isReviewDue) return;
    this.#isReviewDue = true;
    SETTLED.then(() => nextTick(() => this.review()));
  }

  /** Decides afresh what is loose, since a loser may have gained a listener. Says whether work remains. */
  review() {
    this.#isReviewDue = false;
    if (!this.#isWindingDown || !this.#bridge.isOpen) return false;
    let hasWork = false;
    for (const [timer, { repeats }] of this.#timers.live) {
      const isLoose = repeats ? this.#dropsIntervals : this.races.lostAt(timer);
      if (isLoose && timer.hasRef()) this.#looseTimers.add(timer.unref());
      if (!isLoose && this.#looseTimers.delete(timer)) timer.ref();
      hasWork ||= timer.hasRef();
    }
    this.#looseCalls = new Set(this.#losingCalls());
    this.#hold();
    return hasWork || this.#calls.size > this.#looseCalls.size;
  }

  #losingCalls() {
    return [...this.#calls.values()].filter(({ promise }) => this.races.lostAt(promise));
  }

  /** What is dropped if the run ends now. Each has a `kind`, and most have the `site` that started it. */
  unfinished() {
    const unfinished = [];
    const loser = (site) => site && { kind: "loser", site };
    for (const [timer, { site, repeats }] of this.#timers.live) {
      const wasUnrefed = !timer.hasRef() && !this.#looseTimers.has(timer);
      const kind = wasUnrefed ? "unref" : repeats ? "interval" : "timer";
      unfinished.push(loser(this.races.lostAt(timer)) ?? { kind, site });
    }
    for (const { promise } of this.#losingCalls()) unfinished.push(loser(this.races.lostAt(promise)));
    if (this.#timers.immediates.size) unfinished.push({ kind: "immediate" });
    return unfinished;
  }

  /** Calls `use` with where the oldest thing that the script waits for was started. That never ends now. */
  locate(use) {
    const [call] = this.#calls.values();
    if (call) call.locate((site) => new Promise(() => use(site)));
    else use(this.#timers.live.values().next().value?.site);
  }

  /**
   * Drops the timers, and calls `then` once the calls under way are answered, or have all been silent for a
   * moment. After a failure, those that the host has not started are cancelled.
   */
  close(hasFailed, then) {
    this.#timers.endRun();
    this.#looseTimers.clear();
    this.#looseCalls = new Set(hasFailed ? [] : this.#losingCalls());
    this.#bridge.channel.keepAlive(true); // until the next run, or the end of file
    let deadline;
    const finish = () => {
      clearTimeout(deadline);
      this.#onAnswers = null;
      this.#calls.clear();
      this.#looseCalls.clear();
      then();
    };
    if (this.#calls.size === this.#looseCalls.size) return finish();
    deadline = setTimeout(finish, GRACE_MILLISECONDS);
    this.#onAnswers = () => (this.#calls.size > this.#looseCalls.size ? deadline.refresh() : finish());
    const cancel = (id) => `{"type":"cancel","id":${id}}\n`;
    if (hasFailed) this.#bridge.send([...this.#calls.keys()].map(cancel).join(""));
  }
}

module.exports = { Pending };
