// Tells the model about work that its script began and the run dropped. The host lists the calls it was sent.
"use strict";

const { callingLineOf } = require("./failures");

const { Set } = globalThis;
const MAX_NOTES = 20;
const MAX_QUOTE = 200;
const WORDING = {
  loser: (where) => `The run did not wait for the losers of the race${where}, and dropped them.`,
  timer: (where) => `The timer set${where} was dropped: the script ended before it was due.`,
  interval: (where) => `The interval set${where} was still running when the script ended, and was dropped.`,
  unref: (where) => `The timer set${where} was dropped: after \`unref\`, nothing waits for it.`,
  text: (where) => `A promise became text or JSON${where}, in place of its result: \`await\` it first.`,
  immediate: () => "A `setImmediate` callback was dropped: the script ended before its turn.",
  described: () => "Part of the value, such as a function, is shown as text, since that is not data.",
};

/** `unfinished` is from `Pending`, and from `Caller.conversions`. */
function notesOn(unfinished, filename, source) {
  if (!unfinished.length) return [];
  const lines = source.split("\n");
  const where = (site) => {
    const line = site && callingLineOf(site, filename);
    const quote = lines[line - 1]?.trim().slice(0, MAX_QUOTE).toWellFormed();
    return quote ? ` at line ${line} (\`${quote}\`)` : "";
  };
  const notes = [...new Set(unfinished.map(({ kind, site }) => WORDING[kind](where(site))))];
  if (notes.length <= MAX_NOTES) return notes;
  const others = notes.splice(MAX_NOTES - 1);
  return [...notes, `Timers, racers or results were dropped on ${others.length} more lines.`];
}

module.exports = { notesOn };
