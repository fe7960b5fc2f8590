"""A server of the first MCP revision that, as some of that time do, exits on a method it does not know."""

import json
import sys

names = ["grow"]


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


for request in map(json.loads, sys.stdin):
    match request["method"]:
        case "initialize":
            result = {
                "protocolVersion": "2024-11-05",
                "capabilities": {"tools": {"listChanged": True}},
                "serverInfo": {"name": "old", "version": "1"},
            }
        case "notifications/initialized":
            continue
        case "tools/list":
            result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names]}
        case "tools/call" if not request["params"].get("arguments"):
            names.append("grown")
            send(method="notifications/tools/list_changed")
            result = {"content": [{"type": "text", "text": "grew"}]}
        case _:
            sys.exit(1)
    send(id=request["id"], result=result)
