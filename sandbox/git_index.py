"""The paths that a repository tracks, read from its index. Git itself would run what its settings name."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from sandbox import git
from sandbox.seen import Seen

_MAX_BYTES, _MAX_PATH = 1 << 28, 1 << 13
_STAT_BYTES, _EXTENDED = 40, 0x4000


def tracked(seen: Seen, store: str, names: tuple[str, ...]) -> list[str]:
    """Those in the index of the repository `store` that are, or lie in, one of the relative paths `names`."""
    index, width = _read(seen, f"{store}/index"), git.hash_size(seen, store)
    # A split index keeps most of its entries in a second file, whose hash it holds.
    start = index.rfind(b"link\0\0")
    shared = b"" if start < 0 else _read(seen, f"{store}/sharedindex.{index[start + 8 :][:width].hex()}")
    wanted = tuple(os.fsencode(name) + b"/" for name in names)
    found: list[str] = []
    for data in index, shared:
        # Before version 4 each path is written whole, so most indexes need no parsing.
        if data[4:8] == b"\0\0\0\4" or any(name[:-1] in data for name in wanted):
            with suppress(struct.error, ValueError, IndexError):  # Git refuses a damaged index too.
                found.extend(
                    os.fsdecode(path) for path in _paths(data, width) if (path + b"/").startswith(wanted)
                )
    return found


def _read(seen: Seen, file: str) -> bytes:
    try:
        return seen.read(file, min(os.path.getsize(file), _MAX_BYTES))
    except OSError:
        return seen.read(file)


def _paths(data: bytes, hash_size: int) -> Iterator[bytes]:
    """The format is that of gitformat-index(5)."""
    version, count = struct.unpack_from(">4xII", data)
    entry, path = 12, b""
    for _ in range(count):
        at = entry + _STAT_BYTES + hash_size
        at += 4 if struct.unpack_from(">H", data, at)[0] & _EXTENDED else 2
        if version == 4:  # A path is the one before it, less some bytes, and a new ending.
            dropped = data[at] & 0x7F
            while data[at] & 0x80 and dropped <= len(path):
                at += 1
                dropped = (dropped + 1) << 7 | data[at] & 0x7F
            end = data.index(0, at + 1)
            path, entry = path[: len(path) - dropped] + data[at + 1 : end], end + 1
            if len(path) > _MAX_PATH:
                return
        else:
            end = data.index(0, at)
            path, entry = data[at:end], entry + ((end - entry + 8) & ~7)
        yield path
