// In a session, top-level declarations become properties of the global object. So they outlast their
// run, a later run may declare them again, and earlier functions then see the new value.
"use strict";

const { boundNames, enclosing, isFunction } = require("./syntax");

const { defineProperty, getOwnPropertyDescriptor } = Object;
const globals = globalThis;

function define(name, value) {
  defineProperty(globals, name, { value, writable: true, configurable: true });
}

function defineConstant(name, value) {
  const set = () => {
    throw new TypeError("Assignment to constant variable.");
  };
  defineProperty(globals, name, { get: () => value, set, configurable: true });
}

/** Makes the next assignment to each name its initialisation. If that never comes, the old value stays. */
function declare(kind, ...names) {
  for (const name of names) {
    const old = getOwnPropertyDescriptor(globals, name);
    const get = () => {
      if (old) return old.value;
      if (kind !== "var") throw new ReferenceError(`${name} is not defined`);
    };
    const set = (value) => (kind === "const" ? defineConstant : define)(name, value);
    defineProperty(globals, name, { get: old?.get ?? get, set, configurable: true });
  }
}

function hoist(name, value) {
  define(name, defineProperty(value, "name", { value: name }));
}

const hasOwnVariables = (node) => isFunction(node) || node.type === "ClassBody";
const declaring = (kind, node) => `__run.declare(${[kind, ...boundNames(node)].map((word) => `"${word}"`)})`;

/** Rewrites declarations as assignments, and gives the code that must run before the script's own. */
function keepVariables(statements, tree, edits) {
  let prologue = "";

  function assign(node, opening, isStatement) {
    edits.replace(node.start, node.start + node.kind.length, opening);
    for (const { id, init } of node.declarations) {
      if (!init && node.kind === "let") edits.insert(id.end, " = void 0");
    }
    if (isStatement && tree.source[node.end - 1] !== ";") edits.insert(node.end, ";");
  }

  for (const node of statements) {
    if (node.kind === "let" || node.kind === "const") {
      assign(node, `${declaring(node.kind, node)},`, true);
    } else if (node.type === "ClassDeclaration") {
      edits.insert(node.start, `${declaring("let", node)}, ${node.id.name} = `);
      edits.insert(node.end, ";");
    } else if (node.type === "FunctionDeclaration") {
      edits.insert(node.id.start, "__"); // or the local name would hide the global one
      prologue += `__run.hoist("${node.id.name}", __${node.id.name});`;
    }
  }
  for (const node of tree.all("VariableDeclaration")) {
    if (node.kind !== "var" || enclosing(node, hasOwnVariables)) continue;
    prologue += `${declaring("var", node)};`;
    const isLoopVariable = node.parent.left === node;
    assign(node, isLoopVariable ? "" : "0,", !isLoopVariable && node.parent.init !== node);
  }
  return prologue;
}

module.exports = { declare, define, hoist, keepVariables };
