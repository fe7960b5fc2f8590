// A script's tool calls, each a promise of the host's reply.
"use strict";

const { encode } = require("./values");

const { Promise } = globalThis;
const { toString } = Object.prototype;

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
  return toString.call(value) === "[object Object]" && typeof value.toJSON !== "function";
}

function encodeArguments(args) {
  while (args.length && args[args.length - 1] === undefined) args.pop();
  if (args.length === 1 && isRecord(args[0])) return encode(args[0]);
  return args.length ? `{},"args":${encode(args)}` : "{}";
}

/**
 * Hangs a call on its promise, where `console.log` will not show it: a private field goes onto whatever
 * the base constructor returns. A WeakMap is slower.
 */
class Stamp extends function (promise) {
  return promise;
} {
  #call;

  constructor(promise, call) {
    super(promise);
    this.#call = call;
  }

  /** The call that `value` is the promise of, or null. */
  static callOf = (value) => (Object(value) === value && #call in value ? value.#call : null);
}

const { callOf } = Stamp;

class Call {
  reply = null;
  #resolve;
  promise = new Stamp(new Promise((resolve) => (this.#resolve = resolve)), this);

  constructor(id, site, caller) {
    this.id = id;
    this.site = site;
    this.caller = caller;
  }

  answer(reply) {
    this.reply = reply;
    if (this.caller.bridge.isOpen) {
      if (reply.error) this.#reject(reply.error);
      else this.#resolve(reply.value);
    }
    this.caller.pending.noteAnswer(this);
  }

  /** An unhandled rejection fails the run. But `Promise.all` and a race swallow all but the first. */
  #reject(error) {
    const { bridge, pending } = this.caller;
    const isAlone = bridge.waiting.size === Number(bridge.waiting.has(this.id));
    if (isAlone && !pending.races.isWatching) this.caller.errorsSeen++;
    this.locate((site) => fail(error, site));
  }

  /** Settles the call with `use(site)`. V8's async stack traces lead from there to whoever awaits it. */
  locate(use) {
    const later = Promise.resolve().then(); // by then the two promises are linked
    this.#resolve(later.then(() => use(this.site ?? new Error())));
  }
}

class Caller {
  /** Where this run has made text of a promise that was not a call's. */
  conversions = [];
  /** How many of this run's failed calls were waited for alone. */
  errorsSeen = 0;
  #made = 0;

  constructor(bridge, pending) {
    this.bridge = bridge;
    this.pending = pending;
  }

  begin() {
    this.#made = this.errorsSeen = 0;
    this.conversions.length = 0;
  }

  /**
   * Keeps a call's promise from becoming "[object Promise]" or `{}`. Any other does so as in Node, and is
   * noted. These go on the prototype, since a promise with properties of its own is slower to make and await.
   */
  guardPromises() {
    const check = (promise) => {
      if (callOf(promise)) throw new TypeError("this call has no result yet: put `await` before it");
      if (this.conversions.length < TRACED_CALLS) this.conversions.push({ kind: "text", site: new Error() });
      return promise;
    };
    const methods = {
      toString() {
        return toString.call(check(this));
      },
      toJSON() {
        return check(this);
      },
    };
    for (const [name, value] of Object.entries(methods)) {
      Object.defineProperty(Promise.prototype, name, { value, writable: true, configurable: true });
    }
  }

  /** `quoted` is the tool's name as JSON. */
  call(quoted, args) {
    let id;
    try {
      id = this.bridge.request(`"type":"tool_call","tool":${quoted},"kwargs":${encodeArguments(args)}`);
    } catch (error) {
      return Promise.reject(error);
    }
    const call = new Call(id, ++this.#made <= TRACED_CALLS ? new Error() : null, this);
    this.pending.noteCall(call);
    return call.promise;
  }

  /** `value`, or its result if it is a call that the script forgot to await. */
  settle(value) {
    const call = callOf(value);
    if (!call || !(call.reply || this.bridge.waiting.has(call.id))) return value;
    this.bridge.blockUntil(() => call.reply);
    return call.reply.error ? value : call.reply.value;
  }
}

/** Throws the error in a reply, with the stack of the place that made the call. */
function fail({ message, type }, site) {
  const error = new ToolError(message, type);
  error.stack = `ToolError: ${message}${String(site.stack).replace(/^.*/, "")}`;
  throw error;
}

module.exports = { Caller, ToolError, callOf };
