// The program that the sandbox starts for a plain run: `node FLAGS plain.js SOCKET`. It becomes `node main.js`.
"use strict";

const { closeSync, readSync, writeSync } = require("node:fs");
const Module = require("node:module");
const { dirname, resolve } = require("node:path");
const { pathToFileURL } = require("node:url");
const { FOLDER, enterFolder } = require("./folder");
const { answerToNames } = require("./streams");

const NEWLINE = 10;
const UNSETTLED_AWAIT = 13; // Node's exit code for a top-level `await` that never ends

/** Greets the host, reads its one message, and hangs up: a plain program has nothing to say to it. */
function receive(socket) {
  writeSync(socket, '{"type":"ready"}\n');
  const pieces = [];
  do {
    const buffer = Buffer.allocUnsafe(2 ** 16);
    pieces.push(buffer.subarray(0, readSync(socket, buffer) || process.exit(0)));
  } while (pieces.at(-1).at(-1) !== NEWLINE);
  closeSync(socket);
  return JSON.parse(Buffer.concat(pieces));
}

/** Runs a module that has a top-level `await`. Only `import` can, and that takes a URL. */
function importFromMemory(source, path) {
  const url = pathToFileURL(path).href;
  const meta = JSON.stringify({ url, filename: path, dirname: dirname(path) });
  const prelude = source.includes("import.meta") ? `Object.assign(import.meta, ${meta});` : "";
  const text = `${prelude}${source.replace(/^#!/, "//")}\n//# sourceURL=${url}`;
  const reportUnsettled = () => (process.exitCode ??= UNSETTLED_AWAIT);
  const { exit } = process;
  process.exit = (...code) => exit.apply(process.off("exit", reportUnsettled), code);
  process.on("exit", reportUnsettled);
  import(`data:text/javascript;base64,${Buffer.from(text).toString("base64")}`).finally(() =>
    process.off("exit", reportUnsettled),
  );
}

answerToNames();
delete process.env.CODEMODE_PARSER;
delete process.env.CODEMODE_NETWORK;
process.execArgv = [];
const { script, folder } = receive(Number(process.argv[2]));
if (folder) enterFolder();
const path = process.env.TMPDIR ? `${FOLDER}/main.js` : resolve("main.js");
process.argv = [process.argv[0], path];
if (process.env.TMPDIR) {
  Module.runMain();
} else {
  // With no scratch space there is no file for Node to load.
  const main = Object.assign(new Module(path), { id: ".", filename: path, paths: [] });
  process.mainModule = main;
  const source = script.replace(/^\ufeff/, "");
  // Catching this and throwing the others again would have Node quote our line in place of the program's.
  const watch = (error) => {
    if (error?.code !== "ERR_REQUIRE_ASYNC_MODULE") return;
    process.once("uncaughtException", () => importFromMemory(source, path)); // None of it has run.
  };
  process.once("uncaughtExceptionMonitor", watch);
  main._compile(source, path);
  process.off("uncaughtExceptionMonitor", watch);
  main.loaded = true;
}
