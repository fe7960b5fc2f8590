// Reads a script as JavaScript, or else as TypeScript. Node blanks types out, so positions hold.
"use strict";

const { stripTypeScriptTypes } = require("node:module");
const { version } = require("node:process");
const { ScriptError } = require("./failures");
const { Tree } = require("./syntax");

// Only to choose between two error messages: keywords, annotations, generics and `!`.
const TYPE_SYNTAX = [
  /\b(interface|type|enum|namespace|declare|abstract|implements|as|satisfies|private|public)\s+[\w{]/,
  /(\b(const|let|var)\s+[\w$]+|[(,]\s*[\w$]+\??|\))\s*:\s*[A-Za-z{[]/,
  /\w<[\w{[].{0,200}>|[\w)\]]![.;)]/,
];
// Node strips a script as a module, in which a top-level `return` is an error.
const WRAPPER = "async function script() {";

function stripBody(source) {
  try {
    return stripTypeScriptTypes(`${WRAPPER}${source}\n}`).slice(WRAPPER.length, -2);
  } catch (error) {
    try {
      return stripTypeScriptTypes(source); // only a module may have `export`
    } catch {
      throw error;
    }
  }
}

/** TypeScript's parser knows nothing of a final `{ a: 1, b: 2 }`, so that is tried again with `return`. */
function strip(source) {
  try {
    return stripBody(source);
  } catch (error) {
    const start = source.lastIndexOf("\n{") + 1;
    try {
      const stripped = stripBody(`${source.slice(0, start)}return ${source.slice(start)}`);
      if (new Tree(stripped).statements.at(-1).start === start) return stripped;
    } catch {} // the first error is the one to report
    throw error;
  }
}

/** `new Set<string>(names)` is also JavaScript, in which it makes two comparisons. */
function mayHaveGenericCall(tree) {
  const comparisons = tree.all("BinaryExpression");
  const closesTypes = ({ operator, left, right }) =>
    [">", ">>", ">>>"].includes(operator) &&
    tree.tokens(left.end, right.start).some(({ label }) => label === "(");
  return comparisons.some(({ operator }) => operator === "<") && comparisons.some(closesTypes);
}

/** The tree of the script, as JavaScript. */
function read(text) {
  const source = text.replace(/^#!/, "//");
  let tree, fault;
  try {
    tree = new Tree(source);
    if (!stripTypeScriptTypes || !mayHaveGenericCall(tree)) return tree;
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
    if (!fault) return tree;
    if (!looksTyped) throw fault;
    const line = Number(/^:(\d+)$/m.exec(error.stack)?.[1] ?? fault.line);
    throw new ScriptError("SyntaxError", error.message, Math.min(line, source.split("\n").length));
  }
  return new Tree(stripped);
}

module.exports = { read };
