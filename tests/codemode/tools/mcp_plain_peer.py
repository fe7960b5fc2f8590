"""A quick server that lists the tools given as its argument, one a page, and echoes calls.

It starts to answer only once the file that `WAIT_FOR` names exists, and exits if `NEEDS` names none.
"""

import json
import os
import sys
import time

tools = json.loads(sys.argv[1])
if not os.path.exists(os.environ.get("NEEDS", "/")):
    sys.exit(3)
while not os.path.exists(os.environ.get("WAIT_FOR", "/")):
    time.sleep(0.5)


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text_for(arguments):
    if "connect" in arguments:
        from urllib.request import urlopen

        try:
            return urlopen(arguments["connect"], timeout=10).read().decode()
        except OSError:
            return "refused"
    return "x" * arguments["size"] if "size" in arguments else json.dumps(arguments)


print("A banner, which is no message", flush=True)
for request in map(json.loads, sys.stdin):
    params = request.get("params", {})
    match request["method"]:
        case _ if "id" not in request:
            continue
        case "initialize":
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "plain", "version": "1"},
                "instructions": "Be brief.",
            }
        case "tools/list":  # The second page's cursor is the empty string.
            page = len(params["cursor"]) + 1 if "cursor" in params else 0
            result = {"tools": [tools[page]]} | ({"nextCursor": "." * page} if tools[page + 1 :] else {})
        case "tools/call":
            if (token := params.get("_meta", {}).get("progressToken")) is not None:
                progress = {"progressToken": token, "progress": 1, "total": 2, "message": "half way"}
                send(method="notifications/progress", params=progress)
            while not os.path.exists(params["arguments"].get("until", "/")):
                time.sleep(0.01)
            result = {"content": [{"type": "text", "text": text_for(params["arguments"])}]}
        case _:
            send(id=request["id"], error={"code": -32601, "message": "no such method"})
            continue
    send(id=request["id"], result=result)
