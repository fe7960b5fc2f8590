"""The open sessions, by ids that cannot be guessed. One that stays idle is closed."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import anyio
from starlette.exceptions import HTTPException

from codemode import CodeMode, Session, SessionLost
from codemode.service.http.bounds import Bounds
from codemode.service.http.lifetimes import Background
from codemode.service.http.messages import overloaded


@dataclass
class _Entry:
    session: Session
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)


class Sessions:
    def __init__(self, cm: CodeMode, bounds: Bounds) -> None:
        self._cm, self._bounds = cm, bounds
        self._entries: dict[str, _Entry] = {}
        self._expiry = Background(self._expiring)

    def __len__(self) -> int:
        return len(self._entries)

    async def open(self) -> str:
        await self._expiry.get()
        if len(self) >= self._bounds.max_sessions:
            raise overloaded(f"all {self._bounds.max_sessions} sessions are in use")
        id = secrets.token_hex(24)
        self._entries[id] = _Entry(self._cm.session())
        return id

    def close(self, id: str) -> None:
        self._find(id).session.close()
        del self._entries[id]

    async def aclose(self) -> None:
        await self._expiry.stop()
        for id in list(self._entries):
            self.close(id)

    @contextmanager
    def using(self, id: str) -> Iterator[Session]:
        entry = self._find(id)
        entry.users += 1
        try:
            yield entry.session
        except SessionLost:
            problem = "this session's worker has ended, so its variables and files are gone"
            raise HTTPException(409, f"{problem}. POST to /v1/sessions/ID/reset to start afresh") from None
        except RuntimeError:
            self._find(id)  # it may have been closed while this run waited its turn
            raise
        finally:
            entry.users -= 1
            entry.last_used = time.monotonic()

    def _find(self, id: str) -> _Entry:
        if entry := self._entries.get(id):
            return entry
        raise HTTPException(
            404, "there is no such session: it was closed, it expired, or it is on another replica"
        )

    @asynccontextmanager
    async def _expiring(self) -> AsyncIterator[None]:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._expire)
            yield
            tasks.cancel_scope.cancel()

    async def _expire(self) -> None:
        timeout = self._bounds.session_timeout
        while True:
            await anyio.sleep(min(1, timeout / 4))
            for id, entry in list(self._entries.items()):
                if not entry.users and time.monotonic() - entry.last_used > timeout:
                    self.close(id)
