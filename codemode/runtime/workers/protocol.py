"""The line protocol, with no I/O: bytes from a worker in, typed messages out. The worker is hostile."""

from array import array
from itertools import accumulate
from typing import Annotated, Any

import msgspec

from codemode.guest.values import MAX_DEPTH
from codemode.guest.wire import MAX_MESSAGE_BYTES, MAX_MESSAGE_VALUES
from codemode.tools import encoding, large_values, pieces
from codemode.tools.large_values import DEPTH_STEPS, Steps
from codemode.tools.pieces import LARGE

_MAX_WIRE_DEPTH = MAX_DEPTH + 4  # the envelope, and a tag around the innermost value
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_MAX_SKETCH_BYTES = 2**20
_MAX_HELPER_BYTES = 2**21
_MAX_HELPER_VALUES = 2**18  # One for each byte of the largest value that can be stored.

Id = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
Name = Annotated[str, msgspec.Meta(max_length=1000)]
Report = Annotated[str, msgspec.Meta(max_length=2**22)]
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


class Helper(Message, tag="helper"):
    id: Id
    name: Name
    args: msgspec.Raw

    def arguments(self) -> list[Any]:
        """Raises ValueError, without decoding them, if they are more than any helper but `show` can use."""
        too_much = ValueError(f"this is too much data for {self.name}(); pass less")
        if len(self.args) > _MAX_HELPER_BYTES and self.name != "image":
            raise too_much
        encoded = bytes(self.args)
        if len(encoded) > _MAX_HELPER_VALUES and sum(map(encoded.count, b",[{")) > _MAX_HELPER_VALUES:
            raise too_much
        return unpack(encoded, list)  # type: ignore[no-any-return]

    def show(self) -> Steps[bytes]:
        """The encoded answer to `show`: its argument as JSON text, made in short steps."""
        try:
            shown = msgspec.json.format((yield from large_values.check(self.args)).plain, indent=0)
        except ValueError as error:
            raise _malformed(error) from None
        shown = shown[1:-1]  # The list of arguments has brackets of its own.
        return b"".join(pieces.quote(shown))


class Cancel(Message, tag="cancel"):
    """The script no longer wants this call. It is still answered."""

    id: Id


class Position(Message, tag="position"):
    """The line that the script is on, in reply to SIGURG."""

    line: Id | None = None


class Stdin(Message, tag="stdin"):
    """The worker is ready for the descriptor of its standard input."""


class Raised(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    type: Name
    message: Report
    line: Id | None = None
    traceback: Report = ""
    from_tool: bool = False


class Done(Message, tag="done"):
    id: Id
    value: msgspec.Raw = ABSENT
    assigned: msgspec.Raw = ABSENT
    """With no value: a sketch of what the last statement assigned, by name."""
    error: Raised | None = None
    notes: Annotated[list[Name], msgspec.Meta(max_length=20)] = []
    """Sentences for the model about work that the script began and the worker dropped."""
    errors_seen: Id = 0
    """How many of the calls' errors are known to have reached the script's own code."""


_decode = msgspec.json.Decoder(ToolCall | Helper | Cancel | Position | Stdin | Done).decode


class Decoder:
    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        *lines, rest = data.split(b"\n")
        if lines and self._partial:
            self._partial += lines[0]
            lines[0] = bytes(self._partial)
            self._partial.clear()
        if rest:
            self._partial += rest
            if len(self._partial) > MAX_MESSAGE_BYTES:
                raise ProtocolError("a message of more than 16 MiB")
        messages = []
        try:
            for line in lines:
                if len(line) > _MAX_WIRE_DEPTH:
                    messages.append(_parse_long(line))
                elif line:
                    messages.append(_decode(line))
        except ValueError as error:
            raise ProtocolError(f"a malformed message ({error!s:.200})") from None
        return messages


def _parse_long(line: bytes) -> Message:
    _check_size(line)
    message: Message = _decode(line)
    # A request may have to wait, and its raw fields are views that would keep the line's padding too.
    if isinstance(message, ToolCall | Helper):
        message.args = message.args.copy()
        if isinstance(message, ToolCall):
            message.kwargs = message.kwargs.copy()
    elif isinstance(message, Done) and len(message.assigned) > _MAX_SKETCH_BYTES:
        message.assigned = ABSENT  # Nobody asked for it, so it is not worth decoding.
    return message


def _check_size(line: bytes) -> None:
    """Bounds the memory and the stack that decoding will take."""
    if len(line) > MAX_MESSAGE_BYTES:
        raise ProtocolError("a message of more than 16 MiB")
    if len(line) <= MAX_MESSAGE_VALUES and line.count(b"[") + line.count(b"{") <= _MAX_WIRE_DEPTH:
        return
    values = strings = brackets = depth = 0
    last = b""
    for parts, is_inside in pieces.split_at_quotes(line):
        structure = b"0".join(parts[is_inside::2])
        steps = array("b", structure.translate(DEPTH_STEPS, _NOT_BRACKETS))
        empty = sum(map((last + structure).count, (b"[]", b"{}")))
        values += sum(map(structure.count, b",[{")) - empty
        strings += len(parts) // 2
        brackets += len(steps)
        if values >= MAX_MESSAGE_VALUES or max(strings, brackets) > 2 * MAX_MESSAGE_VALUES + 1000:
            raise ProtocolError("a message of more than 1,000,000 values")
        depths = list(accumulate(steps, initial=depth))
        if max(depths) > _MAX_WIRE_DEPTH:
            raise ProtocolError(f"a message nested more than {MAX_DEPTH} deep")
        depth, last = depths[-1], structure[-1:]


def unpack(encoded: bytes | msgspec.Raw, expected: type = object) -> Any:
    """Decodes one of a message's raw fields. With no `expected`, it is `unpack_value` done all at once."""
    if len(encoded) > LARGE and expected is object:
        return large_values.finish(unpack_value(encoded))
    try:
        value = encoding.decode(bytes(encoded))
    except ValueError as error:
        raise _malformed(error) from None
    if not isinstance(value, expected):
        raise ProtocolError(f"a {type(value).__name__} in place of a {expected.__name__}")
    return value


def unpack_value(encoded: bytes | msgspec.Raw) -> Steps[Any]:
    """A script's value for a `Result`, in short steps. A large one is checked, but stays `Encoded`."""
    if len(encoded) <= LARGE:
        return unpack(encoded)
    steps = large_values.check(encoded)
    del encoded  # It holds the whole line, which the first step is done with.
    try:
        return (yield from steps)
    except ValueError as error:
        raise _malformed(error) from None


def _malformed(error: ValueError) -> ProtocolError:
    return ProtocolError(f"malformed data ({error!s:.200})")
