// The globals that every script has. The host does their work, and they block, so `await` is optional.
"use strict";

const { ToolError } = require("./calls");
const { requireModule } = require("./modules");
const { encode } = require("./values");
const { define } = require("./variables");

const hasNetwork = Boolean(process.env.CODEMODE_NETWORK);
delete process.env.CODEMODE_NETWORK;

/** Gives the function that forgets `ALL_TOOLS`, since each run may have other tools. */
function installHelpers(bridge, caller, tools, print) {
  const ask = (name, ...args) => bridge.ask(name, encode(args));
  const helpers = {
    text(value) {
      value = caller.settle(value);
      print(`${typeof value === "string" ? value : bridge.ask("show", encode([value], true))}\n`);
    },
    image: (source) => void ask("image", source?.image_url ?? source),
    store: (key, value) => void ask("store", key, value),
    load: (key, fallback) => ask("load", key) ?? fallback,
    describeTool: (tool) => ask("describe_tool", tool?.name ?? tool),
    searchTools: (query, limit) =>
      ask("search_tools", query, (typeof limit === "object" ? limit?.limit : limit) ?? 8),
    lastOutput: () => ask("last_output"),
    callTool(name, args) {
      if (typeof name !== "string")
        throw new TypeError("callTool takes a tool's name and an object of arguments");
      return caller.call(encode(name.toWellFormed().slice(0, 1000)), [args]);
    },
  };
  for (const [name, helper] of Object.entries(helpers)) {
    define(name, helper);
    define(name.replace(/[A-Z]/, "_$&").toLowerCase(), helper); // as the host's messages spell it
  }
  define("tools", tools);
  define("ToolError", ToolError);
  define("require", (name) => requireModule(name));
  if (!hasNetwork)
    define("fetch", async () => {
      throw new Error("there is no fetch here. Use `tools` to reach anything outside the sandbox");
    });

  let allTools;
  Object.defineProperty(globalThis, "ALL_TOOLS", {
    get: () => (allTools ??= ask("all_tools")),
    set: (value) => define("ALL_TOOLS", value),
    configurable: true,
  });
  return () => (allTools = undefined);
}

module.exports = { installHelpers };
