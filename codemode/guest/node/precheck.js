// Finds the uses of `tools` that are sure to be reached, so that the host can check them before any runs.
"use strict";

const { boundNames, children, enclosing, isFunction, isGlobal, keyOf, toolPath } = require("./syntax");

// The part of each kind of node that runs whenever the node does. Other statements have none.
const CERTAIN = {
  ExpressionStatement: "expression",
  ReturnStatement: "argument",
  ThrowStatement: "argument",
  IfStatement: "test",
  WhileStatement: "test",
  SwitchStatement: "discriminant",
  ForStatement: "init",
  ForOfStatement: "right",
  ForInStatement: "right",
  VariableDeclarator: "init",
  ConditionalExpression: "test",
  LogicalExpression: "left",
};
const UNCERTAIN = /Statement|Function|Class|Chain|Pattern/;
const LOGICAL_ASSIGNMENTS = ["||=", "&&=", "??="];

const rebindsTools = (tree) =>
  tree.all("AssignmentExpression").some(({ left }) => boundNames(left).includes("tools"));

/** Each as its path, its keys and its offset in the source. */
function certainUses(tree) {
  const uses = [];
  const firstWayOut = waysOut(tree).reduce((first, { start }) => Math.min(first, start), Infinity);
  for (const statement of tree.statements) {
    if (statement.start > firstWayOut) break; // that may guard what follows
    collect(statement, uses);
  }
  return uses;
}

/** What may end the script early. A function that is only defined ends nothing, but a callback may. */
function waysOut(tree) {
  const isExit = (node) => isGlobal(node.object, "process") && keyOf(node) === "exit";
  const isDefinition = (node) => isFunction(node) && node.parent.type !== "CallExpression";
  const stops = [...tree.all("ThrowStatement"), ...tree.all("MemberExpression").filter(isExit)];
  return [
    ...tree.all("ReturnStatement").filter((node) => !enclosing(node, isFunction)),
    ...stops.filter((node) => !enclosing(node, isDefinition)),
  ];
}

function collect(statement, uses) {
  const pending = [statement];
  for (const node of pending) {
    const path = node.type === "CallExpression" && toolPath(node.callee);
    if (path?.length && !path.includes(null)) uses.push([path.join("."), keysOf(node.arguments), node.start]);
    if (node.type in CERTAIN) {
      if (node[CERTAIN[node.type]]) pending.push(node[CERTAIN[node.type]]);
    } else if (!UNCERTAIN.test(node.type) && !LOGICAL_ASSIGNMENTS.includes(node.operator)) {
      for (const child of children(node)) pending.push(child);
    }
  }
}

function keysOf([first, second]) {
  const properties = first?.type === "ObjectExpression" && !second ? first.properties : [];
  return properties.map(keyOf).filter((name) => name !== null);
}

module.exports = { certainUses, rebindsTools };
