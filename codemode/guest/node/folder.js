// The folder in scratch space where a script starts. Temporary files and caches stay outside it.
"use strict";

const { mkdirSync } = require("node:fs");
const { chdir, env } = require("node:process");

const FOLDER = `${env.TMPDIR}/codemode-run`;
let isEntered = false;

/** Only the first call moves, so a session stays wherever its scripts go. */
function enterFolder() {
  if (isEntered) return;
  isEntered = true;
  mkdirSync(FOLDER, { recursive: true });
  chdir(FOLDER);
}

module.exports = { FOLDER, enterFolder };
