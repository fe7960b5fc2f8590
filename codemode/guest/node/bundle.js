// A bundle holds the guest's modules with their bytecode, which spares each worker from compiling them.
//
// Run as a program, this writes one to standard output. It must have the same V8 flags as the workers.
// A bundle is a line of JSON with each module's name and two sizes, and then each one's source and bytecode.
"use strict";

const fs = require("node:fs");
const { Script } = require("node:vm");

/** Gives a `require` for the modules of the bundle that is open as `fd`, and closes that. */
function openBundle(fd) {
  const bytes = fs.readFileSync(fd);
  fs.closeSync(fd);
  let end = bytes.indexOf("\n") + 1;
  const next = (size) => bytes.subarray(end, (end += size));
  const bodies = { __proto__: null };
  for (const [name, sourceSize, codeSize] of JSON.parse(bytes.toString("utf8", 0, end))) {
    // V8 checks the bytecode against its own version and flags, and compiles the source if they differ.
    const source = next(sourceSize).toString();
    const script = new Script(source, { filename: pathOf(name), cachedData: next(codeSize) });
    bodies[name] = script.runInThisContext();
  }
  return requiring(bodies, require);
}

/** It is apart from `openBundle` so that it does not keep the bundle's bytes alive. */
function requiring(bodies, requireOther) {
  const modules = { __proto__: null };
  return function require(name) {
    if (!bodies[name]) return requireOther(name);
    if (!modules[name]) {
      const module = (modules[name] = { exports: {} });
      bodies[name](module.exports, require, module);
    }
    return modules[name].exports;
  };
}

const pathOf = (name) => `${__dirname}${name.slice(1)}.js`;

/** The source of each module that `name` needs, and its own, by name. */
function gather(name, sources) {
  if (sources.has(name)) return sources;
  sources.set(name, fs.readFileSync(pathOf(name), "utf8"));
  for (const [, other] of sources.get(name).matchAll(/\brequire\("(\.\/\w+)"\)/g)) gather(other, sources);
  return sources;
}

function writeBundle() {
  const { setFlagsFromString } = require("node:v8");
  const acorn = process.binding("natives")["internal/deps/acorn/acorn/dist/acorn"];
  const entries = [...gather("./worker", new Map([["./acorn", acorn]]))].map(([name, text]) => {
    const source = `(function (exports, require, module) {${text}\n})`;
    setFlagsFromString("--no-lazy"); // V8 would otherwise compile a function only when it is first called.
    const script = new Script(source, { filename: pathOf(name) });
    setFlagsFromString("--lazy");
    return [name, Buffer.from(source), script.createCachedData()];
  });
  const index = entries.map(([name, source, code]) => [name, source.length, code.length]);
  process.stdout.write(`${JSON.stringify(index)}\n`);
  process.stdout.write(Buffer.concat(entries.flatMap(([, ...parts]) => parts)));
}

if (require.main === module) writeBundle();
module.exports = { openBundle };
