// Serves one run, or the runs of one session.
"use strict";

const process = require("node:process");
const { setImmediate } = require("node:timers");
const { Bridge } = require("./bridge");
const { Caller } = require("./calls");
const { compile } = require("./compiler");
const { ScriptError, describe, lineOf } = require("./failures");
const { enterFolder } = require("./folder");
const { installHelpers } = require("./helpers");
const { installExactIntegers } = require("./integers");
const { allowModules, importModule } = require("./modules");
const { notesOn } = require("./notes");
const { installOutput } = require("./output");
const { Pending } = require("./pending");
const { certainUses, rebindsTools } = require("./precheck");
const { rehearse } = require("./rehearsal");
const { sketch } = require("./sketch");
const { answerToNames, installStdin } = require("./streams");
const { Tools } = require("./tools");
const { read } = require("./typescript");
const { AwaitCheck } = require("./unawaited");
const { encode } = require("./values");
const { declare, define, hoist } = require("./variables");

const { Map } = globalThis;
const { getActiveResourcesInfo, nextTick } = process;
const STUCK = "the script awaits a promise that nothing is left to settle";
const WAYS_TO_STOP_AN_INTERVAL = ["clearInterval", "clearTimeout", "close", "unref", "exit"];

class Run {
  /** What the compiled script knows as `__run`. */
  hooks = null;
  /** Whether its top level has ended. Calls and timers may still be under way. */
  hasEnded = false;
  isExiting = false;
  value = undefined;
  /** Null, or an object with the `error`, since a script may throw any value. */
  failure = null;

  constructor(id, filename) {
    this.id = id;
    this.filename = filename;
  }
}

