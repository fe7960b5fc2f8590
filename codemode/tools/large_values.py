"""Checks a large value from a worker, and writes it as plain JSON, without ever decoding all of it.

The work comes in short steps, as a generator, so that a caller can serve others in between.
"""

import re
from array import array
from binascii import a2b_base64
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from codemode.guest.values import COLLIDING_KEYS, MAX_COLLIDING_KEYS, SAME_KEYS, TAG, as_key
from codemode.tools import encoding, pieces
from codemode.tools.pieces import PIECE, Bytes, Pieces

T = TypeVar("T")
Steps = Generator[None, None, T]
Span = tuple[int, int]

MAX_KEY_BYTES = 2**20
DEPTH_STEPS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))
"""A table for `translate` that gives, as a signed byte, what each byte of JSON adds to the depth."""
_SEPARATORS = bytes(255 if byte in b",:" else 0 for byte in range(256))
_NUMBER_SHAPES = bytes.maketrans(b"123456789E", b"000000000e")
_MAY_OVERFLOW = (b"0e000", b"0e+000", b"0" * 200)
_MAP = b'{"%b":"map","v":[' % TAG.encode()
_BASE64 = re.compile(rb'\{"\$tag":"(bytes|str)","v":"([A-Za-z0-9+/]*={0,2})"\}')
_INTEGER = re.compile(rb'\{"\$tag":"int","v":"(-?[0-9a-fx]+)"\}')
_MISPLACED_TAG = "a tag that is not in its usual form"


@dataclass(frozen=True, slots=True, repr=False)
class Encoded:
    """A value that is known to decode."""

    data: bytes
    plain: Bytes
    """As compact, standard JSON, by the rule of `encoding.plain`. With no tags, this is `data` itself."""


def check(data: bytes | msgspec.Raw, plain: bytearray | None = None) -> Steps[Encoded]:
    """Raises ValueError unless `encoding.decode` would take `data`. Its depth is already checked.

    A caller that gives the buffer `plain` may take what has been written from it between steps.
    """
    compact: bytes = msgspec.json.format(data, indent=-1)
    del data
    # That has checked all but the UTF-8, the range of the numbers, and the tags.
    for _ in pieces.decode(pieces.cut(compact), "strict"):
        pass
    yield
    if not encoding.is_tagged(compact) and not _may_overflow(compact):
        return Encoded(compact, compact)
    plain = bytearray() if plain is None else plain
    separators = yield from _find_separators(compact)
    yield from _Writer(compact, separators, plain).write(0, len(compact), 1)
    return Encoded(compact, plain)


