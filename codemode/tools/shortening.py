"""Fits text in a budget: repeated lines fold, and then the middle is cut.

Only the lines that are kept are read one by one, however many there are in all.
"""

import codecs

from codemode.tools import pieces

Run = tuple[bytes, int]
"""A line, and how many times in a row it came."""

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_ROOM_FOR_THE_MARK = 50


def shorten(data: bytearray, room: int, remedy: str) -> str:
    """`data` as text of about `room` bytes at most, with no character broken. It uses `data` up."""
    if len(data) <= room and _fits(text := data.decode(errors="replace"), room):
        return text
    runs, used = _first_runs(data, len(data), room)
    if used >= len(data) and _fits(text := _fold(runs).decode(errors="replace"), room):
        return text
    half = max(room - len(remedy) - _ROOM_FOR_THE_MARK, room // 2) // 2
    for share in (half, half // 3):  # A byte that is not UTF-8 becomes three.
        head, start = _head(data, share)
        tail, end = _tail(data, start, share)
        if _fits(head + tail, 2 * half):
            break
    del data[end:], data[:start]
    count = sum(map(len, pieces.decode(pieces.cut(data))))
    return f"{head}\n[{count:,} characters were cut here.{remedy}]\n{tail}"


def _fits(text: str, room: int) -> bool:
    return len(text.encode()) <= room


def _head(data: bytearray, room: int) -> tuple[str, int]:
    """Its text, and where it ends."""
    runs, used = _first_runs(data, len(data), room)
    text, taken = codecs.utf_8_decode(folded := _fold(runs), "replace", False)
    return text, used - (len(folded) - taken)


def _tail(data: bytearray, start: int, room: int) -> tuple[str, int]:
    """Its text, and where it begins, which is not before `start`."""
    data.reverse()
    runs, used = _first_runs(data, len(data) - start, room)
    data.reverse()
    folded = _fold([(line[::-1], count) for line, count in reversed(runs)])
    whole = folded[:3].lstrip(_CONTINUATION_BYTES) + folded[3:]
    return whole.decode(errors="replace"), len(data) - used + len(folded) - len(whole)


def _first_runs(data: bytearray, end: int, room: int) -> tuple[list[Run], int]:
    """As many as fit in `room` once folded, perhaps ending in part of a line, and how far they reach."""
    runs: list[Run] = []
    start = used = 0
    while start <= end and room >= 0:
        stop = min(end, start + room)
        newline = data.find(b"\n", start, min(end, stop + 1))
        line = bytes(data[start : stop if newline < 0 else newline])
        count = 1 if newline < 0 else _count_copies(data, b"\n" + line, newline, end) + 1
        if (size := _folded_size(line, count)) > room:
            count = (room + 1) // (len(line) + 1)
        runs.append((line, count))
        used = start + count * (len(line) + 1) - 1
        if newline < 0:
            break
        start, room = used + 1, room - size - 1
    return runs, used


def _count_copies(data: bytearray, line: bytes, start: int, end: int) -> int:
    """How often `line`, which begins with its line break, comes whole from `start` on."""
    count, stride = 0, 1
    while stride:
        if data.startswith(line * stride, start + count * len(line), end):
            count += stride
            stride *= 2 if stride * len(line) < pieces.PIECE else 1
        else:
            stride //= 2
    after = start + count * len(line)
    is_only_the_start_of_a_line = count and after < end and data[after] != ord("\n")
    return count - 1 if is_only_the_start_of_a_line else count


def _note(count: int) -> bytes:
    return f"[the line above came {count:,} times]".encode()


def _folded_size(line: bytes, count: int) -> int:
    return len(line) + (min((count - 1) * (len(line) + 1), len(_note(count)) + 1) if count > 1 else 0)


def _fold(runs: list[Run]) -> bytes:
    lines: list[bytes] = []
    for line, count in runs:
        is_shorter = count > 1 and (count - 1) * (len(line) + 1) > len(_note(count))
        lines += (line, _note(count)) if is_shorter else [line] * count
    return b"\n".join(lines)
