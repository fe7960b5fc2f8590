// What waits for each of the host's replies. A Map would make a new table each time that it empties, and
// chain the old ones together for the collector to copy. Ids only rise, so an array does the job.
"use strict";

class Waiting {
  size = 0;
  #firstId = 0;
  #slots = [];

  /** `waiter` has the `id` of its request, and a method `answer` for the reply. */
  add(waiter) {
    if (this.size++ === 0) {
      this.#firstId = waiter.id;
      this.#slots = [waiter];
    } else {
      this.#slots[waiter.id - this.#firstId] = waiter;
    }
  }

  has(waiter) {
    return this.#slots[waiter.id - this.#firstId] === waiter;
  }

  take(id) {
    const waiter = this.#slots[id - this.#firstId];
    if (!waiter) return null;
    this.#slots[id - this.#firstId] = null;
    this.size--;
    return waiter;
  }

  /** Oldest first. */
  all() {
    return this.#slots.filter(Boolean);
  }

  clear() {
    this.size = 0;
    this.#slots = [];
  }
}

module.exports = { Waiting };
