// Makes `fs` know /dev/stdin and its like. Without /proc they are missing, and Node's permissions refuse them.
"use strict";

const fs = require("node:fs");
const process = require("node:process");
const { promisify } = require("node:util");

const { createReadStream, read } = fs;
const close = (_, done) => done(); // Descriptor 0 stays open for the next run.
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

/** Node's own `process.stdin` ends once, but each run has its own input. Gives what ends a run's. */
function installStdin() {
  let stream = null;
  const get = () => (stream ??= createReadStream(null, { fd: 0, autoClose: false, fs: { read, close } }));
  Object.defineProperty(process, "stdin", { get, configurable: true, enumerable: true });
  return () => {
    stream?.removeAllListeners().on("error", Boolean).destroy();
    stream = null;
  };
}

module.exports = { answerToNames, installStdin };
