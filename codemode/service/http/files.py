"""The routes for a session's files, which pass through a piece at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar
from urllib.parse import unquote_to_bytes

import anyio
import anyio.to_thread
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from codemode import Session
from codemode.runtime.files.content import PIECE, check_room, require_scratch
from codemode.service.http.admission import Admission
from codemode.service.http.lifetimes import cancelled_on_departure
from codemode.service.http.messages import BYTES, reply
from codemode.service.http.sessions import Sessions
from sandbox import Policy

T = TypeVar("T")
# A script wrote the file, so no browser may take it for a page of this server's.
_DOWNLOAD_HEADERS = [
    (b"content-type", BYTES.encode()),
    (b"content-disposition", b"attachment"),
    (b"x-content-type-options", b"nosniff"),
]


class _Name(PathConvertor):
    regex = "(?s:.*)"  # starlette's own would drop a line feed from the end of a name.


register_url_convertor("codemode_file", _Name())


class Files:
    """A transfer holds a place in the queue, so that their number is bounded and draining waits for them."""

    def __init__(self, sessions: Sessions, admission: Admission, policy: Policy) -> None:
        self._sessions, self._admission, self._policy = sessions, admission, policy

    def routes(self) -> list[Route]:
        return [
            Route("/v1/sessions/{id}/files", self._list),
            Route(
                "/v1/sessions/{id}/files/{name:codemode_file}", self._one, methods=["GET", "PUT", "DELETE"]
            ),
        ]

    async def _list(self, request: Request) -> Response:
        with self._session_of(request) as session:
            return reply({"files": await _on_thread(session.list_files)})

    async def _one(self, request: Request) -> ASGIApp:
        name = request.path_params["name"]
        try:
            unquote_to_bytes(request.scope.get("raw_path") or b"").decode()
        except UnicodeDecodeError:  # The server has put U+FFFD in its place, so two names would become one.
            raise HTTPException(400, "a file's name must be UTF-8, percent-encoded") from None
        if request.method in ("GET", "HEAD"):
            return cancelled_on_departure(partial(self._download, request, name))
        with self._session_of(request) as session:
            if request.method == "PUT":
                await self._upload(request, session, name)
            else:
                await _on_thread(partial(session.remove_file, name))
        return Response(status_code=204)

    async def _upload(self, request: Request, session: Session, name: str) -> None:
        check_room(int(request.headers.get("content-length", 0)), self._policy.scratch)
        with self._admission, ExitStack() as stack:
            file = await _on_thread(lambda: stack.enter_context(session.create_file(name)))
            async for part in request.stream():
                await _on_thread(partial(file.write, part))

    async def _download(self, request: Request, name: str, scope: Scope, _: Receive, send: Send) -> None:
        with self._session_of(request) as session, self._admission, session.open_file(name) as file:
            size = os.fstat(file.fileno()).st_size
            headers = [*_DOWNLOAD_HEADERS, (b"content-length", b"%d" % size)]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            left = 0 if scope["method"] == "HEAD" else size
            while left:
                if not (piece := await _on_thread(partial(file.read, min(left, PIECE)))):
                    raise OSError("a script shortened a file while it was being sent")
                left -= len(piece)
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})

    @contextmanager
    def _session_of(self, request: Request) -> Iterator[Session]:
        with self._sessions.using(request.path_params["id"]) as session:
            require_scratch(self._policy)
            try:
                yield session
            except FileNotFoundError:
                problem = "the session has no such file; GET /v1/sessions/ID/files lists those that it has"
                raise HTTPException(404, problem) from None


async def _on_thread(function: Callable[[], T]) -> T:
    """It may wait for a worker, so it takes none of the threads that the host application shares."""
    return await anyio.to_thread.run_sync(function, limiter=anyio.CapacityLimiter(1))
