"""Checks the files that a caller gives, and reads each a piece at a time."""

import os
import stat
from collections.abc import Iterator, Mapping
from typing import IO, Any

import sandbox
from sandbox.limits import format_size

Content = bytes | bytearray | memoryview | str | os.PathLike[str]
"""Bytes, text to store as UTF-8, or the path of a file to copy."""

PIECE = 2**20
MAX_NAME_BYTES, MAX_DEPTH = 1024, 32
MAX_GIVEN = 10_000
_MAX_PART_BYTES = 255
_BLOCK = 4096
_SLACK = 16 * _BLOCK  # A sandbox whose scratch space is quite full is killed.


class BadInput(ValueError):
    """A run cannot take these files, this standard input or this plain program. Nothing has run."""


class NoRoom(BadInput):
    """The files do not fit in scratch space."""


def parts_of(name: object) -> list[str]:
    """The folders and the file in a name. Raises BadInput unless it stays inside the working folder."""
    if not isinstance(name, str):
        raise TypeError(f"a file's name is a str, not {type(name).__name__}")
    parts = name.removeprefix("./").split("/")
    if "\0" in name or not {"", ".", ".."}.isdisjoint(parts):
        raise BadInput(
            f"{name!r:.200} cannot name a file: write a relative path with no '..', such as 'in/orders.csv'"
        )
    try:
        sizes = [len(part.encode()) for part in parts]
    except UnicodeEncodeError:
        raise BadInput(f"{name!r:.200} cannot name a file: it is not valid Unicode") from None
    if max(sizes) > _MAX_PART_BYTES or sum(sizes) + len(parts) - 1 > MAX_NAME_BYTES or len(parts) > MAX_DEPTH:
        raise BadInput(
            f"{name!r:.200} is too long for a file's name, which has at most {MAX_NAME_BYTES:,} bytes, "
            f"in at most {MAX_DEPTH} parts of {_MAX_PART_BYTES} bytes"
        )
    return parts


def checked(content: object, what: str) -> bytes | str:
    """The bytes, or else the path of a regular file that has them."""
    if isinstance(content, os.PathLike):
        path = os.path.abspath(os.path.expanduser(os.fsdecode(content)))
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise BadInput(f"{what}: {path!r} is not a regular file; name each file, or pass its bytes")
        return path
    return _as_bytes(content, what)


def _as_bytes(content: object, what: str) -> bytes:
    if isinstance(content, str):
        try:
            return content.encode()
        except UnicodeEncodeError:
            raise BadInput(f"{what} has text that is not valid Unicode; pass bytes") from None
    if isinstance(content, bytes | bytearray | memoryview):
        return bytes(content)
    raise TypeError(f"{what} must be bytes, text or a Path, not {type(content).__name__}")


def checked_files(files: Mapping[str, Content], policy: sandbox.Policy) -> dict[str, bytes | str]:
    """`checked` for each, by its plain name. Refuses files that could not all be stored."""
    if not isinstance(files, Mapping):
        raise TypeError(f"files must map names to bytes, text or Paths, and not be a {type(files).__name__}")
    if not files:
        return {}
    require_scratch(policy)
    if len(files) > MAX_GIVEN:
        raise BadInput(f"a run takes at most {MAX_GIVEN:,} files; pass an archive")
    found = {"/".join(parts_of(name)): checked(data, f"the file {name!r}") for name, data in files.items()}
    if len(found) < len(files):
        raise BadInput("a file is named twice, with and without './'; keep one")
    for name in found:
        folder = name
        while folder := folder.rpartition("/")[0]:
            if folder in found:
                raise BadInput(f"{folder!r} is given as a file, and as the folder of {name!r}; rename one")
    check_room(sum(map(space_for, found.values())), policy.scratch)
    return found


def require_scratch(policy: sandbox.Policy) -> None:
    if not policy.scratch:
        raise BadInput(
            f"files need scratch space, and the policy {policy.name!r} has none: use the policy 'data'"
        )


def size_of(content: bytes | str) -> int:
    return len(content) if isinstance(content, bytes) else os.stat(content).st_size


def space_for(content: bytes | str) -> int:
    return -(-size_of(content) // _BLOCK) * _BLOCK


def check_room(size: int, room: int) -> None:
    if size > room - _SLACK:
        raise NoRoom(
            f"there is room for {format_size(max(0, room - _SLACK))} of files in scratch space, which is "
            "too little: pass less, or raise the policy's `scratch`"
        )


def pieces_of(content: bytes | str) -> Iterator[bytes | memoryview]:
    if isinstance(content, bytes):
        whole = memoryview(content)
        yield from (whole[start : start + PIECE] for start in range(0, len(content), PIECE))
    else:
        with open(content, "rb", buffering=0) as file:
            while piece := file.read(PIECE):
                yield piece


def pieces_of_stream(stream: IO[Any], what: str) -> Iterator[bytes]:
    """Text is stored as UTF-8, as it is when given whole."""
    while (piece := stream.read(PIECE)) not in (b"", ""):
        yield _as_bytes(piece, what)


def write_all(fd: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]