class Worker {
  #sources = new Map();
  #awaitCheck = new AwaitCheck();
  #run = null;
  #lastThrow = null;
  /** Our listeners on `process`. Any others for these events are the script's, and end with its run. */
  #listeners = {
    uncaughtException: (error) => this.#isHeard("uncaughtException") || this.#fail(error),
    unhandledRejection: (error) => this.#isHeard("unhandledRejection") || this.#raise(error),
    beforeExit: () => this.#onIdle(),
    exit: () => {},
  };

  constructor(socket) {
    const bridge = new Bridge(socket);
    this.bridge = bridge;
    this.pending = new Pending(bridge);
    this.caller = new Caller(bridge, this.pending);
    this.tools = new Tools(bridge, this.caller);
    installExactIntegers();
    this.caller.guardPromises();
    this.dropStdin = installStdin();
    const print = installOutput(bridge, this.caller);
    this.forgetAllTools = installHelpers(bridge, this.caller, this.tools.root, print);
  }

  async serve() {
    this.#listenAlone();
    process.on("SIGURG", () => this.#reportPosition());
    process.exit = (code) => this.#exit(code);
    this.bridge.onRun = (request) => this.#begin(request);
    await rehearse(this.bridge.channel);
    this.#sources.clear();
    this.bridge.send('{"type":"ready"}\n');
  }

  #listenAlone() {
    for (const event in this.#listeners) {
      const listeners = process.listeners(event);
      if (listeners.length === 1 && listeners[0] === this.#listeners[event]) continue;
      process.removeAllListeners(event).on(event, this.#listeners[event]);
    }
  }

  /** Whether the script listens for an event of `process`. */
  #isHeard(event) {
    return process.listenerCount(event) > 1;
  }

  #begin(request) {
    const filename = this.#sources.size ? `<script ${this.#sources.size + 1}>` : "<script>";
    const { id, script } = request;
    const run = new Run(id, filename);
    this.#run = run;
    if (script) this.#sources.set(filename, script); // an empty one starts a session, to put files in it
    this.bridge.isOpen = true;
    process.exitCode = undefined;
    this.caller.begin();
    this.tools.begin(request.tools);
    this.#lastThrow = null;
    this.forgetAllTools();
    this.pending.begin();
    try {
      if (request.folder) enterFolder();
      if (request.stdin) answerToNames();
      if (request.modules) allowModules();
      this.#execute(run, ...this.#prepare(request, filename));
    } catch (error) {
      this.#fail(error);
    }
  }

  /** Gives the script's tree and its function, or throws what is wrong with it. */
  #prepare({ script, inputs, parameters, last, error }, filename) {
    if (error) throw new ScriptError("TypeError", `the inputs cannot be read: ${error.message}`);
    for (const [name, value] of inputs instanceof Map ? inputs : Object.entries(inputs)) {
      define(name, value);
      this.#awaitCheck.forget(name);
    }
    const tree = read(script);
    const start = compile(tree, filename, !last);
    const hasTools = tree.mentions("tools") && globalThis.tools === this.tools.root && !rebindsTools(tree);
    if (hasTools) this.#checkNames(tree, parameters);
    this.#awaitCheck.check(tree, hasTools);
    if (!last) this.#awaitCheck.remember();
    if (tree.mentions("race")) this.pending.races.watch();
    return [tree, start];
  }

  /** Refuses a script that is sure to reach a misspelt tool or argument. The host judges what is in doubt. */
  #checkNames(tree, parameters) {
    const isKnown = ([path, keys]) =>
      Object.hasOwn(parameters, path) && keys.every((key) => parameters[path]?.includes(key) ?? true);
    const doubts = certainUses(tree).filter((use) => !isKnown(use));
    const problem = doubts.length && this.bridge.ask("check", encode([doubts]));
    if (problem) throw new ScriptError("TypeError", problem.message, tree.lineAt(problem.line));
    for (const [path] of doubts) this.tools.trust(path);
  }

  async #execute(run, tree, start) {
    run.hooks = this.#hooks(tree);
    try {
      const value = await start.call(undefined, run.hooks);
      run.value = typeof value?.hasRef === "function" ? undefined : value; // a timer is nobody's answer
    } catch (error) {
      nextTick(() => run === this.#run && this.#raise(error)); // as in Node, the microtasks run first
    }
    if (run !== this.#run) return;
    run.hasEnded = true;
    // An interval that nothing can stop would never let the script give its value.
    this.pending.windDown(run.value !== undefined && !tree.mentions(...WAYS_TO_STOP_AN_INTERVAL));
  }

  #hooks(tree) {
    return {
      declare,
      hoist,
      races: this.pending.races,
      assigned: {},
      import: async (name) => importModule(name),
      importNow: importModule,
      thrown: (offset, value) => {
        this.#lastThrow = { tree, offset, value };
        return value;
      },
      unwind: () => {
        if (!this.#run) throw new Error("the script has ended");
      },
    };
  }

  /** The event loop has run dry. */
  #onIdle() {
    if (!this.#run || this.pending.review()) return;
    if (!this.#isHeard("beforeExit")) return this.#conclude();
    // The script's listeners come after this one. If they start anything, the loop will run dry again.
    const { started } = this.pending;
    setImmediate(() => {
      const isBusy = getActiveResourcesInfo().some((type) => type !== "Immediate");
      if (!isBusy && started === this.pending.started) this.#conclude();
    });
  }

  #conclude() {
    if (this.#run?.hasEnded) this.#end(null);
    else this.#fail(new ScriptError("Error", STUCK));
  }

  /** The run ends here even if a promise catches what is thrown: it can no longer print or call. */
  #exit(code) {
    if (code !== undefined) process.exitCode = code;
    const stop = new Error(`the script exited with code ${process.exitCode ?? 0}`);
    this.#end(Number(process.exitCode) ? { error: stop } : null);
    throw stop;
  }

  /** Treats an error as Node does one that nothing caught. */
  #raise(error) {
    try {
      process.emit("uncaughtException", error, "unhandledRejection");
    } catch (thrown) {
      this.#fail(thrown);
    }
  }

  #fail(error) {
    if (!this.#run) return;
    process.exitCode = 1;
    this.#end({ error });
  }

  /** Every way in which a run ends comes here. */
  #end(failure) {
    const run = this.#run;
    if (!run) return;
    run.failure ??= failure;
    if (!run.isExiting) this.#emitExit(run);
    if (run !== this.#run) return; // a listener has called `process.exit`
    const outcome = this.#outcome(run);
    const hasFailed = Boolean(run.failure);
    const mishaps = [...this.pending.unfinished(), ...this.caller.conversions];
    if (run.isDescribed && !hasFailed) mishaps.push({ kind: "described" });
    const notes = notesOn(mishaps, run.filename, this.#sources.get(run.filename));
    this.#run = null;
    this.bridge.isOpen = false;
    this.dropStdin();
    this.#listenAlone();
    this.pending.close(hasFailed, () => {
      const rest = `"notes":${encode(notes)},"errors_seen":${this.caller.errorsSeen}`;
      this.bridge.send(`{"type":"done","id":${run.id},${outcome},${rest}}\n`);
    });
  }

  #emitExit(run) {
    run.isExiting = true;
    try {
      if (this.#isHeard("exit")) process.emit("exit", Number(process.exitCode ?? 0));
    } catch (error) {
      run.failure ??= { error };
    }
  }

  /** The field of the `done` message that has the value, or the error. */
  #outcome(run) {
    if (Number(process.exitCode)) {
      run.failure ??= { error: new ScriptError("Error", `the script set exit code ${process.exitCode}`) };
    }
    try {
      const onDescribed = () => (run.isDescribed = true);
      if (!run.failure && run.value !== undefined) return `"value":${encode(run.value, true, onDescribed)}`;
      if (!run.failure) return `"assigned":${encode(sketch(run.hooks.assigned), true)}`;
    } catch (error) {
      run.failure = { error };
    }
    return this.#errorField(run);
  }

  #errorField({ filename, failure: { error } }) {
    this.tools.explain(error, this.#sources.get(filename));
    const last = this.#lastThrow;
    const thrownAt = last && last.value === error ? last.tree.lineAt(last.offset) : undefined;
    return `"error":${encode(describe(error, this.#sources, filename, thrownAt))}`;
  }

  /** Tells the host, which is about to kill us, what the script waits for. One that computes cannot say. */
  #reportPosition() {
    this.pending.locate((site) => {
      this.bridge.send(`${encode({ type: "position", line: lineOf(site, this.#run?.filename) })}\n`);
    });
  }
}

module.exports = { Worker };
