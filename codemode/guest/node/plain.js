// The program that the sandbox starts for a plain run: `node FLAGS plain.js SOCKET`. It becomes `node main.js`.
"use strict";

const { closeSync, readSync, writeSync } = require("node:fs");
const Module = require("node:module");
const { resolve } = require("node:path");
const { FOLDER, enterFolder } = require("./folder");
const { answerToNames } = require("./streams");

const NEWLINE = 10;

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
  main._compile(script.replace(/^\ufeff/, ""), path);
  main.loaded = true;
}
