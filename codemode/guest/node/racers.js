// Edits a script so that, as it runs, it tells races.js which of its promises only pass a result on.
//
// A step is reported only if the code that it would run next is idle: it calls no tool, and no function
// that might. Whatever is not reported counts as work, and the run waits for it as Node would.
"use strict";

const { declarationOf, enclosing, holds, isFunction, isGlobal, keyOf, toolPath } = require("./syntax");

const { Set } = globalThis;
const CHAINS = ["then", "catch", "finally"];
const COMBINATORS = ["race", "all", "allSettled"];
const LOOPS = ["ForStatement", "ForInStatement", "ForOfStatement", "WhileStatement", "DoWhileStatement"];
const IDLE_FUNCTIONS = ["Boolean", "Error", "Number", "String", "clearInterval", "clearTimeout"];
const TYPES = [Array, Date, Map, Number, Promise, Set, String];
const BUILT_INS = [...TYPES, ...TYPES.map(({ prototype }) => prototype), JSON, Math, Object];
const IDLE_METHODS = new Set([...BUILT_INS.flatMap(Object.getOwnPropertyNames), "abort"]);

function traceRacers(tree, edits) {
  const calls = tree.all("CallExpression");
  const makers = tree.all("CallExpression", "NewExpression");
  let work;
  /** The calls inside `node` that may do more than compute. */
  const workIn = (node) => (work ??= callsThatMayWork(tree)).filter((call) => holds(node, call));
  const isIdle = (callback) => isFunction(callback) && !workIn(callback).length;

  /** Each is an expression, the hook to pass it to, and the function whose own promise it leads to. */
  const steps = [];
  /** These need no function: each is an expression and its hook. */
  const links = [];
  for (const step of tree.all("AwaitExpression", "ReturnStatement", "ArrowFunctionExpression")) {
    const owner = isFunction(step) ? step : enclosing(step, isFunction);
    const value = step.expression ? step.body : step.argument;
    if (!value || !owner?.async || owner.generator) continue;
    const isInLoop = enclosing(value, (node) => node === owner || LOOPS.includes(node.type)) !== owner;
    const isBehind = (call) => call.end <= value.end && !isInLoop;
    if (workIn(owner).every(isBehind)) steps.push([value, "feeds", owner]);
  }

  for (const call of calls) {
    const { callee } = call;
    if (enclosing(call, ({ type }) => type === "ChainExpression")) continue; // an edit would end the chain
    if (isGlobal(callee.object, "Promise") && COMBINATORS.includes(keyOf(callee))) {
      links.push([callee.object, "combinators"]);
    } else if (CHAINS.includes(keyOf(callee)) && call.arguments.every(isIdle)) {
      links.push([call, "chained"]);
    } else if (isGlobal(callee, "setTimeout") && call.arguments.length) {
      const [callback] = call.arguments;
      const executor = enclosing(call, isFunction);
      const inner = isIdle(callback) ? calls.filter((node) => holds(callback, node)) : [];
      const settles = (node) => isSettler(node) && declarationOf(node).parent === executor;
      if ([callback, ...inner.map(({ callee }) => callee)].some(settles)) {
        steps.push([call, "timed", executor]);
      }
    }
  }

  // A function finds its own promise by asking for the newest, so its parameters must make none.
  const runsCode = (parameter) => makers.some((node) => holds(parameter, node));
  const traceable = steps.filter(([, , owner]) => !owner.params.some(runsCode));
  for (const owner of new Set(traceable.map(([, , owner]) => owner))) nameOwnPromise(owner, tree, edits);
  for (const [node, hook] of traceable) edits.wrap(node, ` __run.races.${hook}(__own, (`, "))");
  for (const [node, hook] of links) edits.wrap(node, ` __run.races.${hook}(`, ")");
}

/** Whether this is the `resolve` or `reject` of a `new Promise((resolve, reject) => ...)`. */
function isSettler(node) {
  const executor = node.type === "Identifier" && declarationOf(node)?.parent;
  if (!isFunction(executor) || executor.async) return false;
  return executor.parent.type === "NewExpression" && isGlobal(executor.parent.callee, "Promise");
}

function callsThatMayWork(tree) {
  // The script's own `api.set(...)` is not the `set` of a Map.
  const definitions = tree.all("MethodDefinition", "Property", "PropertyDefinition");
  const ownMethods = new Set(definitions.filter(({ value }) => isFunction(value)).map(keyOf));
  const isIdleMethod = (name) => IDLE_METHODS.has(name) && !ownMethods.has(name);
  return tree.all("CallExpression").filter((call) => mayWork(call, isIdleMethod));
}

function mayWork({ callee, arguments: args }, isIdleMethod) {
  const isNamedFunction = (node) => {
    const declaration = node.type === "Identifier" && declarationOf(node);
    return declaration ? isFunction(declaration.init ?? declaration) : toolPath(node);
  };
  if (isGlobal(callee.object, "console")) return false;
  if (toolPath(callee) || args.some(isNamedFunction)) return true;
  if (callee.type === "MemberExpression") return !isIdleMethod(keyOf(callee));
  return !isSettler(callee) && !(IDLE_FUNCTIONS.includes(callee.name) && isGlobal(callee, callee.name));
}

function nameOwnPromise({ body, params, start, end }, tree, edits) {
  const declaration = "const __own = __run.races.newest;";
  if (body.type === "BlockStatement") {
    return edits.insert(body.body.find(({ directive }) => !directive).start, `;${declaration}`);
  }
  const arrow = tree.tokens(params.at(-1)?.end ?? start, body.start).find(({ label }) => label === "=>");
  edits.wrap({ start: arrow.end, end }, `{${declaration} return (`, ")}");
}

module.exports = { traceRacers };
