// Runs scripts against a stand-in host while the worker is a spare, so that V8 has compiled our code.
"use strict";

const { decode } = require("./values");

const SCRIPTS = [
  "1 + 1",
  `const rows = await Promise.all([1, 2].map((id) => tools.get({ id, tags: ["a"] })));
   function total(items) { let sum = 0; for (const { n } of items) if (n > 0) sum += n; return sum; }
   try { await tools.get({ id: \`\${rows.length}\` }); } catch (error) { console.error(error.message); }
   return { total: total(rows), ok: !rows[0].missing ? true : null };`,
];

async function rehearse(bridge) {
  for (const script of SCRIPTS) {
    await new Promise((done) => {
      bridge.send = (line) => line.includes('"done"') && done(decode(line));
      bridge.ask = () => null;
      bridge.request = (_fields, onReply) => {
        process.nextTick(onReply, decode('{"value":{"n":1}}'));
        return 1;
      };
      setImmediate(bridge.onRun, { id: 0, script, inputs: {}, last: true, spin: false });
    });
  }
  delete bridge.send;
  delete bridge.ask;
  delete bridge.request;
}

module.exports = { rehearse };
