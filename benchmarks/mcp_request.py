"""One MCP request whose script makes 10 or 100 tool calls: `codemode mcp` beside FastMCP's CodeMode.

Each server is a process of its own on stdio, driven by the official client. Requests alternate between the
two, so that a busy machine slows both alike.
"""

import argparse
import itertools
import statistics
import sys
import time

CALLS = 10, 100


def plain_price(item: int) -> dict[str, int]:
    return {"cents": item * 100}


async def async_price(item: int) -> dict[str, int]:
    return {"cents": item * 100}


TOOLS = [plain_price, async_price]


def script(call, count):
    return f"total = 0\nfor n in range({count}):\n    total += (await {call})['cents']\nreturn total"


def serve_fastmcp():
    from fastmcp import FastMCP
    from fastmcp.experimental.transforms.code_mode import CodeMode

    FastMCP("shop", tools=TOOLS, transforms=[CodeMode(max_tool_calls=None)]).run(
        show_banner=False, log_level="ERROR"
    )


async def milliseconds(client, tool, count, **arguments):
    start = time.perf_counter()
    result = await client.call_tool(tool, arguments)
    elapsed = time.perf_counter() - start
    assert result.content[0].text == str(sum(range(count)) * 100), result
    return elapsed * 1000


async def compare(requests):
    from mcp import Client, StdioServerParameters

    def client(*args):
        return Client(StdioServerParameters(command=sys.executable, args=list(args)))

    async with (
        client("-m", "codemode", "mcp", "--tools", __file__) as ours,
        client(__file__, "--serve-fastmcp") as theirs,
    ):
        for count, name in itertools.product(CALLS, (tool.__name__ for tool in TOOLS)):
            our_script = script(f"tools.{name}(item=n)", count)
            their_script = script(f"call_tool({name!r}, {{'item': n}})", count)
            times = [
                (
                    await milliseconds(ours, "codemode", count, script=our_script),
                    await milliseconds(theirs, "execute", count, code=their_script),
                )
                for _ in range(max(1, requests * CALLS[0] // count))
            ]
            codemode, fastmcp = map(statistics.median, zip(*times, strict=True))
            figures = f"codemode {codemode:.2f} ms, FastMCP {fastmcp:.2f} ms ({fastmcp / codemode:.1f}x)"
            print(f"{count} calls to {name}: {figures}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--serve-fastmcp", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve_fastmcp:
        serve_fastmcp()
    else:
        import anyio

        anyio.run(compare, options.requests)


if __name__ == "__main__":
    main()
