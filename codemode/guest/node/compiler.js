// Turns a script into an async function with the same lines.
"use strict";

const { Script } = require("node:vm");
const { Edits } = require("./edits");
const { Slip } = require("./failures");
const { boundNames, lineAt, walk } = require("./syntax");
const { read } = require("./typescript");
const { keepVariables } = require("./variables");

const NO_MODULES = "there are no modules here. Use `tools` to reach anything outside the sandbox";
// Whatever `adapt` may act on: most scripts have none of it.
const NEEDS_A_WALK = /throw|import|[\d_]{16}|0[xX][\da-fA-F_]{14}/;

/** The function takes `__run`, which has the hooks that the edits call. */
function compile(text, filename, inSession) {
  const { source, statements: written } = readWithFinalObject(text.replace(/^#!/, "//"));
  const edits = new Edits();
  const statements = written.flatMap((statement) => unexported(statement, source, edits));
  if (NEEDS_A_WALK.test(source)) walk(statements, (node) => adapt(node, source, edits));
  const strict = statements.some(({ directive }) => directive === "use strict") ? '"use strict";' : "";
  const prologue = inSession ? keepVariables(statements, source, edits) : "";
  const epilogue = giveValue(statements.at(-1), edits);
  const code = `(async (__run) => {${strict}${prologue}${edits.applyTo(source)}\n;${epilogue}})`;
  return { source, statements, start: new Script(code, { filename }).runInThisContext() };
}

/** A last line such as `{ total, count }` is meant as the value, though the grammar makes it a block. */
function readWithFinalObject(source) {
  const start = source.lastIndexOf("\n{") + 1;
  if (source[start] === "{" && /}[\s;]*$/.test(source.slice(-100))) {
    try {
      const script = read(`${source.slice(0, start)}return ${source.slice(start)}`);
      if (script.statements.at(-1)?.start === start) return script;
    } catch {} // it is a block after all
  }
  return read(source);
}

/** Files often have `export {}`, only so that an editor accepts top-level `await`. */
function unexported(statement, source, edits) {
  if (statement.type === "EmptyStatement") return [];
  if (!statement.type.startsWith("Export")) return [statement];
  if (statement.type !== "ExportNamedDeclaration" || statement.source) {
    const message = "a script exports nothing: `return` its value";
    throw new Slip("SyntaxError", message, lineAt(source, statement.start));
  }
  edits.replace(statement.start, statement.declaration?.start ?? statement.end, ";");
  return statement.declaration ? [statement.declaration] : [];
}

function adapt(node, source, edits) {
  if (node.type === "ImportDeclaration") {
    throw new Slip(
      "SyntaxError",
      `cannot import ${node.source.raw}: ${NO_MODULES}`,
      lineAt(source, node.start),
    );
  } else if (node.type === "ImportExpression") {
    edits.replace(node.start, node.start + "import".length, "__run.import");
  } else if (node.type === "ThrowStatement" && !/Error$/.test(node.argument.callee?.name)) {
    // What is thrown may have no stack to tell its line by.
    edits.insert(node.argument.start, ` __run.thrown(${node.start}, (`);
    edits.insert(node.argument.end, "))");
  } else if (typeof node.value === "number" && node.value > Number.MAX_SAFE_INTEGER) {
    const digits = node.raw.replaceAll("_", "");
    if (
      /^([1-9]\d*|0[xob][\da-f]+)$/i.test(digits) &&
      BigInt(digits) !== BigInt(Math.min(node.value, 1e308))
    ) {
      const message = `${node.raw} would be rounded, as it is past 2^53: write it as the BigInt ${node.raw}n`;
      throw new Slip("RangeError", message, lineAt(source, node.start));
    }
  }
}

/** Returns the last expression, or else gives the code that reports what the last statement assigned. */
function giveValue(last, edits) {
  const { expression } = last?.type === "ExpressionStatement" ? last : {};
  if (expression && expression.type !== "AssignmentExpression") {
    edits.insert(last.start, ";return ");
    return "";
  }
  const target = expression?.left ?? (last?.type === "VariableDeclaration" ? last : null);
  return `__run.assigned = {${boundNames(target)}}`;
}

module.exports = { NO_MODULES, compile };
