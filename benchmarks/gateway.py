"""Times MCP servers behind a CodeMode: opening beside servers that fail, a small call, and 50 MiB results.

Run it from the root of a clone, as `python -m benchmarks.gateway`. It uses the tests' servers.
"""

import time

from codemode import CodeMode
from tests.codemode.tools.test_mcp_gateway import FIFTY_MIB, peer
from tests.codemode.tools.test_mcp_outcomes import EVENTS, JSON, connected, said, serving


def report(label: str, cm: CodeMode, script: str, began: float | None = None) -> None:
    began = began or time.perf_counter()
    result = cm.run_sync(script)
    assert result.ok, result.text
    print(f"{label}: {time.perf_counter() - began:.2f} s")


def main() -> None:
    with serving() as http:
        failing = {
            "missing": {"command": "/no/such/program"},
            "hanging": {"command": "sleep", "args": ["600"]},
            "locked": {"url": http.url, "headers": {"X-Key": "wrong"}},
        }
        for label, others in ("with imports", {}), ("alone", {}), ("beside three that fail", failing):
            began = time.perf_counter()
            with CodeMode(mcp_servers={"fine": peer("get"), **others}) as cm:
                report(f"from nothing to a server's first result, {label}", cm, "tools.fine.get()", began)
    with CodeMode(mcp_servers={"fine": peer("get")}) as cm:
        report("1,000 small calls over stdio", cm, "for _ in range(1000): tools.fine.get()")
        report("50 MiB over stdio", cm, f"len(tools.fine.get(size={FIFTY_MIB}))")
    for transport, kind in ("http", JSON), ("http", EVENTS), ("sse", EVENTS):
        with connected(type=transport) as (server, cm):
            server.answer = 200, kind, said("x" * FIFTY_MIB)
            report(f"50 MiB over {transport} as {kind}", cm, "len(tools.mock.read())")
    with connected() as (server, cm):
        rows = [{"id": number, "name": "a row"} for number in range(50_000)]
        links = [{"type": "resource_link", "uri": f"file:///{n}", "name": "a file"} for n in range(2000)]
        server.answer = 200, JSON, {"result": {"content": links, "structuredContent": {"rows": rows}}}
        report("50,000 structured rows beside 2,000 links", cm, "len(tools.mock.read())")


if __name__ == "__main__":
    main()
