// The tagged encoding of ../values.py, for JavaScript's types.
"use strict";

const { Buffer } = require("node:buffer");
const { inspect, types } = require("node:util");

const { parse, stringify } = JSON;
const { entries, fromEntries, getPrototypeOf, keys, prototype: PLAIN } = Object;
const { isArray } = Array;
const { Map, Set } = globalThis;

const TAG = "$tag";
const QUOTED_TAG = `"${TAG}"`;
const MAX_DEPTH = 200;
const MAX_BYTES = 16 * 2 ** 20 - 1000; // room for the envelope
const MAX_VALUES = 1_000_000 - 20;
const MAX_EXACT = Number.MAX_SAFE_INTEGER;
const MIN_EXACT = -MAX_EXACT;
const SMALL_CHARACTERS = 10_000;
const NON_FINITE = { nan: NaN, inf: Infinity, "-inf": -Infinity };
const TOO_LARGE = "cannot be sent at once; send less, or send it in parts";

/** Turns a value into one that `stringify` writes as the host must read it. */
class Packer {
  #parents = [];
  #values = 0;
  #characters = 0;

  /** If it is lenient, it describes what is not data, and tells `onDescribed`. */
  constructor(isLenient, onDescribed) {
    this.isLenient = isLenient;
    this.onDescribed = onDescribed;
  }

  pack(value) {
    if (++this.#values > MAX_VALUES) throw new RangeError(`more than 1,000,000 values ${TOO_LARGE}`);
    switch (typeof value) {
      case "string":
        return value.isWellFormed() ? this.#text(value) : this.#binary("str", Buffer.from(value, "utf16le"));
      case "number":
        return value >= MIN_EXACT && value <= MAX_EXACT ? value : this.#inexact(value);
      case "bigint":
        if (value >= MIN_EXACT && value <= MAX_EXACT) return Number(value);
        return this.#tagged("int", this.#text(value.toString(16)));
      case "boolean":
        return value;
      case "undefined":
        return null;
      case "object":
        return value && this.#nested(value);
      default:
        return this.#unfit(value, `a ${typeof value} cannot be sent; pass JSON data or bytes`);
    }
  }

  /** Untagged, its digits would pass for an exact integer. A tool may take even a float for a 64-bit id. */
  #inexact(number) {
    if (!this.isLenient && number >= -(2 ** 63) && number <= 2 ** 64) {
      throw new RangeError(`${number} is past 2^53, so it may have been rounded: use a BigInt`);
    }
    return this.#tagged("float", number.toExponential());
  }

  #text(text) {
    if ((this.#characters += text.length) > MAX_BYTES) throw new RangeError(`more than 16 MiB ${TOO_LARGE}`);
    return text;
  }

  #tagged(tag, content) {
    this.#values += 2;
    return { [TAG]: tag, v: content };
  }

  #binary(tag, buffer) {
    return this.#tagged(tag, this.#text(buffer.toString("base64")));
  }

  #unfit(value, problem) {
    if (!this.isLenient) throw new TypeError(problem);
    this.onDescribed?.();
    return this.pack(value instanceof Error ? String(value) : inspect(value, { depth: 0 }));
  }

  #nested(value) {
    const parents = this.#parents;
    if (parents.includes(value))
      return this.#unfit(value, "data that holds itself cannot be sent; break the cycle");
    if (parents.push(value) > MAX_DEPTH) {
      throw new RangeError(`data nested more than ${MAX_DEPTH} deep cannot be sent; flatten it`);
    }
    const packed = isArray(value)
      ? this.#list(value)
      : isPlain(value)
        ? this.#record(value)
        : this.#instance(value);
    parents.pop();
    return packed;
  }

  #list(items) {
    const packed = [];
    for (const item of items) packed.push(this.pack(item));
    return packed;
  }

  /** Most records are fit as they are, and are not copied. */
  #record(record) {
    let packed = record;
    for (let names = keys(record), index = 0; index < names.length; index++) {
      const name = this.#text(names[index]);
      if (name === TAG || !name.isWellFormed()) return this.#map(entries(record).filter(isDefined));
      const item = record[name];
      const fit = item === undefined ? item : this.pack(item);
      if (fit === item) continue;
      if (packed === record) packed = { ...record };
      packed[name] = fit;
    }
    return packed;
  }

  #map(pairs) {
    const seen = new Set();
    const flat = pairs.flatMap(([key, item]) => {
      if (Object(key) === key && !types.isUint8Array(key) && !(isArray(key) && key.every(isScalar))) {
        if (!this.isLenient)
          throw new TypeError("an object cannot be sent as a key; use a string or a number");
        this.onDescribed?.();
        key = inspect(key);
      }
      const identity = encode(asPythonKey(key), true);
      if (seen.has(identity)) throw new TypeError(`two keys of one Map would both be sent as ${identity}`);
      seen.add(identity);
      return [key, item];
    });
    return this.#tagged("map", this.#nested(flat));
  }

  #instance(value) {
    if (types.isPromise(value)) throw new TypeError("a promise has no result yet: put `await` before it");
    if (types.isAnyArrayBuffer(value)) return this.#binary("bytes", Buffer.from(value));
    if (types.isUint8Array(value) || types.isDataView(value)) {
      return this.#binary("bytes", Buffer.from(value.buffer, value.byteOffset, value.byteLength));
    }
    if (types.isMap(value)) return this.#map([...value]);
    if (types.isDate(value) && Number.isNaN(value.getTime())) {
      return this.#unfit(value, "an invalid Date cannot be sent; check the text that it was made from");
    }
    if (typeof value.toJSON === "function") return this.pack(value.toJSON());
    if (types.isBoxedPrimitive(value)) return this.pack(value.valueOf());
    if (types.isSet(value) || types.isTypedArray(value) || /Iterator/.test(value[Symbol.toStringTag])) {
      return this.#list(value);
    }
    const isRecord = PLAIN.toString.call(value) === "[object Object]" && !hidesItsData(value);
    if (isRecord) return this.#record({ ...value });
    const kind = value.constructor?.name;
    return this.#unfit(value, `a value of type ${kind} cannot be sent; convert it to JSON data or bytes`);
  }
}

