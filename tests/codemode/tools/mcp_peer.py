"""An MCP server for the tests, on stdio or on the listening socket whose descriptor is `--socket`."""

import argparse
import base64
import os

import anyio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(17)).decode()
ANYTHING = {"type": "object", "additionalProperties": True}
NUMBERS = {
    "type": "object",
    "properties": {"result": {"type": ["array", "null"], "items": {"type": "integer"}}},
    "required": ["result"],
}
PAGE = 3

names = ["reply", "wrapped", "pid", "environment", "header", "grow", "die", "hang", "hanging", "refuse"]
hanging = 0
bus = InMemorySubscriptionBus()


async def list_tools(context, params):
    start = int(params.cursor or 0)
    tools = [
        types.Tool(
            name=name,
            input_schema=ANYTHING,
            output_schema=NUMBERS if name == "wrapped" else None,
            annotations=types.ToolAnnotations(read_only_hint=name == "pid"),
        )
        for name in names[start : start + PAGE]
    ]
    return types.ListToolsResult(
        tools=tools, next_cursor=str(start + PAGE) if names[start + PAGE :] else None
    )


async def call_tool(context, params):
    global hanging
    arguments = params.arguments or {}
    match params.name:
        case "reply" | "wrapped":
            return types.CallToolResult.model_validate({"content": [], **arguments})
        case "pid":
            text = os.getpid()
        case "environment":
            text = os.environ.get(arguments["name"], "")
        case "header":
            text = context.request.headers.get(arguments["name"])
        case "grow":
            names.append("grown")
            await context.session.send_tool_list_changed()
            await bus.publish(ToolsListChanged())
            text = "grew"
        case "die":
            os._exit(1)
        case "hang":
            hanging += 1
            try:
                await anyio.sleep(60)
            finally:
                hanging -= 1
        case "hanging":
            text = hanging
        case "refuse":
            raise MCPError(types.INVALID_PARAMS, "no such order")
        case _:
            text = context.protocol_version
    return types.CallToolResult(content=[types.TextContent(text=str(text))])


async def serve(options):
    server = Server(
        "peer", on_list_tools=list_tools, on_call_tool=call_tool, on_subscriptions_listen=ListenHandler(bus)
    )
    if options.legacy:

        async def no_discovery(context, call_next):
            if context.method == "server/discover":
                raise MCPError(types.METHOD_NOT_FOUND, "Method not found")
            return await call_next(context)

        server.middleware.append(no_discovery)
    if options.socket:
        from hypercorn import Config
        from hypercorn.trio import serve

        config = Config.from_mapping(bind=[f"fd://{options.socket}"], errorlog=None)
        await serve(server.streamable_http_app(), config)
    async with stdio_server() as streams:
        await server.run(
            *streams, server.create_initialization_options(NotificationOptions(tools_changed=True))
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--socket", type=int)
    parser.add_argument("--legacy", action="store_true")
    anyio.run(serve, parser.parse_args(), backend="trio")
