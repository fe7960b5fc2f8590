"""Reads and writes text and JSON a piece at a time, so that neither memory nor any one step grows with it.

Decoded whole, JSON can take 25 times its size, and text with one emoji in it four times.
"""

import codecs
from base64 import b64encode
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

PIECE = 2**16
LARGE = 2 * PIECE
"""What has more bytes than this is kept encoded, and handled in pieces."""

Bytes = bytes | bytearray
Pieces = Iterator[Bytes]
"""An empty piece marks a step of work that has nothing to show yet."""

_LONGEST_ESCAPE = len(r"\ud83d\ude00")


def cut(data: Bytes) -> Pieces:
    return (data[start : start + PIECE] for start in range(0, len(data), PIECE))


def decode(pieces: Iterable[Bytes], errors: str = "replace", encoding: str = "utf-8") -> Iterator[str]:
    return codecs.iterdecode(pieces, encoding, errors)  # type: ignore[arg-type]


def base64(data: Bytes) -> Iterator[str]:
    size = PIECE // 4 * 3  # A multiple of three needs no padding.
    return (b64encode(data[start : start + size]).decode() for start in range(0, len(data), size))


def quote(text: str | Bytes | Iterator[str]) -> Pieces:
    """As a JSON string. Bytes are taken for UTF-8."""
    if isinstance(text, str):
        parts: Iterator[str] = (text[start : start + PIECE] for start in range(0, len(text), PIECE))
    else:
        parts = decode(cut(text)) if isinstance(text, Bytes) else text
    yield b'"'
    for part in parts:
        yield msgspec.json.encode(part)[1:-1]
    yield b'"'


def unquote(string: Bytes) -> Iterator[str]:
    """The text of a valid JSON string."""
    start, end = 1, len(string) - 1
    while start < end:
        stop = min(start + PIECE, end)
        for shortfall in range(_LONGEST_ESCAPE):
            try:
                text: str = msgspec.json.decode(b'"%b"' % bytes(string[start : stop - shortfall]))
                break
            except ValueError:  # The cut fell inside a character or an escape.
                pass
        else:
            raise ValueError("this is not a JSON string")
        start = stop - shortfall
        yield text


def split_at_quotes(data: Bytes) -> Iterator[tuple[list[Bytes], bool]]:
    """Each piece of JSON split where its strings begin and end, and whether it begins inside one.

    Escaped quotes and backslashes are blanked, and every other byte keeps its place.
    """
    is_inside = is_escaped = False
    for piece in cut(data):
        if is_escaped:
            piece = b"0" + piece[1:]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"00").replace(b'\\"', b"00")
        parts: list[Any] = piece.split(b'"')
        yield parts, is_inside
        is_escaped = piece.endswith(b"\\")
        is_inside ^= len(parts) % 2 == 0


def dump(content: Any) -> Pieces:
    """`content` as JSON. An iterator in it stands for the JSON that it yields. Small pieces are joined."""
    joined = bytearray()
    for piece in _dump(content):
        joined += piece
        if len(joined) >= PIECE or not piece:
            yield joined
            joined = bytearray()
    yield joined


def _dump(content: Any) -> Pieces:
    if isinstance(content, Iterator):
        yield from content
    elif isinstance(content, dict) and content:
        for place, (key, item) in enumerate(content.items()):
            yield b"%b%b:" % (b"," if place else b"{", msgspec.json.encode(key))
            yield from _dump(item)
        yield b"}"
    elif isinstance(content, list) and content:
        for place, item in enumerate(content):
            yield b"," if place else b"["
            yield from _dump(item)
        yield b"]"
    elif isinstance(content, str) and len(content) > PIECE:
        yield from quote(content)
    else:
        yield msgspec.json.encode(content)
