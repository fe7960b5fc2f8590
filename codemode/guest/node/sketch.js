// The start of what a script's last statement assigned. It may be far too large to send.
"use strict";

const { inspect } = require("node:util");

const VALUES = 2000;
const MAX_DEPTH = 20;

function sketch(value, budget, depth) {
  budget.left--;
  if (typeof value === "string") {
    const kept = value.slice(0, Math.max(100, budget.left * 10));
    budget.left -= kept.length / 10;
    return kept === value ? value : `${kept.toWellFormed()}... (${value.length - kept.length} more)`;
  }
  if (Object(value) !== value) return value;
  const isList = Array.isArray(value);
  if (!isList && Object.getPrototypeOf(value) !== Object.prototype) {
    return sketch(inspect(value, { breakLength: Infinity }), budget, depth);
  }
  const keys = isList ? value.keys() : Object.keys(value);
  const pairs = [];
  for (const key of keys) {
    if (budget.left <= 0 || depth > MAX_DEPTH) {
      pairs.push(["...", `... (${(isList ? value : keys).length - pairs.length} more)`]);
      break;
    }
    pairs.push([key, sketch(value[key], budget, depth + 1)]);
  }
  return isList ? pairs.map(([, item]) => item) : Object.fromEntries(pairs);
}

module.exports = { sketch: (variables) => sketch(variables, { left: VALUES }, 0) };
