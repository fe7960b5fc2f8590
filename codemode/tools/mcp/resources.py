"""A server's resources, as two more of its tools, so that a read passes the gate and enters the ledger."""

import base64
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from mcp import Client, MCPError, types

from codemode.tools.mcp.listing import Listed

_MAX_PAGES = 10_000

LIST = Listed(
    "list_resources",
    "Lists resources, each with a `name` and a `uri` or `uriTemplate`.",
    {"type": "object", "properties": {}},
    {"type": "array", "items": {"type": "object"}},
    read_only=True,
)
READ = Listed(
    "read_resource",
    "Reads a resource or a `resource_link`, as text or bytes. Several parts give a list.",
    {"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]},
    read_only=True,
)


async def pages(client_method: Callable[..., Awaitable[Any]]) -> AsyncIterator[Any]:
    """Each page of a list. Only a missing cursor ends it, or one that leads back to an earlier page."""
    cursors: list[str | None] = [None]
    for cursor in cursors:
        yield (page := await client_method(cursor=cursor))
        if len(cursors) == _MAX_PAGES:
            raise RuntimeError(f"its list has more than {_MAX_PAGES:,} pages")
        if page.next_cursor not in cursors:
            cursors.append(page.next_cursor)


async def list_all(client: Client) -> list[dict[str, Any]]:
    """All the resources and resource templates of the server that `client` is connected to."""
    found = []
    for method, key in (
        (client.list_resources, "resources"),
        (client.list_resource_templates, "resource_templates"),
    ):
        try:
            found += [one async for page in pages(method) for one in getattr(page, key)]
        except MCPError as error:
            if error.code != types.METHOD_NOT_FOUND:
                raise
    return [one.model_dump(mode="json", by_alias=True, exclude_none=True) for one in found]


async def read(client: Client, uri: str) -> Any:
    """The text or bytes at `uri`, or a list of those if the resource has several parts."""
    parts = [_content(one) for one in (await client.read_resource(uri)).contents]
    return parts if len(parts) > 1 else next(iter(parts), None)


def _content(part: types.TextResourceContents | types.BlobResourceContents) -> str | bytes:
    return part.text if isinstance(part, types.TextResourceContents) else base64.b64decode(part.blob)
