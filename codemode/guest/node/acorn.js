// Node's own copy of the parser acorn, for a worker that has no bundle. The host hands its source over.
// `--expose-internals` would reach it too, but weakens the permission model.
"use strict";

const { compileFunction } = require("node:vm");
const { inflateSync } = require("node:zlib");

const source = inflateSync(Buffer.from(process.env.CODEMODE_PARSER, "base64"), { chunkSize: 2 ** 18 });
delete process.env.CODEMODE_PARSER;
compileFunction(source.toString(), ["exports", "module"])(exports, {});
