// Changes to a script's text. None may add or remove a line, so that errors name the script's own.
"use strict";

class Edits {
  #changes = [];

  replace(start, end, text) {
    this.#changes.push({ start, end, text });
  }

  insert(offset, text) {
    this.replace(offset, offset, text);
  }

  applyTo(source) {
    let edited = "";
    let position = 0;
    for (const { start, end, text } of this.#changes.sort((a, b) => a.start - b.start || a.end - b.end)) {
      edited += source.slice(position, start) + text + source.slice(start, end).replace(/[^\n]/g, "");
      position = end;
    }
    return edited + source.slice(position);
  }
}

module.exports = { Edits };
