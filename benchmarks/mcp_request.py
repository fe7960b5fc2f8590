"""One MCP request whose script makes ten tool calls: `codemode mcp` beside FastMCP's CodeMode.

Each server is a process of its own on stdio, driven by the official client. Requests alternate between the
two, so that a busy machine slows both alike.
"""

import argparse
import statistics
import sys
import time
from contextlib import AsyncExitStack

__all__ = ["price"]

CALLS = 10
LOOP = f"total = 0\nfor n in range({CALLS}):\n    total += {{}}\nreturn total"
SERVERS = {
    "codemode": (
        ["-m", "codemode", "mcp", "--tools", __file__],
        "codemode",
        {"script": LOOP.format('(await tools.price(item=n))["cents"]')},
    ),
    "fastmcp": (
        [__file__, "--serve-fastmcp"],
        "execute",
        {"code": LOOP.format('(await call_tool("price", {"item": n}))["cents"]')},
    ),
}


async def price(item: int) -> dict[str, int]:
    """The price of an item."""
    return {"cents": item * 100}


def _serve_fastmcp():
    from fastmcp import FastMCP
    from fastmcp.experimental.transforms.code_mode import CodeMode

    FastMCP("shop", tools=[price], transforms=[CodeMode()]).run(show_banner=False, log_level="ERROR")


async def _measure(requests):
    from mcp import Client, StdioServerParameters

    times = {name: [] for name in SERVERS}
    async with AsyncExitStack() as stack:
        clients = {
            name: await stack.enter_async_context(
                Client(StdioServerParameters(command=sys.executable, args=args))
            )
            for name, (args, _, _) in SERVERS.items()
        }
        for _ in range(requests):
            for name, (_, tool, arguments) in SERVERS.items():
                start = time.perf_counter()
                result = await clients[name].call_tool(tool, arguments)
                times[name].append(time.perf_counter() - start)
                assert str(sum(range(CALLS)) * 100) in result.content[0].text, result
    return {name: statistics.median(samples) * 1000 for name, samples in times.items()}


def _main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--serve-fastmcp", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve_fastmcp:
        return _serve_fastmcp()
    import anyio

    medians = anyio.run(_measure, options.requests)
    for name, median in medians.items():
        print(f"{name:10}{median:8.2f} ms")
    print(f"codemode is {medians['fastmcp'] / medians['codemode']:.1f} times as fast")
    return None


if __name__ == "__main__":
    _main()
