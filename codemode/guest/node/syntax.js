// Parses scripts with acorn, the parser inside Node, and finds the way around its trees.
"use strict";

const { compileFunction } = require("node:vm");
const { inflateSync } = require("node:zlib");
const { Slip } = require("./failures");

// The host hands its source over. `--expose-internals` would reach it too, but weakens the permission model.
const acorn = {};
const acornSource = inflateSync(Buffer.from(process.env.CODEMODE_PARSER, "base64"), { chunkSize: 2 ** 18 });
delete process.env.CODEMODE_PARSER;
compileFunction(acornSource.toString(), ["exports", "module"])(acorn, {});
const { Parser, getLineInfo } = acorn;

const OPTIONS = {
  ecmaVersion: "latest",
  allowAwaitOutsideFunction: true,
  allowReturnOutsideFunction: true,
  allowImportExportEverywhere: true,
};

function parse(source) {
  try {
    return Parser.parse(source, OPTIONS).body;
  } catch (error) {
    throw new Slip("SyntaxError", error.message.replace(/ \(\d+:\d+\)$/, ""), error.loc?.line);
  }
}

const lineAt = (source, offset) => getLineInfo(source, offset).line;
const isFunction = (node) => node.type.includes("Function");

function children(node) {
  const found = [];
  for (const part of Object.values(node)) {
    if (Array.isArray(part)) for (const item of part) item?.type && found.push(item);
    else if (part?.type) found.push(part);
  }
  return found;
}

/** Calls `visit(node, parent)` from the top down. It returns false to leave out what is below. */
function walk(statements, visit) {
  const pending = statements.map((statement) => [statement, null]);
  while (pending.length) {
    const [node, parent] = pending.pop();
    if (visit(node, parent) !== false) for (const child of children(node)) pending.push([child, node]);
  }
}

/** The variables that a declaration or a pattern binds. */
function boundNames(node) {
  if (node?.type === "Identifier") return [node.name];
  const { declarations, properties, elements, id, left, argument, value } = node ?? {};
  if (node?.type.endsWith("Statement") || !node) return [];
  const parts = declarations ?? properties ?? elements ?? [id ?? left ?? argument ?? value];
  return parts.flatMap(boundNames);
}

module.exports = { boundNames, children, isFunction, lineAt, parse, walk };
