// Serves one run, or the runs of one session.
"use strict";

const process = require("node:process");
const { Caller } = require("./calls");
const { NO_MODULES, compile } = require("./compiler");
const { Slip, describe, lineOf } = require("./failures");
const { installHelpers } = require("./helpers");
const { installExactIntegers } = require("./integers");
const { installOutput } = require("./output");
const { Pending } = require("./pending");
const { certainUses } = require("./precheck");
const { rehearse } = require("./rehearsal");
const { sketch } = require("./sketch");
const { lineAt } = require("./syntax");
const { Tools } = require("./tools");
const { encode } = require("./values");
const { declare, define, hoist } = require("./variables");

const { cpuUsage, resourceUsage } = process;
const STUCK = "the script awaits a promise that nothing is left to settle";

class Worker {
  #sources = new Map();
  #run = null;
  #lastThrow = null;

  constructor(bridge) {
    this.bridge = bridge;
    this.pending = new Pending(bridge);
    this.caller = new Caller(bridge, this.pending);
    this.tools = new Tools(bridge, this.caller);
    this.pending.install();
    installExactIntegers();
    const print = installOutput(bridge, this.caller);
    this.forgetAllTools = installHelpers(bridge, this.caller, this.tools.root, print);
  }

  async serve() {
    process.on("uncaughtException", (error) => this.#fail(error));
    process.on("unhandledRejection", (error) => this.#fail(error));
    process.on("beforeExit", () => this.#conclude());
    process.on("SIGURG", () => this.#reportPosition());
    process.exit = (code) => this.#exit(code);
    this.bridge.onRun = (request) => this.#begin(request);
    await rehearse(this.bridge.channel);
    this.#sources.clear();
    this.bridge.send('{"type":"ready"}\n');
  }

  async #begin({ id, script, tools, inputs, last, spin }) {
    const filename = this.#sources.size ? `<script ${this.#sources.size + 1}>` : "<script>";
    const run = { id, filename, cpuBefore: cpuUsage(), hasEnded: false, value: undefined, hooks: null };
    this.#run = run;
    this.#sources.set(filename, script);
    this.bridge.isOpen = true;
    this.caller.begin();
    this.tools.begin(tools);
    this.#lastThrow = null;
    this.forgetAllTools();
    this.pending.begin(spin);
    try {
      const variables = inputs instanceof Map ? inputs : Object.entries(inputs);
      for (const [name, value] of variables) define(name, value);
      const compiled = compile(script, filename, !last);
      run.hooks = this.#hooks(compiled.source);
      this.#check(compiled);
      const value = await compiled.start.call(undefined, run.hooks);
      if (run !== this.#run) return;
      run.hasEnded = true;
      run.value = typeof value?.hasRef === "function" ? undefined : value; // a timer is nobody's answer
      this.pending.windDown(run.value !== undefined);
    } catch (error) {
      if (run === this.#run) this.#fail(error);
    }
  }

  /** What the compiled script knows as `__run`. */
  #hooks(source) {
    return {
      declare,
      hoist,
      assigned: {},
      import: async (name) => {
        throw new Error(`cannot import '${name}': ${NO_MODULES}`);
      },
      thrown: (offset, value) => {
        this.#lastThrow = { source, offset, value };
        return value;
      },
    };
  }

  /** Refuses a script that is sure to reach a misspelt tool or argument. */
  #check(compiled) {
    const isOurs = compiled.source.includes("tools") && globalThis.tools === this.tools.root;
    const uses = isOurs ? certainUses(compiled) : [];
    const problem = uses.length && this.bridge.ask("check", encode([uses]));
    if (problem) throw new Slip("TypeError", problem.message, lineAt(compiled.source, problem.line));
    for (const [path] of uses) this.tools.trust(path);
  }

  /** The event loop has run dry. */
  #conclude() {
    const run = this.#run;
    if (!run) return;
    if (!run.hasEnded) return this.#fail(new Slip("Error", STUCK));
    const { exitCode } = process;
    if (exitCode) return this.#fail(new Slip("Error", `the script set exit code ${exitCode}`));
    try {
      const hasValue = run.value !== undefined;
      const outcome = encode(hasValue ? run.value : sketch(run.hooks.assigned), true);
      this.#end(`"${hasValue ? "value" : "assigned"}":${outcome},`, false);
    } catch (error) {
      this.#fail(error);
    }
  }

  /** The run ends here even if the script catches what is thrown: it can no longer print or call. */
  #exit(code = process.exitCode) {
    const stop = new Error(`the script exited with code ${code ?? 0}`);
    if (Number(code)) this.#fail(stop);
    else this.#end("", true);
    throw stop;
  }

  #fail(error) {
    if (!this.#run) return;
    this.tools.explain(error, this.#sources.get(this.#run.filename));
    const last = this.#lastThrow;
    const thrownAt = last && last.value === error ? lineAt(last.source, last.offset) : undefined;
    this.#end(`"error":${encode(describe(error, this.#sources, this.#run.filename, thrownAt))},`, true);
  }

  /** `fields` go into the message that says so. With `grace`, calls under way get a moment to finish. */
  #end(fields, grace) {
    const run = this.#run;
    if (!run) return;
    this.#run = null;
    this.bridge.isOpen = false;
    process.exitCode = undefined;
    this.pending.abandon(grace, () => {
      const { user, system } = cpuUsage(run.cpuBefore);
      const usage = `"cpu_time":${(user + system) / 1e6},"peak_memory":${resourceUsage().maxRSS * 1024}`;
      this.bridge.send(`{"type":"done","id":${run.id},${fields}${usage}}\n`);
    });
  }

  /** Tells the host, which is about to kill us, what the script waits for. One that computes cannot say. */
  #reportPosition() {
    this.pending.locate((site) => {
      this.bridge.send(`${encode({ type: "position", line: lineOf(site, this.#run?.filename) })}\n`);
    });
  }
}

module.exports = { Worker };
