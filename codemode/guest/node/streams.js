// Makes `fs` know /dev/stdin and its like. Without /proc they are missing, and Node's permissions refuse them.
"use strict";

const fs = require("node:fs");
const { promisify } = require("node:util");

const STREAMS = new Map(
  ["stdin", "stdout", "stderr"].flatMap((name, fd) =>
    [`/dev/${name}`, `/dev/fd/${fd}`, `/proc/self/fd/${fd}`].map((path) => [path, fd]),
  ),
);

/** Gives each method another meaning where its first argument names a stream. */
function divert(owner, names, meaningOf) {
  for (const name of names) {
    const real = owner[name];
    const meaning = meaningOf(real, name);
    owner[name] = function (path, ...rest) {
      return STREAMS.has(path) ? meaning(STREAMS.get(path), ...rest) : real.call(this, path, ...rest);
    };
  }
}

let isDone = false;

function answerToNames() {
  if (isDone) return;
  isDone = true;
  const whole = ["readFile", "writeFile", "appendFile"];
  divert(fs.promises, whole, (_, name) => promisify(fs[name]));
  divert(fs, [...whole, ...whole.map((name) => `${name}Sync`)], (real) => real);
  divert(fs, ["createReadStream", "createWriteStream"], (real) => (fd, options) => {
    const given = typeof options === "string" ? { encoding: options } : options;
    return real(null, { ...given, fd, autoClose: false });
  });
  divert(fs, ["openSync"], () => (fd) => fd);
}

module.exports = { answerToNames };
