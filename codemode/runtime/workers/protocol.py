"""The line protocol, with no I/O: bytes from a worker in, typed messages out. The worker is hostile."""

from array import array
from itertools import accumulate
from typing import Annotated, Any, Literal

import msgspec

from codemode.guest.values import MAX_DEPTH
from codemode.guest.wire import MAX_MESSAGE_BYTES, MAX_MESSAGE_VALUES
from codemode.tools import encoding

_MAX_WIRE_DEPTH = MAX_DEPTH + 4  # the envelope, and a tag around the innermost value
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")

Id = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
Name = Annotated[str, msgspec.Meta(max_length=1000)]
ABSENT = msgspec.Raw()


class ProtocolError(Exception):
    """The worker sent something that no worker of ours would."""


class Message(msgspec.Struct, tag_field="type", forbid_unknown_fields=True, gc=False):
    pass


class ToolCall(Message, tag="tool_call"):
    id: Id
    tool: Name
    kwargs: msgspec.Raw
    args: msgspec.Raw = ABSENT

    def most_values(self) -> int:
        """An upper bound on the values in its arguments, or 0 where they are too few to matter."""
        if len(self.kwargs) + len(self.args) < 4096:
            return 0
        return sum(map(b"".join((self.kwargs, self.args)).count, (b",", b"[", b"{")))


class Helper(Message, tag="helper"):
    id: Id
    name: Name
    args: msgspec.Raw


class Cancel(Message, tag="cancel"):
    """The script no longer wants this call. It is still answered."""

    id: Id


class Position(Message, tag="position"):
    """The line that the script is on, in reply to SIGURG."""

    line: Id | None = None


class Raised(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    type: Name
    message: str
    line: Id | None = None
    traceback: str = ""
    from_tool: bool = False
    limit: Literal["memory", "processes"] | None = None


class Done(Message, tag="done"):
    id: Id
    value: msgspec.Raw = ABSENT
    assigned: msgspec.Raw = ABSENT
    """With no value: a sketch of what the last statement assigned, by name."""
    error: Raised | None = None
    notes: Annotated[list[Name], msgspec.Meta(max_length=20)] = []
    """Sentences for the model about work that the script began and the worker dropped."""
    threads: Id = 0
    cpu_time: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    peak_memory: Id = 0


class Exit(Message, tag="exit"):
    """How the worker ended, from whoever reaped it. Negative for a signal."""

    status: Annotated[int, msgspec.Meta(ge=-255, le=255)]


_decode = msgspec.json.Decoder(ToolCall | Helper | Cancel | Position | Done | Exit).decode


class Decoder:
    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        *lines, rest = data.split(b"\n")
        if lines and self._partial:
            lines[0] = bytes(self._partial + lines[0])
            self._partial.clear()
        self._partial += rest
        if len(self._partial) > MAX_MESSAGE_BYTES:
            raise ProtocolError("a message of more than 16 MiB")
        return [_parse(line) for line in lines if line]


def _parse(line: bytes) -> Message:
    if is_long := len(line) > _MAX_WIRE_DEPTH:
        _check_size(line)
    try:
        message: Message = _decode(line)
    except ValueError as error:
        raise ProtocolError(f"a malformed message ({error!s:.200})") from None
    # A request may have to wait, and its raw fields are views that would keep the line's padding too.
    if is_long and isinstance(message, ToolCall | Helper):
        message.args = message.args.copy()
        if isinstance(message, ToolCall):
            message.kwargs = message.kwargs.copy()
    return message


def _check_size(line: bytes) -> None:
    """Bounds the memory and the stack that decoding will take."""
    if len(line) > MAX_MESSAGE_BYTES:
        raise ProtocolError("a message of more than 16 MiB")
    if len(line) <= MAX_MESSAGE_VALUES and line.count(b"[") + line.count(b"{") <= _MAX_WIRE_DEPTH:
        return
    unescaped = line.replace(b"\\\\", b"").replace(b'\\"', b"")
    too_many = ProtocolError("a message of more than 1,000,000 values")
    if unescaped.count(b'"') > 4 * MAX_MESSAGE_VALUES:  # a key and a string for each
        raise too_many
    structure = b"0".join(unescaped.split(b'"')[::2])
    filled = sum(structure.count(pair[:1]) - structure.count(pair) for pair in (b"[]", b"{}"))
    if structure.count(b",") + filled >= MAX_MESSAGE_VALUES:
        raise too_many
    steps = array("b", structure.translate(_AS_STEPS, _NOT_BRACKETS))
    if len(steps) > 2 * MAX_MESSAGE_VALUES:
        raise too_many
    if max(accumulate(steps), default=0) > _MAX_WIRE_DEPTH:
        raise ProtocolError(f"a message nested more than {MAX_DEPTH} deep")


def unpack(encoded: bytes, expected: type = object) -> Any:
    """Decodes one of a message's raw fields."""
    try:
        value = encoding.decode(encoded)
    except ValueError as error:
        raise ProtocolError(f"malformed data ({error!s:.200})") from None
    if not isinstance(value, expected):
        raise ProtocolError(f"a {type(value).__name__} in place of a {expected.__name__}")
    return value
