// Turns a script into an async function with the same lines.
"use strict";

const { Script } = require("node:vm");
const { Edits } = require("./edits");
const { ScriptError } = require("./failures");
const { importModule, refusalOf } = require("./modules");
const { traceRacers } = require("./racers");
const { boundNames, isFunction } = require("./syntax");
const { keepVariables } = require("./variables");

/** The function takes `__run`, which has the hooks that the edits call. */
function compile(tree, filename, inSession) {
  const edits = new Edits();
  const statements = tree.statements.flatMap((statement) => unexported(statement, tree, edits));
  const imports = hoistImports(tree, edits, inSession);
  refuseRoundedIntegers(tree);
  // What is thrown may have no stack to tell its line by.
  for (const { start, argument } of tree.all("ThrowStatement")) {
    if (!argument.callee?.name?.endsWith("Error")) edits.wrap(argument, ` __run.thrown(${start}, (`, "))");
  }
  // `process.exit` unwinds the stack by throwing, but in Node no `catch` or `finally` runs after it.
  for (const { handler, finalizer } of inSession || tree.mentions("exit") ? tree.all("TryStatement") : []) {
    for (const { start } of [handler?.body, finalizer].filter(Boolean)) {
      edits.insert(start + 1, "__run.unwind();");
    }
  }
  if (inSession || tree.mentions("race")) traceRacers(tree, edits); // a later run may race what this defines
  const strict = statements.some(({ directive }) => directive === "use strict") ? '"use strict";' : "";
  const prologue = inSession ? keepVariables(statements, tree, edits) : "";
  const epilogue = giveValue(statements, edits);
  const code = `(async (__run) => {${strict}${imports}${prologue}${edits.applyTo(tree.source)}\n;${epilogue}})`;
  return new Script(code, { filename }).runInThisContext();
}

/** Files often have `export {}`, only so that an editor accepts top-level `await`. */
function unexported(statement, tree, edits) {
  if (statement.type === "EmptyStatement") return [];
  if (!statement.type.startsWith("Export")) return [statement];
  if (statement.type !== "ExportNamedDeclaration" || statement.source) {
    const message = "a script exports nothing: `return` its value";
    throw new ScriptError("SyntaxError", message, tree.lineAt(statement.start));
  }
  edits.replace(statement.start, statement.declaration?.start ?? statement.end, ";");
  return statement.declaration ? [statement.declaration] : [];
}

/** Gives the code that binds what the script imports, which is to come before its own. */
function hoistImports(tree, edits, inSession) {
  let code = "";
  for (const { source, specifiers, start, end } of tree.all("ImportDeclaration")) {
    const refuse = (why) => {
      throw new ScriptError("SyntaxError", `cannot import ${source.raw}: ${why}`, tree.lineAt(start));
    };
    if (refusalOf(source.value)) refuse(refusalOf(source.value));
    edits.replace(start, end, ";");
    for (const { type, imported, local } of specifiers) {
      const key = type === "ImportDefaultSpecifier" ? "default" : (imported?.name ?? imported?.value);
      if (key && !(key in importModule(source.value))) refuse(`it exports nothing named '${key}'`);
      const value = `__run.importNow(${source.raw})${key ? `.${key}` : ""}`;
      code += `${inSession ? `__run.declare("const", "${local.name}"),` : "const"} ${local.name} = ${value};`;
    }
  }
  for (const { start } of tree.all("ImportExpression")) {
    edits.replace(start, start + "import".length, "__run.import");
  }
  return code;
}

function refuseRoundedIntegers(tree) {
  for (const { value, raw, start } of tree.all("Literal")) {
    if (typeof value !== "number" || value <= Number.MAX_SAFE_INTEGER) continue;
    const digits = raw.replaceAll("_", "");
    if (/^([1-9]\d*|0[xob][\da-f]+)$/i.test(digits) && BigInt(digits) !== BigInt(Math.min(value, 1e308))) {
      const message = `${raw} would be rounded, as it is past 2^53: write it as the BigInt ${raw}n`;
      throw new ScriptError("RangeError", message, tree.lineAt(start));
    }
  }
}

/** Returns the last expression, or else gives the code that reports what the last statement assigned. */
function giveValue(statements, edits) {
  const last = statements.at(-1);
  const { expression } = last?.type === "ExpressionStatement" ? last : {};
  if (expression && expression.type !== "AssignmentExpression") {
    edits.insert(last.start, ";return ");
    const isWholeScript = statements.every((statement) => statement === last || statement.directive);
    if (isFunction(expression) && isWholeScript) edits.wrap(expression, "(", ")()");
    return "";
  }
  const target = expression?.left ?? (last?.type === "VariableDeclaration" ? last : null);
  return `__run.assigned = {${boundNames(target)}}`;
}

module.exports = { compile };
