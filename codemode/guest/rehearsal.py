"""Runs a dummy script against canned replies, so that a spare's page faults come before its real run."""

from __future__ import annotations

from .bridge import Bridge
from .worker import Worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PLAIN = """
def total(rows):
    return sum(row["n"] for row in rows if row)
found = {}
for page in range(1):
    found[f"p{page}"] = total(await tools.echo(page=page, q="x"))
{"found": sorted(found.items()), "mean": round(1 / 3, 2)}
"""
_WITH_ASYNCIO = """
import asyncio
[rows] = await asyncio.gather(*(tools.echo(page=page) for page in range(1)))
rows
"""


class CannedBridge(Bridge):
    def attach(self, fd: int) -> None:
        self.fd = fd

    def write(self, data: bytes) -> None:
        if b'"check"' in data:
            self.dispatch(b'{"type":"tool_result","id":%d,"value":null}\n' % self.last_id)
        else:
            self.dispatch(b'{"type":"tool_result","id":%d,"value":[{"n":1.5,"echo":"a"}]}\n' % self.last_id)

    def listen(self, loop: Any) -> None:
        pass


def rehearse(settings: dict[str, Any]) -> None:
    for script in ("1", _PLAIN if settings["lean"] else _WITH_ASYNCIO):
        worker = Worker(CannedBridge(-1), settings)
        worker.run({"id": 0, "script": script, "inputs": {}, "spin": False, "last": False})
        if worker.loop:
            worker.loop.close()
