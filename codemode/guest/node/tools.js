// The `tools` object. It asks the host about a name when the script first uses it.
"use strict";

const { inspect } = require("node:util");
const { lineOf } = require("./failures");
const { encode } = require("./values");

const { Map, Proxy } = globalThis;
const READ_OF_UNDEFINED = "Cannot read properties of undefined";

class Tools {
  /** The latest name that the script looked for in vain, and what is wrong with it. */
  #lastMiss = null;
  #bridge;
  #caller;
  /** What is wrong with each path that this run has looked up, or null. */
  #problems = new Map();
  /** By path: its proxy, and those below it that this run has found, by name. */
  #nodes = new Map();

  constructor(bridge, caller) {
    this.#bridge = bridge;
    this.#caller = caller;
    this.root = this.#proxy("");
  }

  /** Each run may have other tools. `paths` are some that the host has found in the script's text. */
  begin(paths) {
    this.#lastMiss = null;
    this.#problems.clear();
    for (const { found } of this.#nodes.values()) found.clear();
    for (const path of paths) this.trust(path);
  }

  /** Saves asking about a path that the host has already checked. */
  trust(path) {
    this.#problems.set(path, null);
  }

  /** A missing tool is `undefined`, so that a script can test for it. This adds why to V8's complaint. */
  explain(error, source) {
    const miss = this.#lastMiss;
    if (!miss || !(error instanceof TypeError)) return;
    const line = source.split("\n")[lineOf(error) - 1] ?? "";
    const isCalled = /^tools\b.* is not a function$/.test(error.message);
    const isRead = error.message.startsWith(READ_OF_UNDEFINED) && line.includes(`tools.${miss.name}.`);
    if (isCalled || isRead) error.message += `\n${miss.problem}`;
  }

  #problem(path) {
    if (!this.#problems.has(path)) this.#problems.set(path, this.#bridge.ask("find", encode([path])));
    return this.#problems.get(path);
  }

  /** All tools, a group of them, or one. */
  #proxy(path) {
    if (!this.#nodes.has(path)) this.#nodes.set(path, this.#newNode(path));
    return this.#nodes.get(path).proxy;
  }

  #newNode(path) {
    const quoted = encode(path);
    const target = path ? (...args) => this.#caller.call(quoted, args) : {};
    Object.defineProperty(target, "name", { value: path || undefined, configurable: true });
    target[inspect.custom] = () => (path ? `[tools.${path}]` : `[tools: ${Object.keys(proxy).join(", ")}]`);

    const found = new Map();
    const below = (name) => (path ? `${path}.${name}` : name);
    const find = (name) => {
      if (typeof name !== "string" || this.#problem(below(name))) return undefined;
      found.set(name, this.#proxy(below(name)));
      return found.get(name);
    };
    const miss = (name) => {
      if (typeof name === "string" && !target[name]) {
        this.#lastMiss = { name, problem: this.#problem(below(name)) };
      }
      return target[name];
    };
    const proxy = new Proxy(target, {
      get: (_, name) => found.get(name) ?? find(name) ?? miss(name),
      has: (_, name) => Boolean(find(name)),
      ownKeys: () => this.#bridge.ask("names", `[${quoted}]`),
      getOwnPropertyDescriptor: (_, name) =>
        find(name) && { value: find(name), enumerable: true, configurable: true },
    });
    return { proxy, found };
  }
}

module.exports = { Tools };