def finish(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


def plain_pieces(data: bytes) -> Pieces:
    """Bridge data of any size as plain JSON."""
    if len(data) <= PIECE:
        yield msgspec.json.encode(encoding.plain(encoding.decode(data)))
        return
    steps = check(data, plain := bytearray())
    try:
        while True:  # It is passed on as it is made, since it can be several times the size of the data.
            next(steps)
            yield from pieces.cut(plain)
            plain.clear()
            yield b""
    except StopIteration as stop:
        yield from pieces.cut(stop.value.plain)


def _may_overflow(data: bytes) -> bool:
    """False only if no number can be out of range. What strings hold may give a false alarm."""
    overlap = max(map(len, _MAY_OVERFLOW))
    for start in range(0, len(data), PIECE):
        shapes = data[start : start + PIECE + overlap].translate(_NUMBER_SHAPES)
        if any(shape in shapes for shape in _MAY_OVERFLOW):
            return True
    return False


def _find_separators(data: bytes) -> Steps[bytearray]:
    """For each comma and colon outside strings, how many containers it is in. Every other byte gets 0."""
    found, depth = bytearray(), 0
    for parts, is_inside in pieces.split_at_quotes(data):
        strings = slice(0 if is_inside else 1, None, 2)
        parts[strings] = map(bytes, map(len, parts[strings]))
        structure = b"\0".join(parts)
        steps = array("b", structure.translate(DEPTH_STEPS))
        depths = bytes(accumulate(steps, initial=depth))
        depth = depths[-1]
        # As integers, the two are masked in one operation.
        masked = int.from_bytes(depths[1:]) & int.from_bytes(structure.translate(_SEPARATORS))
        found += masked.to_bytes(len(structure))
        yield
    return found


class _Writer:
    """Decodes members a piece's worth at a time, and descends into one that is larger than a piece."""

    def __init__(self, data: bytes, separators: bytearray, plain: bytearray) -> None:
        self._data, self._separators, self._plain = data, separators, plain
        self._decode = encoding.decode_tagged if encoding.is_tagged(data) else encoding.decode

    def write(self, start: int, end: int, depth: int) -> Steps[None]:
        """Writes the value in this span. Its own separators, if it has any, are at `depth`."""
        data = self._data
        if end - start <= PIECE:
            self._plain += self._show(b"[%b]" % data[start:end])
        elif data.startswith(b'"', start):
            self._plain += memoryview(data)[start:end]
        elif data.startswith(_MAP, start):
            if self._separators.count(depth, start, end) != 3:  # Two members, and no more.
                raise ValueError(_MISPLACED_TAG)
            yield from self._write_map(start + len(_MAP), end - 2, depth + 1)
        elif (tag := _BASE64.fullmatch(data, start, end)) and (tag.end(2) - tag.start(2)) % 4 == 0:
            yield from self._write_base64(tag[1], *tag.span(2))
        elif tag := _INTEGER.fullmatch(data, start, end):
            for piece in pieces.dump(encoding.plain(int(tag[1], 16))):
                self._plain += piece
        elif data.startswith((b"[", b"{"), start):
            yield from self._write_container(start, end, depth)
        else:
            raise ValueError("a number with too many digits")

    def _show(self, container: bytes) -> bytes:
        """What is between the brackets, as plain JSON."""
        value = self._decode(container)
        if not encoding.is_tagged(container):
            return container[1:-1]
        return msgspec.json.encode(encoding.plain(value))[1:-1]

    def _write_base64(self, tag: bytes, start: int, end: int) -> Steps[None]:
        if tag == b"bytes":
            self._plain += memoryview(self._data)[start - 1 : end + 1]
            return
        # Base64 is cut only between groups of four. Each lone surrogate costs a call to the error handler.
        size = PIECE // 32 * 4
        units = (a2b_base64(self._data[at : min(at + size, end)]) for at in range(start, end, size))
        for piece in pieces.quote(map(encoding.plain, pieces.decode(units, "surrogatepass", "utf-16-le"))):
            self._plain += piece
            yield

    def _write_container(self, start: int, end: int, depth: int) -> Steps[None]:
        opening, closing = self._data[start : start + 1], self._data[end - 1 : end]
        is_object = opening == b"{"
        for place, (first, last) in enumerate(self._runs(start + 1, end - 1, depth, is_object)):
            self._plain += b"," if place else opening
            if last - first <= PIECE:
                run = opening + self._data[first:last] + closing
                if is_object:
                    self._refuse_tag(run)
                self._plain += self._show(run)
            else:
                if is_object:
                    colon = self._separators.index(depth, first, last)
                    if colon - first <= PIECE:
                        self._refuse_tag(b"{%b:0}" % self._data[first:colon])
                    self._plain += memoryview(self._data)[first : colon + 1]
                    first = colon + 1
                yield from self.write(first, last, depth + 1)
            yield
        self._plain += closing

    def _refuse_tag(self, members: bytes) -> None:
        if self._decode is encoding.decode_tagged and TAG in encoding.decode_members(members):
            raise ValueError(_MISPLACED_TAG)

    def _runs(self, start: int, end: int, depth: int, in_pairs: bool) -> Iterator[Span]:
        """Spans that hold as many whole members as fit in a piece, or else one that is larger."""
        separators = self._separators
        while end - start > PIECE:
            stop = separators.rfind(depth, start, start + PIECE + 1)
            if in_pairs and stop >= 0 and separators.count(depth, start, stop) % 2 == 0:
                stop = separators.rfind(depth, start, stop)
            if stop < 0:
                after_key = separators.index(depth, start, end) + 1 if in_pairs else start
                if (stop := separators.find(depth, after_key, end)) < 0:
                    break
            yield start, stop
            start = stop + 1
        yield start, end

    def _write_map(self, start: int, end: int, depth: int) -> Steps[None]:
        """As an object, or as a list of pairs if two keys would have the same name."""
        runs = list(self._runs(start, end, depth, in_pairs=True))
        names_repeat = yield from self._check_keys(runs, depth)
        plain = self._plain
        for place, (first, last) in enumerate(runs):
            plain += b"," if place else b"[" if names_repeat else b"{"
            keys, items = self._read_pairs(first, last, depth)
            keys = encoding.plain(keys)
            if items is None:
                [key] = keys
                shown = msgspec.json.encode(key if names_repeat else encoding.name_of(key))
                plain += b"[%b," % shown if names_repeat else b"%b:" % shown
                yield from self.write(self._separators.index(depth, first) + 1, last, depth + 1)
                plain += b"]" * names_repeat
            else:
                pairs = zip(
                    keys if names_repeat else map(encoding.name_of, keys), encoding.plain(items), strict=True
                )
                plain += msgspec.json.encode(list(pairs) if names_repeat else dict(pairs))[1:-1]
            yield
        plain += b"]" if names_repeat else b"}"

    def _read_pairs(self, start: int, end: int, depth: int) -> tuple[list[Any], list[Any] | None]:
        """The keys and the values of a run. The value of a pair that is larger than a piece is not read."""
        if is_large := end - start > PIECE:
            end = self._separators.index(depth, start, end)
            if end - start > MAX_KEY_BYTES:
                raise ValueError("a key of more than 1 MiB, in a dict whose keys are not all strings")
        flat = self._decode(b"[%b]" % self._data[start:end])
        return list(map(as_key, flat[::2])), None if is_large else flat[1::2]

    def _check_keys(self, runs: list[Span], depth: int) -> Steps[bool]:
        """Refuses the keys that `untag` would, and tells whether two have the same name."""
        hashes, kinds = _Hashes(), set[type]()
        for run in runs:
            keys, _ = self._read_pairs(*run, depth)
            try:
                hashes.add(map(_spell_hash, keys))
            except TypeError:
                raise ValueError("a dict as a key") from None
            kinds.update(map(type, keys))
            yield
        suspects = hashes.repeated()
        if suspects.total() > MAX_COLLIDING_KEYS:
            raise ValueError(COLLIDING_KEYS)
        seen = set()
        for run in runs if suspects else ():
            for key in self._read_pairs(*run, depth)[0]:
                if hash(_spell_hash(key)) in suspects:
                    if key in seen:
                        raise ValueError(SAME_KEYS)
                    seen.add(key)
            yield
        hashes = _Hashes()
        for run in () if kinds == {int} else runs:  # Distinct integers have distinct names.
            hashes.add(map(encoding.name_of, encoding.plain(self._read_pairs(*run, depth)[0])))
            yield
        return bool(hashes.repeated())


def _spell_hash(key: object) -> str:
    """Equal for equal keys. A worker can choose the hash of a number, but not that of a string."""
    return str(hash(key))


class _Hashes:
    """Finds repeats among strings in eight bytes for each, where a set would take about a hundred."""

    def __init__(self) -> None:
        self._buckets = [array("q") for _ in range(256)]

    def add(self, strings: Iterable[str]) -> None:
        for number in map(hash, strings):
            self._buckets[number & 255].append(number)

    def repeated(self) -> Counter[int]:
        """How often each hash came again. The search stops once there are too many."""
        repeats: Counter[int] = Counter()
        for bucket in self._buckets:
            if repeats.total() <= MAX_COLLIDING_KEYS and len(distinct := set(bucket)) < len(bucket):
                repeats += Counter(bucket) - Counter(distinct)
        return repeats
