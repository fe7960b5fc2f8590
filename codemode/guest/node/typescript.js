// Reads a script as JavaScript, or else as TypeScript. Node blanks types out, so positions hold.
"use strict";

const { stripTypeScriptTypes } = require("node:module");
const { version } = require("node:process");
const { Slip } = require("./failures");
const { parse } = require("./syntax");

// `new Set<string>(names)` is also JavaScript, in which it makes two comparisons.
const GENERIC_CALL = /[\w$]<[\w${[][^\n()]{0,200}>\(/;
// Only to choose between two error messages: keywords, annotations, generics and `!`.
const TYPE_SYNTAX = [
  /\b(interface|type|enum|namespace|declare|abstract|implements|as|satisfies|private|public)\s+[\w{]/,
  /(\b(const|let|var)\s+[\w$]+|[(,]\s*[\w$]+\??|\))\s*:\s*[A-Za-z{[]/,
  /\w<[\w{[].{0,200}>|[\w)\]]![.;)]/,
];
// Node strips a script as a module, in which a top-level `return` is an error.
const WRAPPER = "async function script() {";

function strip(source) {
  try {
    return stripTypeScriptTypes(source);
  } catch (error) {
    if (!error.message.includes("Return statement")) throw error;
    return stripTypeScriptTypes(`${WRAPPER}${source}\n}`).slice(WRAPPER.length, -2);
  }
}

/** The script as JavaScript, and its statements. */
function read(source) {
  let statements, fault;
  try {
    statements = parse(source);
    if (!stripTypeScriptTypes || !GENERIC_CALL.test(source)) return { source, statements };
  } catch (error) {
    fault = error;
  }
  const faultyLine = source.split("\n")[fault?.line - 1]?.slice(0, 1000) ?? "";
  const looksTyped = TYPE_SYNTAX.some((pattern) => pattern.test(faultyLine));
  if (!stripTypeScriptTypes) {
    if (looksTyped) {
      fault.message += `\nTypeScript needs Node 22.13 or later, and this is ${version}: leave the types out.`;
    }
    throw fault;
  }
  let stripped;
  try {
    stripped = strip(source);
  } catch (error) {
    if (!fault) return { source, statements };
    if (!looksTyped) throw fault;
    const line = Number(/^:(\d+)$/m.exec(error.stack)?.[1] ?? fault.line);
    throw new Slip("SyntaxError", error.message, Math.min(line, source.split("\n").length));
  }
  return { source: stripped, statements: parse(stripped) };
}

module.exports = { read };
