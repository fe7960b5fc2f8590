"""The files that a script wrote, as MCP resources."""

import mimetypes
import re
from base64 import b64encode
from urllib.parse import quote, unquote

import anyio.to_thread
from mcp import MCPError, types

from codemode import Result, Session, SessionLost
from codemode.runtime.limits import MIB

_URI = re.compile(r"codemode://(?:sessions/(\w+)/)?files/(.*)")
_MAX_EMBEDDED = MIB
"""Bytes in one reply, beyond which a session's files are links. Some clients show a model all of a reply."""
_MAX_READ = 128 * MIB


def contents_of(result: Result, handle: str | None) -> list[types.EmbeddedResource | types.ResourceLink]:
    """Without a session nothing is left to read later, so every file is then in the reply."""
    blocks: list[types.EmbeddedResource | types.ResourceLink] = []
    room = _MAX_EMBEDDED
    for_user = types.Annotations(audience=["user"])
    for name, data in result.files.items():
        if result.keeps_files and len(data) > room:
            link = types.ResourceLink(**dict(_listing(name, len(data), handle)))
            blocks.append(link.model_copy(update={"annotations": for_user}))
        else:
            room -= len(data)
            blocks.append(
                types.EmbeddedResource(resource=_contents(name, data, handle), annotations=for_user)
            )
    return blocks


async def list_files(session: Session | None) -> types.ListResourcesResult:
    """What the session's working folder has now."""
    try:
        sizes = await anyio.to_thread.run_sync(session.list_files) if session else {}
    except (SessionLost, FileNotFoundError):
        sizes = {}
    return types.ListResourcesResult(resources=[_listing(name, size, None) for name, size in sizes.items()])


def handle_in(uri: str) -> str | None:
    """That of the session whose file this is. The session of a connection has none."""
    found = _URI.fullmatch(uri)
    return found[1] if found else None


async def read_file(session: Session | None, uri: str) -> types.ReadResourceResult:
    """Raises MCPError unless `uri` names a file that the session has now."""
    if not (session and (found := _URI.fullmatch(uri))):
        raise MCPError(types.INVALID_PARAMS, f"There is no resource {uri!r:.200}")

    def read() -> types.ReadResourceResult:
        with session.open_file(name := unquote(found[2])) as file:
            if len(data := file.read(_MAX_READ + 1)) > _MAX_READ:
                raise ValueError(f"a resource is at most {_MAX_READ // MIB} MiB; have a script split it")
        return types.ReadResourceResult(contents=[_contents(name, data, found[1])])

    try:
        return await anyio.to_thread.run_sync(read)
    except (OSError, ValueError, SessionLost) as error:
        raise MCPError(types.INVALID_PARAMS, f"Cannot read {uri!r:.200}: {error}") from None


def _uri(name: str, handle: str | None) -> str:
    return f"codemode://{f'sessions/{handle}/' if handle else ''}files/{quote(name)}"


def _listing(name: str, size: int, handle: str | None) -> types.Resource:
    return types.Resource(uri=_uri(name, handle), name=name, mime_type=_type_of(name), size=size)


def _contents(name: str, data: bytes, handle: str | None) -> types.BlobResourceContents:
    """A blob keeps every byte, and keeps the file out of the model's context."""
    uri, blob = _uri(name, handle), b64encode(data).decode()
    return types.BlobResourceContents(uri=uri, mime_type=_type_of(name), blob=blob)


def _type_of(name: str) -> str:
    kind, compression = mimetypes.guess_type(f"/{quote(name)}")
    return kind if kind and not compression else "application/octet-stream"
