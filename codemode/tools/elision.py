"""Takes the base64 of pictures and blobs out of text for a model, to which it means nothing."""

import re
from collections.abc import Iterator, Sequence

from codemode.tools.images import Image

# How the base64 of a PNG, JPEG, GIF or WebP begins, and what comes before that of an MCP blob or sound.
_PICTURES = (b"iVBORw0KGg", b"/9j/", b"R0lGOD", b"UklGR")
_BLOBS = (b'"blob": "', b"'blob': '", b"blob: '", b'"audio", "data": "', b"'audio', 'data': '")
_BASE64 = re.compile(rb"[A-Za-z0-9+/]*+={0,2}")
_LONG = 1000
_MOST_PLACES = 1000  # for each of those starts


def without_base64(text: bytearray, attached: Sequence[Image]) -> bytearray:
    """`text` with a short note in place of each attached image, and of any other that is long."""
    spans = sorted(_spans(text, attached))
    if not spans:
        return text
    kept, done, view = bytearray(), 0, memoryview(text)
    for start, end, note in spans:
        if start >= done:
            kept += view[done:start]
            kept += note.encode()
            done = end
    kept += view[done:]
    return kept


def _spans(text: bytearray, attached: Sequence[Image]) -> Iterator[tuple[int, int, str]]:
    for opening in *_PICTURES, *_BLOBS:
        end, is_picture = 0, opening in _PICTURES
        for _ in range(_MOST_PLACES):
            if (start := text.find(opening, end)) < 0:
                break
            start += 0 if is_picture else len(opening)
            end = _BASE64.match(text, start).end()  # type: ignore[union-attr]
            if is_picture and text[start - 1 : start].isalnum():  # It is the middle of some other base64.
                continue
            if is_picture and (number := _number_of(text, start, end, attached)):
                yield start, end, f"<base64 of image {number}>"
            elif end - start >= _LONG:
                remedy = "; pass a picture to image() to see it" if is_picture else ""
                yield start, end, f"<{end - start:,} characters of base64{remedy}>"


def _number_of(text: bytearray, start: int, end: int, attached: Sequence[Image]) -> int | None:
    for number, image in enumerate(attached, 1):
        if (len(image.data) + 2) // 3 * 4 == end - start and text.startswith(image.base64.encode(), start):
            return number
    return None
