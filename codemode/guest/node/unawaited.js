// Finds a promise that is used as if it were its result, as in `if (tools.allowed())`.
//
// A promise is always true and has none of its result's properties, so JavaScript would carry on down the
// wrong branch. Only what is sure to be a promise counts: `if (cached)` may rightly ask whether there is one.
"use strict";

const { ScriptError } = require("./failures");
const { boundNames, declarationOf, enclosing, isFunction, isGlobal, keyOf, toolPath } = require("./syntax");

const { Map, Promise, Set } = globalThis;

const [PROMISE, GIVES_PROMISE] = ["a promise", "a function that gives a promise"];
const CHAINS = ["then", "catch", "finally"];
const COMBINATORS = ["Promise.all", "Promise.allSettled", "Promise.any", "Promise.race"];
const PREDICATE_TAKERS = "filter some every find findIndex findLast findLastIndex sort toSorted".split(" ");
const READERS = "Boolean Number String JSON.stringify Object.keys Object.values Object.entries".split(" ");
const EQUALITIES = ["==", "!=", "===", "!=="];
const NO_RESULT_YET = "this is a promise, which has no result yet: put `await` before the call";
const CANNOT_WAIT = "does not wait for a promise: `await` the answers first, with `Promise.all` or in a loop";

class AwaitCheck {
  /** What each global, such as a variable from a session's earlier run, is sure to hold. */
  #globals = new Map(["callTool", "call_tool"].map((name) => [name, GIVES_PROMISE]));
  #tree;
  #hasTools;
  #kinds;
  #reassigned;

  /** Throws for the first such use. `hasTools` says that the global `tools` is still ours. */
  check(tree, hasTools) {
    this.#tree = tree;
    this.#hasTools = hasTools;
    this.#kinds = new Map();
    this.#reassigned = reassignedNames(tree);
    for (const node of tree.all("CallExpression", "Identifier")) {
      const problem = this.#misuse(node);
      if (problem) throw new ScriptError("TypeError", problem, tree.lineAt(node.start));
    }
  }

  /** Keeps the constants and functions of the script that was just checked, for the session's later runs. */
  remember() {
    for (const name of this.#reassigned) this.forget(name);
    for (const node of this.#tree.statements.flatMap((statement) => statement.declarations ?? statement)) {
      const isLasting = node.parent.kind === "const" || isFunction(node);
      for (const name of boundNames(node)) this.#globals.set(name, isLasting && this.#held(node, name));
    }
  }

  forget(name) {
    this.#globals.delete(name);
  }

  #misuse(node) {
    if (isRead(node) && this.#kindOf(node) === PROMISE && !this.#isDecorated(node)) return NO_RESULT_YET;
    const method = node.callee && keyOf(node.callee);
    if (!PREDICATE_TAKERS.includes(method) || !node.arguments.length) return null;
    const [callback] = node.arguments;
    const answers = isFunction(callback) ? this.#results(callback).flatMap(alternatives) : [];
    const givesPromise = this.#kindOf(callback) === GIVES_PROMISE || answers.some(this.#isPromise);
    return givesPromise && !this.#mayBeOwn(method) ? `\`${method}\` ${CANNOT_WAIT}` : null;
  }

  /** Whether this may read a property that the script hung on the promise, as with `call.isDone = true`. */
  #isDecorated({ name, parent }) {
    const assignments = name && parent.type === "MemberExpression" && this.#tree.all("AssignmentExpression");
    return assignments && assignments.some(({ left }) => left.object?.name === name);
  }

