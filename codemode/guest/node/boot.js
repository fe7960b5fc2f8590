// The program that the sandbox starts: `node FLAGS boot.js SOCKET [BUNDLE]`, which are both descriptors.
//
// Scripts share our global object and may redefine what is on it, as `const process = ...` does in a
// session. So each file here takes what it needs when it is loaded.
"use strict";

const [socket, bundle] = process.argv.slice(2).map(Number);
const { Worker } = (bundle ? require("./bundle").openBundle(bundle) : require)("./worker");

const worker = new Worker(socket);
process.argv = [process.argv[0], "script"];
delete process.mainModule;
Error.stackTraceLimit = 30; // enough to reach the script from inside Node
worker.serve();
