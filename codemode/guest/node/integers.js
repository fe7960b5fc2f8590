// Makes a script's own JSON keep integers past 2^53, as BigInts, just as tool results do.
"use strict";

const { parse, rawJSON } = JSON;
const { isSafeInteger } = Number;

// Digits inside a longer word, a fraction or at the start of a string are no integer.
const LONG_INTEGER = /(?:^|[\s:,[-])\d{16}/;

function installExactIntegers() {
  JSON.parse = (text, reviver) => {
    if (!LONG_INTEGER.test(text)) return parse(text, reviver);
    return parse(text, function (key, value, context) {
      if (typeof value === "number" && !isSafeInteger(value) && /^-?\d+$/.test(context.source)) {
        value = BigInt(context.source);
      }
      return typeof reviver === "function" ? reviver.call(this, key, value, context) : value;
    });
  };
  const { stringify } = JSON;
  const exact = (value) => (typeof value === "bigint" ? rawJSON(`${value}`) : value);
  JSON.stringify = (value, replacer, space) => {
    try {
      return stringify(value, replacer, space);
    } catch (error) {
      if (!/serialize a BigInt/.test(error?.message) || Array.isArray(replacer)) throw error;
      const replace = typeof replacer === "function" ? replacer : (_key, item) => item;
      return stringify(
        value,
        function (key, item) {
          return exact(replace.call(this, key, item));
        },
        space,
      );
    }
  };
}

module.exports = { installExactIntegers };
