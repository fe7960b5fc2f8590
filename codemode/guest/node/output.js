// `console` and the standard streams. Node's own queue what a full pipe will not take, and a kill loses that.
"use strict";

const { Console } = require("node:console");
const process = require("node:process");
const { Writable } = require("node:stream");
const { writeAll } = require("./channel");
const { define } = require("./variables");

// A model cannot click on `[Object]` or `... 900 more items`. The host shortens long output.
const IN_FULL = { depth: 20, maxArrayLength: null, maxStringLength: null };

function installOutput(bridge, caller) {
  const print = (fd, data) => bridge.isOpen && !bridge.channel.standIn && writeAll(fd, data);
  const streams = {};
  for (const [name, fd] of Object.entries({ stdout: 1, stderr: 2 })) {
    const write = (chunk, _encoding, done) => {
      print(fd, chunk);
      done();
    };
    Object.defineProperty(process, name, { value: Object.assign(new Writable({ write }), { fd }) });
    streams[name] = { write: (text) => print(fd, text) }; // a Writable would hoard callbacks
  }
  const console = new Console({ ...streams, ignoreErrors: false, colorMode: false, inspectOptions: IN_FULL });
  const { log } = console;
  console.log = (...values) => log(...values.map((value) => caller.settle(value)));
  define("console", console);
  return (text) => print(1, text);
}

module.exports = { installOutput };
