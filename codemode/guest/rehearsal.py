"""Runs dummy scripts against canned replies, so that a spare's page faults come before its real run."""

from __future__ import annotations

import _socket
import gc
import os
import sys

from .bridge import Bridge
from .ending import has_finalizers
from .wire import encode
from .worker import Worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# They stand for scripts in general: the syntax, built-ins and modules that most of them use.
_PLAIN = """
def total(rows, scale=1):
    return sum(row["n"] * scale for row in rows if row.get("name") in ("a", "b"))
found, seen = {}, set()
rows = await tools.echo(page=1, q="x")
for page in range(1):
    try:
        rows += await tools.other(page)
    except (KeyError, ValueError) as error:
        continue
    while len(seen) < 2:
        seen.add(len(seen))
    found[f"p{page:02}"] = found.get("p", 0) + total(rows)
words = [word.strip().lower() for word in "A, b".split(",") if not word.startswith("#")]
return {"found": sorted(found.items(), key=lambda item: -item[1])[:3], "mean": round(1 / 3, 2), "all": words}
"""
_WITH_IMPORTS = """
import asyncio, json, re
from collections import Counter, defaultdict
from datetime import datetime

async def fetch():
    return await asyncio.gather(*(tools.echo(page=page) for page in range(1)))
[rows] = await fetch()
counts = Counter(re.compile(r"^(?P<word>\\w+) [a-z]*?(\\d{2}|x)$", re.M).findall("a bx")).most_common(1)
re.purge()
when = datetime.fromisoformat("2024-01-02T03:04:05+00:00").strftime("%Y-%m")
json.loads(json.dumps([rows, counts, when, defaultdict(list)], indent=1))
"""
_RUN = {
    "type": "run", "id": 0, "inputs": {}, "tools": ["echo"], "spin": True, "last": False,
    "parameters": {"echo": ["page", "q"]},
}  # fmt: skip
_ROWS = b'[{"n":1.5,"name":"a","tags":[1,null,true]}]'


def rehearse(settings: dict[str, Any], is_called_off: Callable[[], object] = bool) -> None:
    """Leaves the process's `__main__` and built-ins to be claimed by a new Worker."""
    ours, hosts = _socket.socketpair()

    def write_and_answer(fd: int, data: bytes) -> int:
        if b'"error"' in data:
            raise SystemError(f"a rehearsal failed: {data.decode()}")
        if b'"type":"done"' not in data:
            value = b"null" if b'"helper"' in data else _ROWS
            hosts.send(b'{"type":"tool_result","id":%d,"value":%b}\n' % (bridge.last_id, value))
        return os.write(fd, data)

    bridge = Bridge(ours.fileno(), write_and_answer)
    for script in (_WITH_IMPORTS if "asyncio" in sys.modules else "1 + 1", _PLAIN):
        if is_called_off():
            break
        hosts.send(encode(_RUN | {"script": script}) + b"\n")
        worker = Worker(bridge, settings)
        worker.serve_one()
        if worker.top_level.loop:
            worker.top_level.loop.close()
    if not is_called_off():
        has_finalizers()
        gc.collect()
    ours.close()
    hosts.close()
