"""Images on their way to the model."""

import base64
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from codemode.tools import pieces

MAX_IMAGE_BYTES = 10 * 2**20
_MOST_PARTS = 1000
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n....IHDR",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}


class Image(Mapping[str, str]):
    """An image. `data` is a PNG, JPEG, GIF or WebP, and `mime_type` is read from it if not given.

    In a tool's result it reaches the model, and the script sees it as this mapping: `{"type": "image",
    "mimeType": ..., "data": <base64>}`.
    """

    __slots__ = ("data", "mime_type")

    def __init__(self, data: bytes, mime_type: str | None = None) -> None:
        self.data = data
        self.mime_type = mime_type or _format_of(data)

    @classmethod
    def parse(cls, source: Any) -> "Image":
        """Reads `source`: bytes, base64 text, a `data:` URL or such a mapping. Its bytes give the format."""
        if isinstance(source, Mapping):
            source = source.get("data")
        if isinstance(source, str):
            try:
                source = base64.b64decode(source.rpartition(",")[2])
            except ValueError:
                source = b""
        if not isinstance(source, bytes):
            raise TypeError("image() takes bytes, base64 text, a figure or an image that a tool returned")
        if len(source) > MAX_IMAGE_BYTES:
            raise ValueError(f"an image is at most {MAX_IMAGE_BYTES // 2**20} MiB; scale it down")
        return cls(source)

    @classmethod
    def all_in(cls, source: Any) -> Iterator["Image"]:
        """The images anywhere in `source`, which is a tool's result or anything that `parse` takes."""
        blocks, parts = [], [source]
        for part in islice(parts, _MOST_PARTS):  # The list grows as it is read.
            if isinstance(part, Mapping) and part.get("type") == "image":
                blocks.append(part)
            elif isinstance(part, Mapping | list):
                parts += islice(part.values() if isinstance(part, Mapping) else part, _MOST_PARTS)
        return map(cls.parse, blocks or [source])

    @property
    def base64(self) -> str:
        """Its bytes as base64 text."""
        return base64.b64encode(self.data).decode()

    def base64_pieces(self) -> Iterator[str]:
        """`base64` in pieces, so that a large image is never held twice."""
        return pieces.base64(self.data)

    def __getitem__(self, key: str) -> str:
        return self.base64 if key == "data" else {"type": "image", "mimeType": self.mime_type}[key]

    def __iter__(self) -> Iterator[str]:
        return iter(("type", "mimeType", "data"))

    def __len__(self) -> int:
        return 3

    def __repr__(self) -> str:
        return f"<Image {self.mime_type}, {len(self.data)} bytes>"


def _format_of(data: bytes) -> str:
    for mime_type, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return mime_type
    raise ValueError("this data is no PNG, JPEG, GIF or WebP image")
