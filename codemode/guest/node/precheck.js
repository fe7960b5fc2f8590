// Finds the uses of `tools` that are sure to be reached, so that the host can check them before any runs.
"use strict";

const { boundNames, children, isFunction } = require("./syntax");

// The part of each kind of node that runs whenever the node does. Other statements have none.
const CERTAIN = {
  ExpressionStatement: "expression",
  ReturnStatement: "argument",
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
const MAY_LEAVE = /return|throw|exit\(/;
const REBINDS = /\btools\s*=[^=]/;

/** Each as its path, its keys and its offset in the source. */
function certainUses({ source, statements }) {
  const uses = [];
  if (REBINDS.test(source) || statements.some((node) => boundNames(node).includes("tools"))) return uses;
  for (const statement of statements) {
    if (isFunction(statement)) continue;
    const text = source.slice(statement.start, statement.end);
    if (text.includes("tools")) collect(statement, uses);
    if (statement.type.endsWith("Statement") && MAY_LEAVE.test(text)) break; // it may guard what follows
  }
  return uses;
}

/** A method of functions, as in `tools.get.call(...)`, is no tool. */
function collect(statement, uses) {
  const pending = [statement];
  for (const node of pending) {
    const path = node.type === "CallExpression" && pathOf(node.callee);
    if (path && !(path.split(".").at(-1) in Function.prototype)) {
      uses.push([path, keysOf(node.arguments), node.start]);
    }
    if (node.type in CERTAIN) {
      if (node[CERTAIN[node.type]]) pending.push(node[CERTAIN[node.type]]);
    } else if (!UNCERTAIN.test(node.type) && !/^(\|\||&&|\?\?)=$/.test(node.operator)) {
      for (const child of children(node)) pending.push(child);
    }
  }
}

function nameOf(key, isComputed) {
  if (typeof key?.value === "string") return key.value;
  return key?.type === "Identifier" && !isComputed ? key.name : null;
}

function keysOf([first, second]) {
  const properties = first?.type === "ObjectExpression" && !second ? first.properties : [];
  return properties.map(({ key, computed }) => nameOf(key, computed)).filter((name) => name !== null);
}

/** `server.name` for `tools.server.name`. */
function pathOf(node) {
  const names = [];
  for (; node.type === "MemberExpression"; node = node.object)
    names.push(nameOf(node.property, node.computed));
  return node.name === "tools" && !names.includes(null) ? names.reverse().join(".") : null;
}

module.exports = { certainUses };
