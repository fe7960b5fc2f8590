"""A repository's index, as gitformat-index(5) describes it. Git itself would run what its settings name."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress

from sandbox import git
from sandbox.seen import Seen

_MAX_BYTES, _MAX_PATH = 1 << 28, 1 << 13
# The places of an entry's fields, and two bits in the first byte of its flags.
_MODIFIED, _SIZE, _HASH = 8, 36, 40
_ASSUME_UNCHANGED, _EXTENDED = 0x80, 0x40


def tracked(seen: Seen, store: str) -> Iterator[bytes]:
    """The paths in the index of the repository `store`."""
    index, width = _read(seen, f"{store}/index"), git.hash_size(seen, store)
    # A split index keeps most of its entries in a second file, whose hash it holds.
    start = index.rfind(b"link\0\0")
    shared = b"" if start < 0 else _read(seen, f"{store}/sharedindex.{index[start + 8 :][:width].hex()}")
    return (path for data in (index, shared) for _, path in _entries(data, width) if path)


def may_track(seen: Seen, store: str, names: list[bytes]) -> bool:
    """False only if no path starts with one of `names`. Before version 4, each path is written whole."""
    index = _read(seen, f"{store}/index")
    return index[4:8] == b"\0\0\0\4" or any(name in index for name in names)


def assuming_unchanged(seen: Seen, store: str, is_chosen: Callable[[bytes], bool]) -> bytes | None:
    """The index as `git update-index --assume-unchanged` would leave it, or None if no path is chosen."""
    index, width = _read(seen, file := f"{store}/index"), git.hash_size(seen, store)
    try:
        written = struct.pack(">I", int(os.stat(file).st_mtime) & 0xFFFFFFFF)
    except OSError:
        return None
    copy, has_changed = bytearray(index), False
    for entry, path in _entries(index, width):
        if path and is_chosen(path):
            copy[entry + _HASH + width] |= _ASSUME_UNCHANGED
            has_changed = True
        elif index[entry + _MODIFIED : entry + _MODIFIED + 4] >= written:
            # Git reads a file that is as new as the index, since its times may hide a change. The copy is
            # newer, so there a size of zero has to ask for that.
            copy[entry + _SIZE : entry + _HASH] = bytes(4)
    if not has_changed:
        return None
    import hashlib

    copy[-width:] = hashlib.new("sha1" if width == 20 else "sha256", copy[:-width]).digest()
    return bytes(copy)


def _read(seen: Seen, file: str) -> bytes:
    try:
        return seen.read(file, min(os.path.getsize(file), _MAX_BYTES))
    except OSError:
        return seen.read(file)


def _entries(data: bytes, hash_size: int) -> Iterator[tuple[int, bytes]]:
    """Where each entry starts, and its path."""
    with suppress(struct.error, ValueError, IndexError):  # Git refuses a damaged index too.
        version, count = struct.unpack_from(">4xII", data)
        entry, path = 12, b""
        for _ in range(count):
            at = entry + _HASH + hash_size
            at += 4 if data[at] & _EXTENDED else 2
            if version == 4:  # A path is the one before it, less some bytes, and a new ending.
                dropped = data[at] & 0x7F
                while data[at] & 0x80 and dropped <= len(path):
                    at += 1
                    dropped = (dropped + 1) << 7 | data[at] & 0x7F
                end = data.index(0, at + 1)
                path, following = path[: len(path) - dropped] + data[at + 1 : end], end + 1
                if len(path) > _MAX_PATH:
                    return
            else:
                end = data.index(0, at)
                path, following = data[at:end], entry + ((end - entry + 8) & ~7)
            yield entry, path
            entry = following
