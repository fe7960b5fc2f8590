// Runs scripts against a stand-in host while the worker is a spare, so that V8 has compiled our code.
"use strict";

const { setImmediate } = require("node:timers");

const SCRIPTS = [
  `const rows = await Promise.all([1, 2].map((id) => tools.get({ id, tags: ["a"] })));
   function total(items) { let sum = 0; for (const { n } of items) if (n > 0) sum += n; return sum; }
   for (let i = 0; i < 100; i++) await tools.get({ id: i });
   try { console.log(\`\${rows.length}\`, rows); } catch (error) { throw error; }
   return { total: total(rows), ok: !rows[0].missing ? true : null };`,
  "const row = await tools.get({ id: 1 })",
  // V8 caches a function's lookups only once it has run several times, and that goes for the parser's too.
  ...Array(10).fill(`let sum = 0;
   for (let i = 0; i < 1; i++) sum += (await tools.get({ id: i, name: "a" })).n;
   return [sum].map((n) => n * 2).length`),
  "1 + 1",
];

class StandIn {
  #channel;
  #unread = "";
  #onDone = null;

  constructor(channel) {
    this.#channel = channel;
  }

  run(script) {
    const tools = { tools: ["get"], parameters: { get: ["id", "name", "tags"] } };
    this.#say({ type: "run", id: 0, script, ...tools, last: true, inputs: {} });
    return new Promise((resolve) => (this.#onDone = resolve));
  }

  write(text) {
    for (const line of text.trimEnd().split("\n")) {
      const { type, id } = JSON.parse(line);
      if (type === "done") this.#onDone();
      else this.#say({ type: "tool_result", id, value: type === "helper" ? null : { n: 1 } });
    }
  }

  read(buffer) {
    const size = buffer.write(this.#unread);
    this.#unread = "";
    return size;
  }

  /** Like a real host, it takes a few turns of the event loop, unless the worker blocks to read. */
  #say(message) {
    const deliver = () => this.#unread && this.#channel.receive();
    if (!this.#unread) setImmediate(setImmediate, setImmediate, deliver);
    this.#unread += `${JSON.stringify(message)}\n`;
  }
}

/** It is called off if the host speaks, since it takes longer than it would save a run that is waiting. */
async function rehearse(channel) {
  await new Promise((resolve) => setImmediate(setImmediate, resolve)); // the loop reads between the two
  channel.standIn = new StandIn(channel);
  for (const script of SCRIPTS) if (!channel.hasHeard) await channel.standIn.run(script);
  channel.standIn = null;
}

module.exports = { rehearse };
