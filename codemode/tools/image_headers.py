"""Reads an image's size from its header, and sees that the file is whole. No pixel is ever decoded here."""

import struct

from codemode.tools.images import Image

_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_SEGMENTS = 10_000


def dimensions(image: Image) -> tuple[int, int] | None:
    """Its width and height, or None if it is cut short, or is not of the format that it claims."""
    try:
        size = _READERS[image.mime_type](image.data)
    except (LookupError, struct.error):
        return None
    return size if size and all(size) else None


def _png(data: bytes) -> tuple[int, int] | None:
    is_whole = data.startswith(b"\x89PNG") and data.rfind(b"IEND\xaeB`\x82") > data.find(b"IDAT") > 0
    return struct.unpack_from(">II", data, 16) if is_whole else None


def _gif(data: bytes) -> tuple[int, int] | None:
    is_whole = data.startswith(b"GIF8") and data.rstrip(b"\0\r\n").endswith(b"\0;")
    return struct.unpack_from("<HH", data, 6) if is_whole else None


def _jpeg(data: bytes) -> tuple[int, int] | None:
    at = 2
    for _ in range(_MOST_SEGMENTS):
        start, marker, length = struct.unpack_from(">BBH", data, at)
        if start != 0xFF:
            break
        if marker in _JPEG_FRAMES:
            height, width = struct.unpack_from(">HH", data, at + 5)
            return (width, height) if data.rfind(b"\xff\xd9") > at else None
        at += 1 if marker == 0xFF else 2 + length  # A marker may be padded.
    return None


def _webp(data: bytes) -> tuple[int, int] | None:
    if not data.startswith(b"RIFF") or len(data) < 8 + struct.unpack_from("<I", data, 4)[0]:
        return None
    match data[12:16]:
        case b"VP8X":
            return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
        case b"VP8L":
            [bits] = struct.unpack_from("<I", data, 21)
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case b"VP8 ":
            width, height = struct.unpack_from("<HH", data, 26)
            return width & 0x3FFF, height & 0x3FFF
    return None


_READERS = {"image/png": _png, "image/gif": _gif, "image/jpeg": _jpeg, "image/webp": _webp}
