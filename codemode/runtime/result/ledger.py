"""The ledger: all that resuming needs to know of a run's calls, and its form as text.

The text is one or more lines of JSON, each with a checksum. A line with a `head` holds a whole ledger. One
without holds the entries that have changed since the line before. docs/pausing.md describes the format.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from codemode.runtime.result import Call, CallStatus, Pauser
from codemode.tools import encoding
from codemode.tools.images import Image

FORMAT_VERSION = 1
_LINE = '{"codemode_ledger":%d,"sha256":"%s","body":%s}\n'
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


class BadLedger(ValueError):
    """A run cannot resume this ledger. Nothing has run."""


class Entry(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A `Call` as it is saved. Its values are the very text that crossed to or from the worker."""

    id: _Count
    tool: str
    arguments: str
    status: CallStatus
    began: _Count
    ended: _Count = 0
    turn: _Count = 0
    result: str | None = None
    images: tuple[tuple[str, bytes], ...] = ()
    error: str | None = None
    raised: str | None = None
    took_effect: bool = False
    was_dropped: bool = False
    allows_correction: bool = False
    pause_id: str | None = None
    paused_by: Pauser | None = None
    rewritten: str | None = None
    is_new: bool = False


class _Head(msgspec.Struct, forbid_unknown_fields=True):
    language: str
    script: str
    unfinished: bool
    run: str = ""


class _Body(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, kw_only=True):
    head: _Head | None = None
    entries: list[Entry]


class _Line(msgspec.Struct):
    codemode_ledger: int
    sha256: str = ""
    body: msgspec.Raw = msgspec.Raw()


@dataclass(frozen=True, eq=False)
class Ledger:
    language: str
    script: str
    """The digest of the script that wrote it."""
    is_unfinished: bool
    """Whether that script was paused or still running, and so is to take the same path again."""
    calls: Sequence[Call]
    carried: Sequence[Call] = ()
    """The calls of earlier runs that it did not reach."""
    run: str = ""
    """The id of the run that wrote it, from which the keys of later calls are derived."""

    @property
    def entries(self) -> list[Call]:
        """The calls that came as far as the ledger, oldest first."""
        return sorted(filter(_began, (*self.calls, *self.carried)), key=_began)

    @property
    def pause_ids(self) -> set[str]:
        return {call.pause_id for call in self.calls if call.pause_id and call.status == "pending"}

    def saved_entries(self) -> list[Entry]:
        carried = (msgspec.structs.replace(entry_of(call), turn=0) for call in filter(_began, self.carried))
        return [*map(entry_of, filter(_began, self.calls)), *carried]

    def text(self) -> str:
        return Writer().whole(self, self.saved_entries())


class Writer:
    """Each line's checksum covers the one before, so that a line that is lost or moved is noticed."""

    _checksum = ""

    def whole(self, ledger: Ledger, entries: list[Entry]) -> str:
        self._checksum = ""
        head = _Head(ledger.language, ledger.script, ledger.is_unfinished, ledger.run)
        return self._line(_Body(head=head, entries=entries))

    def changes(self, entries: list[Entry]) -> str:
        return self._line(_Body(entries=entries))

    def _line(self, body: _Body) -> str:
        encoded = msgspec.json.encode(body)
        self._checksum = _checksum(self._checksum, encoded)
        return _LINE % (FORMAT_VERSION, self._checksum, encoded.decode())


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def read(text: str) -> Ledger:
    """Raises BadLedger unless all of `text` is as it was written."""
    head, entries = None, dict[int, Entry]()
    try:
        for body in _bodies(text):
            if body.head:
                head, entries = body.head, {}
            entries |= {entry.began: entry for entry in body.entries}
        calls = list(map(_call_of, entries.values()))
    except BadLedger:
        raise
    except (ValueError, RecursionError) as error:
        raise _damaged(f"{error!s:.200}") from None
    if not head:
        raise _damaged("it is empty, or its first line is missing")
    return Ledger(head.language, head.script, head.unfinished, calls, run=head.run)


def _bodies(text: str) -> Iterable[_Body]:
    checksum = ""
    for source in filter(str.strip, text.removeprefix("\ufeff").split("\n")):
        line = msgspec.json.decode(source, type=_Line)
        if line.codemode_ledger != FORMAT_VERSION:
            raise BadLedger(
                f"this ledger is in format {line.codemode_ledger}, and this release reads format "
                f"{FORMAT_VERSION}. Resume it with the release that wrote it, or a later one. Nothing was run"
            )
        body = msgspec.json.decode(line.body, type=_Body)
        checksum = _checksum("" if body.head else checksum, line.body)
        if checksum != line.sha256:
            raise _damaged("a checksum does not match")
        yield body


def _checksum(previous: str, body: bytes | msgspec.Raw) -> str:
    checksum = hashlib.sha256(previous.encode())
    checksum.update(memoryview(body))
    return checksum.hexdigest()


def _damaged(cause: str) -> BadLedger:
    return BadLedger(
        f"this is not a ledger, or it is damaged ({cause}). Give `resume` the text of `Result.ledger`, whole "
        "and unchanged. Nothing was run"
    )


def _began(call: Call) -> int:
    return call.began


def entry_of(call: Call) -> Entry:
    return Entry(
        call.id,
        call.tool,
        call.encoded_arguments.decode(),
        call.status,
        call.began,
        call.ended,
        call.turn,
        None if call.encoded_result is None else call.encoded_result.decode(),
        tuple((image.mime_type, image.data) for image in call.images),
        call.error,
        None if call.encoded_error is None else call.encoded_error.decode(),
        call.took_effect,
        call.was_dropped,
        call.allows_correction,
        call.pause_id,
        call.paused_by,
        call.rewritten_digest,
        call.is_new and not (call.took_effect or call.was_cancelled),
    )


def _call_of(entry: Entry) -> Call:
    call = Call(entry.id, entry.tool, _encoded(entry.arguments, dict))
    call.status, call.error = entry.status, entry.error
    call.began, call.ended, call.turn = entry.began, entry.ended, entry.turn
    call.encoded_result = None if entry.result is None else _encoded(entry.result)
    call.encoded_error = None if entry.raised is None else _encoded(entry.raised, dict)
    call.images = [Image(data, mime_type) for mime_type, data in entry.images]
    call.took_effect, call.was_dropped = entry.took_effect, entry.was_dropped
    call.allows_correction, call.is_new = entry.allows_correction, entry.is_new
    call.pause_id, call.paused_by, call.rewritten_digest = entry.pause_id, entry.paused_by, entry.rewritten
    return call


def _encoded(text: str, expected: Any = object) -> bytes:
    """It will be put in a line to the worker, so it must be one value on one line."""
    encoded = text.encode()
    if expected is object:
        msgspec.json.decode(encoded, type=msgspec.Raw)
    if b"\n" in encoded or not (expected is object or isinstance(encoding.decode(encoded), expected)):
        raise ValueError("an entry holds a malformed value")
    return encoded