  /** Whether a method may be other than an array's. Streams, and the script's own classes, can wait. */
  #mayBeOwn(method) {
    const definitions = this.#tree.all("MethodDefinition", "Property", "PropertyDefinition");
    const defines = (node) => keyOf(node) === method && isFunction(node.value);
    return this.#tree.mentions("getBuiltinModule") || definitions.some(defines);
  }

  #isPromise = (node) => this.#kindOf(node) === PROMISE;

  /** What the expression is sure to be, if it is PROMISE or GIVES_PROMISE. */
  #kindOf(node) {
    if (!node) return null;
    if (!this.#kinds.has(node)) {
      this.#kinds.set(node, null); // a function may call itself
      this.#kinds.set(node, this.#infer(node));
    }
    return this.#kinds.get(node);
  }

  #infer(node) {
    if (isFunction(node)) {
      const mustReturn = node.expression || node.body.body.at(-1)?.type === "ReturnStatement";
      const givesPromise = node.async || (mustReturn && this.#results(node).every(this.#isPromise));
      return givesPromise && !node.generator && GIVES_PROMISE;
    }
    if (node.type === "CallExpression") return this.#kindOf(node.callee) === GIVES_PROMISE && PROMISE;
    if (node.type === "MemberExpression") {
      const isChained = CHAINS.includes(keyOf(node)) && this.#isPromise(node.object);
      const isTool = this.#hasTools && toolPath(node);
      return (isChained || isTool || COMBINATORS.includes(globalName(node))) && GIVES_PROMISE;
    }
    if (node.type !== "Identifier") return null;
    const declaration = declarationOf(node);
    if (declaration) return this.#held(declaration, node.name);
    return !this.#reassigned.has(node.name) && this.#globals.get(node.name);
  }

  #held(declaration, name) {
    const { kind, parent: scope } = declaration.parent;
    if (kind !== "const" && this.#reassigned.has(name)) return null;
    if (isFunction(declaration)) return this.#kindOf(declaration);
    // A `var` inside a block is undefined until that block has run.
    if (kind === "var" && scope.type !== "Program" && !isFunction(scope.parent)) return null;
    return declaration.id?.type === "Identifier" && this.#kindOf(declaration.init);
  }

  /** The expressions that a function returns. */
  #results(owner) {
    if (owner.expression) return [owner.body];
    const returns = this.#tree.all("ReturnStatement").filter((node) => enclosing(node, isFunction) === owner);
    return returns.map(({ argument }) => argument);
  }
}

/** Whether the code around `node` looks into its value, rather than passing it on. */
function isRead(node) {
  const { parent } = node;
  switch (parent.type) {
    case "LogicalExpression":
      return parent.left === node || isCondition(parent);
    case "AssignmentExpression":
      return parent.right === node && (parent.left.type === "ObjectPattern" || isCondition(parent));
    case "VariableDeclarator":
      return parent.init === node && parent.id.type === "ObjectPattern";
    case "BinaryExpression":
      if (!EQUALITIES.includes(parent.operator)) return parent.operator !== "instanceof";
      // A variable may be compared with another to learn whether both hold the same promise.
      return node.type !== "Identifier" || parent.left.type === "Literal" || parent.right.type === "Literal";
    case "UnaryExpression":
      // `!async function () {}()` is only a way to call a function on the spot.
      return parent.operator !== "void" && parent.operator !== "typeof" && !isFunction(node.callee);
    case "MemberExpression":
      return parent.object === node && !(keyOf(parent) in Promise.prototype);
    case "SpreadElement":
    case "SwitchStatement":
      return true;
    case "ForInStatement":
    case "ForOfStatement":
      return parent.right === node;
    case "TemplateLiteral":
      return parent.parent.quasi !== parent;
    case "CallExpression":
      return parent.arguments[0] === node && READERS.includes(globalName(parent.callee));
    default:
      return isCondition(node);
  }
}

/** Whether only the truth of this expression matters. */
function isCondition(node) {
  const { parent } = node;
  if (parent.test === node) return parent.type !== "SwitchCase";
  if (parent.operator === "!" || (parent.operator === "&&" && parent.left === node)) return true;
  return ["LogicalExpression", "ConditionalExpression"].includes(parent.type) && isCondition(parent);
}

/** The expressions whose value this one may take. */
function alternatives(node) {
  if (node?.type === "LogicalExpression") return [node.left, node.right].flatMap(alternatives);
  if (node?.type === "ConditionalExpression") return [node.consequent, node.alternate].flatMap(alternatives);
  return [node];
}

/** The names under which some variable is given a second value. */
function reassignedNames(tree) {
  const writes = tree.all("AssignmentExpression", "ForInStatement", "ForOfStatement");
  const names = new Set(writes.flatMap(({ left }) => (left.declarations ? [] : boundNames(left))));
  const vars = new Set();
  for (const declaration of tree.all("VariableDeclaration").filter(({ kind }) => kind === "var")) {
    for (const name of boundNames(declaration)) (vars.has(name) ? names : vars).add(name);
  }
  return names;
}

/** `JSON.stringify` for that expression, unless the script has a `JSON` of its own. */
function globalName(node) {
  const root = node.object ?? node;
  return isGlobal(root, root.name) ? root.name + (root === node ? "" : `.${keyOf(node)}`) : null;
}

module.exports = { AwaitCheck };
