// Parses scripts with acorn, the parser inside Node, and finds the way around its trees.
"use strict";

const { Parser, getLineInfo, tokTypes, tokenizer } = require("./acorn");
const { ScriptError } = require("./failures");

const { Function, Map, Object, Set } = globalThis;
const { isArray } = Array;
const OPTIONS = {
  ecmaVersion: "latest",
  allowAwaitOutsideFunction: true,
  allowReturnOutsideFunction: true,
  allowImportExportEverywhere: true,
};

/** Unlike the grammar, this takes a final `{ a, b }` and an opening `function () {}` for expressions. */
class ScriptParser extends Parser {
  parseStatement(context, isTopLevel, exports) {
    if (!isTopLevel || !this.#isAtFinalValue()) return super.parseStatement(context, isTopLevel, exports);
    return this.parseExpressionStatement(this.startNode(), this.parseExpression());
  }

  #isAtFinalValue() {
    const mayBeFunction = this.lastTokEnd === 0 && ["async", "function"].includes(this.value);
    if (this.type !== tokTypes.braceL && !mayBeFunction) return false;
    try {
      const ahead = new Parser(OPTIONS, this.input, this.start);
      ahead.nextToken();
      if (mayBeFunction) {
        if (ahead.value === "async") ahead.next();
        return ahead.eat(tokTypes._function) && ahead.type === tokTypes.parenL;
      }
      const { type } = ahead.parseExpression();
      while (ahead.eat(tokTypes.semi));
      return type === "ObjectExpression" && ahead.type === tokTypes.eof;
    } catch {
      return false; // it is a block after all
    }
  }
}

/** A parsed script. Each of its nodes knows its `parent`. */
class Tree {
  #byType = new Map();
  #names = null;

  constructor(source) {
    this.source = source;
    try {
      this.statements = ScriptParser.parse(source, OPTIONS).body;
    } catch (error) {
      throw new ScriptError("SyntaxError", error.message.replace(/ \(\d+:\d+\)$/, ""), error.loc?.line);
    }
    const nodes = [{ type: "Program", body: this.statements, parent: null }];
    for (const node of nodes) {
      if (!this.#byType.get(node.type)?.push(node)) this.#byType.set(node.type, [node]);
      for (const child of children(node)) {
        child.parent = node;
        nodes.push(child);
      }
    }
  }

  /** The nodes of these types. */
  all(...types) {
    let nodes = [];
    for (const type of types) if (this.#byType.has(type)) nodes = nodes.concat(this.#byType.get(type));
    return nodes;
  }

  /** Whether a variable or a property has one of these names. Strings and comments do not count. */
  mentions(...names) {
    this.#names ??= new Set(this.all("Identifier").map(({ name }) => name));
    return names.some((name) => this.#names.has(name));
  }

  /** The tokens from one offset to another, with offsets in the whole source. */
  tokens(start, end) {
    const tokens = [...tokenizer(this.source.slice(start, end), OPTIONS)];
    return tokens.map((token) => ({ label: token.type.label, end: start + token.end }));
  }

  lineAt(offset) {
    return getLineInfo(this.source, offset).line;
  }
}

const FUNCTIONS = new Set(["FunctionDeclaration", "FunctionExpression", "ArrowFunctionExpression"]);
const isFunction = (node) => FUNCTIONS.has(node?.type);
const holds = (outer, inner) => outer.start <= inner.start && inner.end <= outer.end;

function children(node) {
  const found = [];
  for (const key in node) {
    const part = node[key];
    if (typeof part !== "object" || key === "parent") continue;
    if (isArray(part)) for (const item of part) item?.type && found.push(item);
    else if (part?.type) found.push(part);
  }
  return found;
}

/** The nearest node above this one that passes `test`, or null. */
function enclosing(node, test) {
  do node = node.parent;
  while (node && !test(node));
  return node;
}

/** The variables that a declaration or a pattern binds. */
function boundNames(node) {
  if (node?.type === "Identifier") return [node.name];
  if (!node || node.type.endsWith("Statement")) return [];
  const { declarations, properties, elements, id, left, argument, value } = node;
  const parts = declarations ?? properties ?? elements ?? [id ?? left ?? argument ?? value];
  return parts.flatMap(boundNames);
}

/** The declarator, function, class or parameter that a name refers to, or null if the script has none. */
function declarationOf(identifier) {
  for (let scope = identifier.parent; scope; scope = scope.parent) {
    scope.variables ??= variablesOf(scope);
    if (scope.variables.has(identifier.name)) return scope.variables.get(identifier.name);
  }
  return null;
}

function variablesOf(scope) {
  const variables = new Map();
  const declare = (node) => boundNames(node).forEach((name) => variables.set(name, node));
  if (scope.type === "FunctionExpression" && scope.id) declare(scope);
  for (const parameter of scope.params ?? [scope.param]) declare(parameter);
  const parts = scope.cases?.flatMap(({ consequent }) => consequent) ?? scope.body;
  for (const part of isArray(parts) ? parts : [scope.init ?? scope.left]) {
    const node = part?.declaration ?? part;
    if (node?.type.endsWith("Declaration")) (node.declarations ?? [node]).forEach(declare);
  }
  if (scope.type === "Program" || isFunction(scope)) {
    const below = children(scope);
    for (const node of below) {
      if (node.kind === "var") node.declarations.forEach(declare);
      else if (!isFunction(node) && !node.type.endsWith("Expression")) {
        for (const child of children(node)) below.push(child);
      }
    }
  }
  return variables;
}

const isGlobal = (node, name) => node?.type === "Identifier" && node.name === name && !declarationOf(node);

/** The name of a property, where the text alone gives it, or null. */
function keyOf({ key, property = key, computed }) {
  if (typeof property?.value === "string") return property.value;
  return property?.type === "Identifier" && !computed ? property.name : null;
}

/** `["server", "name"]` for `tools.server.name`, with null for a name that is computed. Else null. */
function toolPath(node) {
  const names = [];
  for (; node.type === "MemberExpression"; node = node.object) names.unshift(keyOf(node));
  // An inherited method, as in `tools.hasOwnProperty(...)` or `tools.get.bind(...)`, is no tool.
  const inherited = (names.length > 1 ? Function : Object).prototype;
  return isGlobal(node, "tools") && !(names.at(-1) in inherited) ? names : null;
}

module.exports = {
  Tree,
  boundNames,
  children,
  declarationOf,
  enclosing,
  holds,
  isFunction,
  isGlobal,
  keyOf,
  toolPath,
};
