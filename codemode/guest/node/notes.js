// Tells the model about work that its script began and the run dropped. The host lists the calls it was sent.
"use strict";

const { callingLineOf } = require("./failures");

const { Set } = globalThis;
const MAX_NOTES = 20;
const MAX_QUOTE = 200;

/** `unfinished` is from `Pending`. `isCutShort` says that an error or `process.exit` ended the run. */
function notesOn(unfinished, isCutShort, filename, source) {
  const lines = unfinished.length ? source.split("\n") : [];
  const at = (site) => {
    const line = callingLineOf(site, filename);
    const quote = lines[line - 1]?.trim().slice(0, MAX_QUOTE).toWellFormed();
    return quote ? ` at line ${line} (\`${quote}\`)` : "";
  };
  const note = ({ site, repeats, lostAt }) => {
    if (lostAt) return `The run did not wait for the losers of the race${at(lostAt)}, and dropped them.`;
    if (!repeats) return `The timer set${at(site)} was dropped: the script ended before it was due.`;
    const cause = isCutShort ? "the script ended" : "nothing clears it";
    return `The interval set${at(site)} was dropped: ${cause}.`;
  };
  const notes = [...new Set(unfinished.map(note))];
  if (notes.length <= MAX_NOTES) return notes;
  const others = notes.splice(MAX_NOTES - 1);
  return [...notes, `Timers or racers were dropped on ${others.length} more lines.`];
}

module.exports = { notesOn };
