// Changes to a script's text. None may add or remove a line, so that errors name the script's own.
"use strict";

// The order of changes that fall at one offset.
const [CLOSING, INSERTION, OPENING, REPLACEMENT] = [0, 1, 2, 3];

class Edits {
  #changes = [];

  replace(start, end, text) {
    this.#changes.push({ start, end, text, rank: start === end ? INSERTION : REPLACEMENT, size: 0 });
  }

  insert(offset, text) {
    this.replace(offset, offset, text);
  }

  /** Puts text on both sides of a range. Of two around the same range, the first is the outer. */
  wrap({ start, end }, before, after) {
    this.#changes.push({ start, end: start, text: before, rank: OPENING, size: start - end });
    this.#changes.unshift({ start: end, end, text: after, rank: CLOSING, size: end - start });
  }

  applyTo(source) {
    let edited = "";
    let position = 0;
    this.#changes.sort((a, b) => a.start - b.start || a.rank - b.rank || a.size - b.size);
    for (const { start, end, text } of this.#changes) {
      edited += source.slice(position, start) + text + source.slice(start, end).replace(/[^\n]/g, "");
      position = end;
    }
    return edited + source.slice(position);
  }
}

module.exports = { Edits };
