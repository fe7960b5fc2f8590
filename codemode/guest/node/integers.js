// Makes a script's own JSON keep integers past 2^53, as BigInts, just as tool results do.
"use strict";

const { parse, stringify } = JSON;
const { isSafeInteger } = Number;

// Digits inside a longer word, a fraction or at the start of a string are no integer.
const LONG_INTEGER = /(?:^|[\s:,[-])\d{16}/;

// A BigInt is written as a string that starts with this, and then unquoted. `JSON.rawJSON` is made for the
// job, but on Node 20 it garbles the text once that holds a character past Latin-1.
const MARK = `bigint${Math.random().toString(36).slice(2)}:`;
const MARKED = new RegExp(`"${MARK}(-?\\d+)"`, "g");

function parseExactly(text, reviver) {
  if (!LONG_INTEGER.test(text)) return parse(text, reviver);
  return parse(text, function (key, value, context) {
    if (typeof value === "number" && !isSafeInteger(value) && /^-?\d+$/.test(context.source)) {
      value = BigInt(context.source);
    }
    return typeof reviver === "function" ? reviver.call(this, key, value, context) : value;
  });
}

function stringifyExactly(value, replacer, space) {
  try {
    return stringify(value, replacer, space);
  } catch (error) {
    if (!(error instanceof TypeError) || Array.isArray(replacer)) throw error;
  }
  // The cause may have been a BigInt. Any other is thrown again below.
  function mark(key, item) {
    if (typeof replacer === "function") item = replacer.call(this, key, item);
    return typeof item === "bigint" ? MARK + item : item;
  }
  return stringify(value, mark, space).replace(MARKED, "$1");
}

function installExactIntegers() {
  JSON.parse = parseExactly;
  JSON.stringify = stringifyExactly;
  if (process.version.startsWith("v20.")) delete JSON.rawJSON; // only our flag for `context.source` adds it
}

module.exports = { installExactIntegers };
