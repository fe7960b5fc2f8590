// Runs scripts against a stand-in host while the worker is a spare, so that V8 has compiled our code.
"use strict";

const { writeSync } = require("node:fs");

const SCRIPTS = [
  `const rows = await Promise.all([1, 2].map((id) => tools.get({ id, tags: ["a"] })));
   function total(items) { let sum = 0; for (const { n } of items) if (n > 0) sum += n; return sum; }
   for (let i = 0; i < 100; i++) await tools.get({ id: i });
   try { console.log(\`\${rows.length}\`, rows); } catch (error) { throw error; }
   return { total: total(rows), ok: !rows[0].missing ? true : null };`,
  "const row = await tools.get({ id: 1 })",
  "1 + 1",
];

async function rehearse(bridge) {
  const say = (message) => bridge.receive(bridge.buffer.write(`${JSON.stringify(message)}\n`));
  for (const script of SCRIPTS) {
    await new Promise((done) => {
      bridge.standIn = (text) => {
        writeSync(bridge.fd, "");
        for (const { type, id } of text
          .split("\n")
          .slice(0, -1)
          .map((line) => JSON.parse(line))) {
          if (type === "done") done();
          else say({ type: "tool_result", id, value: type === "helper" ? null : { n: 1 } });
        }
      };
      setImmediate(say, { type: "run", id: 0, script, last: true, inputs: {} });
    });
  }
  bridge.standIn = null;
}

module.exports = { rehearse };
