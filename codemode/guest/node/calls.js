// `tools`, and the calls that a script makes through it.
"use strict";

const { inspect } = require("node:util");
const { encode } = require("./values");

const { Promise, Proxy } = globalThis;

// Taking a stack is the dearest part of a call. Later calls get a line only if something awaits them.
const TRACED_CALLS = 50;

class ToolError extends Error {
  /** `kind` is the nearest built-in Python exception to the one that the tool raised. */
  constructor(message, kind) {
    super(message);
    Object.defineProperty(this, "kind", { value: kind });
  }
}
ToolError.prototype.name = "ToolError";

/** Whether a lone argument is the tool's named arguments, and not the first of them. */
function isRecord(value) {
  return Object.prototype.toString.call(value) === "[object Object]" && typeof value.toJSON !== "function";
}

/** Hangs a call on its promise, where `console.log` will not show it. A WeakMap is slower. */
class Stamp extends function (promise) {
  return promise;
} {
  #call;

  constructor(promise, call) {
    super(promise);
    this.#call = call;
  }

  static read = (value) => (Object(value) === value && #call in value ? value.#call : null);
}

class Call {
  id = 0;
  reply = null;
  resolve = null;

  constructor(site) {
    this.site = site;
  }

  /** Settles the call with `use(site)`. V8's async stack traces lead from there to whoever awaits it. */
  locate(use) {
    const later = Promise.resolve().then(); // by then the two promises are linked
    this.resolve(later.then(() => use(this.site ?? new Error())));
  }
}

class Caller {
  /** What is wrong with each path that this run has looked up, or null. */
  problems = new Map();
  lastMiss = null;
  #made = 0;
  #proxies = new Map();

  constructor(bridge, pending) {
    this.bridge = bridge;
    this.pending = pending;
    this.tools = this.#proxy("");
  }

  begin() {
    this.problems.clear();
    this.lastMiss = null;
    this.#made = 0;
  }

  /** `quoted` is the tool's name as JSON. */
  call(quoted, args) {
    const call = new Call(++this.#made <= TRACED_CALLS ? new Error() : null);
    const promise = new Promise((resolve) => {
      while (args.length && args[args.length - 1] === undefined) args.pop();
      const isNamed = args.length === 1 && isRecord(args[0]);
      const given = isNamed ? encode(args[0]) : args.length ? `{},"args":${encode(args)}` : "{}";
      call.resolve = resolve;
      call.id = this.bridge.request(`"type":"tool_call","tool":${quoted},"kwargs":${given}`, (reply) => {
        call.reply = reply;
        if (!this.pending.removeCall(call)) return;
        if (reply.error) call.locate((site) => fail(reply.error, site));
        else resolve(reply.value);
      });
      this.pending.addCall(call);
    });
    return new Stamp(promise, call);
  }

  /** `value`, or its result if it is a call that the script forgot to await. */
  settle(value) {
    const call = Stamp.read(value);
    if (!call || !(call.reply || this.bridge.waiting.has(call.id))) return value;
    this.bridge.blockUntil(() => call.reply);
    return call.reply.error ? value : call.reply.value;
  }

  #problem(path) {
    if (!this.problems.has(path)) this.problems.set(path, this.bridge.ask("find", encode([path])));
    return this.problems.get(path);
  }

  /** All tools, a group of them, or one. */
  #proxy(path) {
    if (this.#proxies.has(path)) return this.#proxies.get(path);
    const quoted = encode(path);
    const below = (name) => (path ? `${path}.${name}` : name);
    const has = (_, name) => typeof name === "string" && !this.#problem(below(name));
    const target = path ? (...args) => this.call(quoted, args) : {};
    Object.defineProperty(target, "name", { value: path || undefined, configurable: true });
    target[inspect.custom] = () =>
      path ? `[${`tools.${path}`}]` : `[tools: ${Object.keys(proxy).join(", ")}]`;
    const proxy = new Proxy(target, {
      has,
      get: (_, name) => {
        if (has(_, name)) return this.#proxy(below(name));
        if (typeof name === "string" && !target[name])
          this.lastMiss = { name, problem: this.#problem(below(name)) };
        return target[name];
      },
      ownKeys: () => this.bridge.ask("names", `[${quoted}]`),
      getOwnPropertyDescriptor: (_, name) =>
        has(_, name) ? { value: this.#proxy(below(name)), enumerable: true, configurable: true } : undefined,
    });
    this.#proxies.set(path, proxy);
    return proxy;
  }
}

/** Throws the error in a reply, with the stack of the place that made the call. */
function fail({ message, type }, site) {
  const error = new ToolError(message, type);
  error.stack = `ToolError: ${message}${String(site.stack).replace(/^.*/, "")}`;
  throw error;
}

module.exports = { Caller, ToolError };
