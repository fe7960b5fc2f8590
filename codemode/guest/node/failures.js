// Describes what went wrong in a script, with its own lines and none of ours.
"use strict";

const { inspect } = require("node:util");
const { ToolError } = require("./calls");

// The second form heads the stack of a syntax error that V8 found.
const FRAME = /^ +at (?:async )?(?:(.*) \()?(<script(?: \d+)?>):(\d+):\d+\)?$|^(<script(?: \d+)?>):(\d+)$/gm;
const MAX_MESSAGE = 20_000;
const MAX_RELATED = 8;

/** A fault that no running line threw. */
class ScriptError extends Error {
  constructor(name, message, line) {
    super(message);
    this.name = name;
    this.line = line;
  }
}

function framesOf(error) {
  const message = String(error?.message);
  const quoted = message.includes("\n") ? message : ""; // it may hold another error's stack
  return [...String(error?.stack).replace(quoted, "").matchAll(FRAME)].map((match) => ({
    name: match[1]?.replace(/^__/, ""),
    filename: match[2] ?? match[4],
    line: Number(match[3] ?? match[5]),
  }));
}

/** The innermost line of the script `filename`, or else of an earlier one. */
function lineOf(error, filename) {
  const frames = framesOf(error);
  return (frames.find((frame) => frame.filename === filename) ?? frames[0])?.line;
}

/** The outermost line of the script `filename`: for a timer set by `sleep(5)`, the line of that call. */
const callingLineOf = (site, filename) =>
  framesOf(site).findLast((frame) => frame.filename === filename)?.line;

function summary(error) {
  const isError = error instanceof Error;
  // Most subclasses do not set a name.
  const isUnnamed = isError && error.name === "Error" && !(error instanceof ScriptError);
  const name = isUnnamed ? error.constructor.name || "Error" : error?.name;
  const message = isError ? String(error.message) : typeof error === "string" ? error : inspect(error);
  const more = message.length > MAX_MESSAGE ? `... (${message.length - MAX_MESSAGE} more characters)` : "";
  return {
    type: (isError ? String(name) : "Error").slice(0, 200).toWellFormed(),
    message: message.slice(0, MAX_MESSAGE).toWellFormed() + more,
  };
}

function format(error, frames, sources, seen) {
  seen.add(error);
  const { type, message } = summary(error);
  const lines = [message ? `${type}: ${message}` : type];
  let previous;
  for (const { name, filename, line } of frames) {
    const place = `  at ${name ? `${name} (${filename}:${line})` : `${filename}:${line}`}`;
    const text = sources.get(filename)?.split("\n", line)[line - 1]?.trim().slice(0, 300);
    if (place !== previous) lines.push(place, ...(text ? [`    ${text}`] : []));
    previous = place;
  }
  for (const related of [error?.cause, ...(error instanceof AggregateError ? error.errors : [])]) {
    if (related !== undefined && !seen.has(related) && seen.size <= MAX_RELATED) {
      lines.push(`Caused by ${format(related, framesOf(related), sources, seen)}`);
    }
  }
  return lines.join("\n").toWellFormed();
}

/** `thrownAt` is the line to name if the error has none of its own. */
function describe(error, sources, filename, thrownAt) {
  try {
    const isSlip = error instanceof ScriptError;
    const frames = isSlip ? [] : framesOf(error);
    const line = isSlip
      ? error.line
      : (lineOf(error, filename) ?? thrownAt ?? lineOf(error?.errors?.[0], filename));
    if (line && !frames.length) frames.push({ filename, line });
    const { type, message } = summary(error);
    return {
      type,
      message,
      line,
      traceback: format(error, frames, sources, new Set()),
      from_tool: error instanceof ToolError,
    };
  } catch {
    return { type: "Error", message: "<what the script threw could not be shown>" };
  }
}

module.exports = { ScriptError, callingLineOf, describe, lineOf };
