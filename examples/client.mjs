// A client that brings its own tools. Needs Node 18 or later, and no packages.
//
//   export CODEMODE_TOKEN=$(openssl rand -hex 32)
//   codemode serve &
//   node examples/client.mjs [http://127.0.0.1:8000]

import { createInterface } from "node:readline";
import { Readable } from "node:stream";

const server = process.argv[2] ?? "http://127.0.0.1:8000";

async function post(path, body) {
  const headers = { authorization: `Bearer ${process.env.CODEMODE_TOKEN}`, "content-type": "application/json" };
  return fetch(server + path, { method: "POST", headers, body: JSON.stringify(body) });
}

async function answer(tools, call) {
  let reply;
  try {
    reply = { value: await tools[call.tool].run(call.arguments) };
  } catch (error) {
    reply = { error: String(error.message ?? error) };
  }
  const response = await post(`/v1/calls/${call.id}`, reply);
  // 404 means that the run no longer waits for this call.
  if (!response.ok && response.status !== 404) throw new Error(await response.text());
}

async function run(script, tools) {
  const declared = Object.entries(tools).map(([name, { run, ...tool }]) => ({ name, ...tool }));
  const response = await post("/v1/run", { script, tools: declared, stream: true });
  if (!response.ok) throw new Error(await response.text());
  for await (const line of createInterface({ input: Readable.fromWeb(response.body) })) {
    const event = JSON.parse(line);
    if (event.type === "tool_call") answer(tools, event); // not awaited, so that calls overlap
    if (event.type === "output") process[event.stream].write(event.text);
    if (event.type === "error") throw new Error(event.error.message);
    if (event.type === "result") return event.result;
  }
  throw new Error("the stream ended without a result");
}

const prices = new Map([["tea", 4], ["scone", 3]]);
const tools = {
  price: {
    description: "The price of one item on the menu",
    input_schema: { type: "object", properties: { item: { type: "string" } }, required: ["item"] },
    read_only: true,
    run({ item }) {
      if (!prices.has(item)) throw new Error(`${item} is not on the menu`);
      return prices.get(item);
    },
  },
};

const result = await run(
  `
import asyncio
prices = await asyncio.gather(tools.price(item="tea"), tools.price(item="scone"))
try:
    await tools.price(item="caviar")
except ToolError as error:
    print(error)
sum(prices)
`,
  tools,
);
console.log(result.ok ? `Total: ${result.value}` : result.text);
process.exitCode = result.ok ? 0 : 1;
