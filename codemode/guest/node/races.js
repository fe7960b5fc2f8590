// Knows which calls and timers are only the losers of a race against a timer. A run need not wait for those.
//
// V8 tells us how many listeners each promise has. The edits of racers.js tell us where those lead that do
// nothing but pass a result on. A promise has lost if every listener is one of those, and leads to such a
// race that is already decided.
"use strict";

const { isPromise } = require("node:util").types;

const { Promise, Set, WeakMap } = globalThis;
const MAX_STEPS = 500; // a longer chain is waited for, since following it could overflow the stack

class PromiseRecord {
  parent = null;
  listeners = 0;
  /** The records of the promises that its idle listeners settle. */
  targets = [];
  /** Whether a timer leads to it. */
  isTimed = false;
  /** For the result of a race: where that was started. */
  raceSite = null;
  isSettled = false;
}

class Races {
  /** The promise that was made last. On entry to an async function or an executor, it is that one's own. */
  newest = null;
  #onDecided;
  #stopWatching = null;
  /** By promise, or by timer. */
  #records = new WeakMap();

  constructor(onDecided) {
    this.#onDecided = onDecided;
  }

  get isWatching() {
    return this.#stopWatching !== null;
  }

  /** Watching slows every promise, so it starts only with the first script that has a race. */
  watch() {
    this.#stopWatching ??= require("node:v8").promiseHooks.createHook({
      init: (promise, parent) => {
        this.newest = promise;
        if (parent) (this.#record(promise).parent = this.#record(parent)).listeners++;
      },
      settled: (promise) => {
        const record = this.#records.get(promise);
        if (!record?.raceSite) return;
        record.isSettled = true;
        this.#onDecided();
      },
    });
  }

  /** If a promise or a timer has lost, the site of a race that it lost. Else null. */
  lostAt(source) {
    const record = this.#records.get(source);
    return record ? lostAt(record, new Set()) : null;
  }

  /** The async function whose promise is `own` awaits or returns `value`. */
  feeds(own, value) {
    if (own && isPromise(value)) link(this.#record(value), this.#record(own));
    return value;
  }

  /** `promise` came from `then`, `catch` or `finally`. */
  chained(promise) {
    const record = this.#records.get(promise);
    if (record?.parent) link(record.parent, record);
    return promise;
  }

  /** `timer` settles `own`. */
  timed(own, timer) {
    if (!own || Object(timer) !== timer) return timer;
    const record = Object.assign(this.#record(timer), { listeners: 1, isTimed: true });
    link(record, this.#record(own));
    return timer;
  }

  /** Stands in for `Promise`, in a call to one of its methods that take many promises. */
  combinators(type) {
    return this.isWatching && type === Promise ? this.#combinators : type;
  }

  #combinators = {
    all: (members) => this.#combine(members, Promise.all(members)),
    allSettled: (members) => this.#combine(members, Promise.allSettled(members)),
    race: (members) => {
      const result = Promise.race(members);
      this.#record(result).raceSite = new Error();
      return this.#combine(members, result);
    },
  };

  #combine(members, result) {
    // Any other iterable may not give the same promises twice.
    const isCollection = Array.isArray(members) || members instanceof Set;
    for (const member of isCollection ? members : []) this.feeds(result, member);
    return result;
  }

  #record(source) {
    let record = this.#records.get(source);
    if (!record) this.#records.set(source, (record = new PromiseRecord()));
    return record;
  }
}

function link(source, target) {
  source.targets.push(target);
  target.isTimed ||= source.isTimed;
}

/** `path` has the records that led here, since promises can wait for each other. */
function lostAt(record, path) {
  if (record.listeners !== record.targets.length || path.has(record) || path.size > MAX_STEPS) return null;
  path.add(record);
  const sites = record.targets.map((target) => {
    if (!target.isSettled) return lostAt(target, path);
    return target.isTimed ? target.raceSite : null;
  });
  path.delete(record);
  return sites.length && sites.every(Boolean) ? sites[0] : null;
}

module.exports = { Races };
