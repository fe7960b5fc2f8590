// Polls for a moment before the event loop sleeps: being woken takes longer than most replies do.
//
// Node has no poll(2), and an empty read throws, which is slow. But its event loop polls in place of
// sleeping while an Immediate is due. Node cannot yield its core either, so a spin may be the very thing
// that keeps the host from answering. Hence two kinds:
//
// - A trial is a chain of Immediates. It is slower to see the reply, but can give up at any moment.
// - Once a trial shows that the host has a core of its own, we hold an Immediate that is counted as due
//   and never queued. No JavaScript runs until the reply, but only a timer can give up, up to a
//   millisecond late.
"use strict";

const { performance } = require("node:perf_hooks");
const { clearInterval, setImmediate, setInterval } = require("node:timers");

const PATIENCE_MILLISECONDS = 0.5;
const MAX_RESTS = 255;

function unqueuedImmediate() {
  const model = setImmediate(() => {}).unref();
  return Object.create(Object.getPrototypeOf(model), Object.getOwnPropertyDescriptors(model));
}

class Spinner {
  isOn = false;
  #held = unqueuedImmediate();
  #isSpinning = false;
  #began = 0;
  #turns = 0;
  #trial = null;
  /** Runs from a trial's success until replies no longer come quickly. */
  #timer = null;
  /** How many waits go without a spin: those still to come, and those after the next spin in vain. */
  #rests = 0;
  #penalty = 0;

  start() {
    if (!this.isOn || this.#isSpinning || --this.#rests >= 0) return;
    this.#isSpinning = true;
    this.#began = performance.now();
    this.#turns = 0;
    if (this.#timer) this.#held.ref();
    else this.#trial ??= setImmediate(this.#turn);
  }

  stop() {
    if (!this.#isSpinning) return;
    this.#isSpinning = false;
    // A reply that the first poll finds proves nothing: the host may have taken our core to send it.
    if (this.#timer) this.#held.unref();
    else if (this.#turns > 1) this.#timer = setInterval(this.#review, 1).unref();
  }

  #turn = () => {
    this.#trial = null;
    if (!this.#isSpinning || this.#timer) return;
    this.#turns++;
    if (this.#isOverdue()) this.#giveUp();
    else this.#trial = setImmediate(this.#turn);
  };

  #review = () => {
    if (!this.#isOverdue()) return void (this.#penalty >>= 1);
    if (this.#isSpinning) this.#giveUp();
    clearInterval(this.#timer);
    this.#timer = null;
  };

  #isOverdue() {
    return performance.now() - this.#began > PATIENCE_MILLISECONDS;
  }

  #giveUp() {
    this.#isSpinning = false;
    this.#held.unref();
    this.#rests = this.#penalty = Math.min(4 * this.#penalty + 3, MAX_RESTS);
  }
}

module.exports = { Spinner };