const isDefined = ([, item]) => item !== undefined;
const isExact = (item) => typeof item === "number" && item >= MIN_EXACT && item <= MAX_EXACT;
const isScalar = (value) => Object(value) !== value;
const isPlain = (value) => getPrototypeOf(value) === PLAIN && typeof value.toJSON !== "function";

/** Python takes `true`, `1` and `1n` for one key. */
function asPythonKey(key) {
  if (isArray(key)) return key.map(asPythonKey);
  return typeof key === "boolean" || Number.isInteger(key) ? BigInt(key) : key;
}

/** An instance that has only getters, or only inherited data, would arrive as `{}`. */
function hidesItsData(instance) {
  if (keys(instance).length) return false;
  const inherited = Object.values(Object.getOwnPropertyDescriptors(getPrototypeOf(instance) ?? {}));
  return inherited.some(({ get, enumerable }) => get || enumerable);
}

/** As most calls' arguments are. Such a record is far from every limit, and needs no packing. */
function isSmallAndFlat(record) {
  if (typeof record !== "object" || record === null || !isPlain(record)) return false;
  let room = SMALL_CHARACTERS;
  for (const name in record) {
    const item = record[name];
    room -= name.length + (typeof item === "string" ? item.length : 1);
    if (room < 0 || name === TAG || !name.isWellFormed()) return false;
    const isFit = typeof item === "string" ? item.isWellFormed() : isExact(item) || typeof item === "boolean";
    if (!isFit) return false;
  }
  return true;
}

/** What has no form on the bridge throws, or if `isLenient` becomes a description of itself. */
function encode(value, isLenient = false, onDescribed = null) {
  let encoded;
  try {
    encoded = stringify(isSmallAndFlat(value) ? value : new Packer(isLenient, onDescribed).pack(value));
  } catch (error) {
    if (error instanceof Error) Error.captureStackTrace(error, encode); // drops our own frames
    throw error;
  }
  if (encoded.length > MAX_BYTES / 3 && Buffer.byteLength(encoded) > MAX_BYTES) {
    throw new RangeError(`more than 16 MiB ${TOO_LARGE}`);
  }
  return encoded;
}

function untag(data) {
  if (typeof data !== "object" || data === null) return data;
  if (data[TAG] === "map") return unpackMap(data.v);
  for (const key of isArray(data) ? data.keys() : keys(data)) {
    if (typeof data[key] === "object") data[key] = untag(data[key]);
  }
  const content = data.v;
  switch (data[TAG]) {
    case "bytes":
      return new Uint8Array(Buffer.from(content, "base64"));
    case "str":
      return Buffer.from(content, "base64").toString("utf16le");
    case "int":
      return content[0] === "-" ? -BigInt(content.slice(1)) : BigInt(content);
    case "float":
      return NON_FINITE[content];
    default:
      return data;
  }
}

/** The host refuses keys that Python would take for one. A Map also takes every NaN for one. */
function unpackMap(flat) {
  const pairs = [];
  for (let index = 0; index < flat.length; index += 2) {
    pairs.push([untag(flat[index]), untag(flat[index + 1])]);
  }
  const map = new Map(pairs);
  if (map.size < pairs.length) {
    throw new TypeError("two keys of one dict have the same JSON form; give them distinct string keys");
  }
  return pairs.every(([key]) => typeof key === "string") ? fromEntries(pairs) : map;
}

/** A message from the host. If its data cannot be read whole, it has an `error` in place of that data. */
function decode(text) {
  const message = parse(text);
  try {
    return text.includes(QUOTED_TAG) ? untag(message) : message;
  } catch (error) {
    return { ...message, error: { type: "ValueError", message: error.message } };
  }
}

module.exports = { decode, encode };
