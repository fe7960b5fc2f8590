// Node's own modules, for scripts that have files or standard input to use them on.
"use strict";

const { isBuiltin } = require("node:module");

const NO_MODULES = "there are no modules here. Use `tools` to reach anything outside the sandbox";
const NO_PACKAGES = "only Node's own modules are here, such as 'fs'. Use `tools` for anything else";

let areAllowed = false;

function allowModules() {
  areAllowed = true;
}

/** Why a script cannot have this module, if it cannot. */
function refusalOf(name) {
  return areAllowed ? (isBuiltin(name) ? null : NO_PACKAGES) : NO_MODULES;
}

function requireModule(name, verb = "require") {
  const refusal = refusalOf(name);
  if (refusal) throw new Error(`cannot ${verb} '${name}': ${refusal}`);
  return require(name);
}

/** As `import` gives it. */
function importModule(name) {
  const exports = requireModule(name, "import");
  return { ...exports, default: exports };
}

module.exports = { allowModules, importModule, refusalOf, requireModule };
