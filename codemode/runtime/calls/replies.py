"""Writes the host's answers to a worker's requests."""

import builtins
import marshal
from binascii import b2a_base64
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import msgspec
import orjson

from codemode.guest.values import usual_form
from codemode.runtime.limits import MAX_MESSAGE_TO_WORKER
from codemode.runtime.result import Result
from codemode.runtime.workers.channel import Channel
from codemode.tools import encoding
from codemode.tools.images import Image

_PASSED_ON = (KeyError, LookupError, ValueError, TypeError, RuntimeError)
MAX_IMAGES = 20
_MAX_ERROR = 20_000
_LEAST_PART = 1000  # items
_MOST_PARTS = 16
_SMALL_BYTES = 2**16
_MARSHAL_VERSION = 4  # The worker may be another Python, and every one since 3.4 reads this.


class Reply(msgspec.Struct, gc=False):
    """A value as it stood when it was encoded, with the images in it."""

    encoded: bytes
    images: Sequence[Image] = ()


class Replies:
    """Also gathers the images that the model is to see, since most of them come in replies."""

    def __init__(self, channel: Channel, language: str) -> None:
        self.images: dict[bytes, Image] = {}
        self._images_left_out = 0
        self._channel, self._doubles_only = channel, language != "python"

    def waker(self) -> Callable[[], None]:
        """A function by which any thread can wake the run."""
        self._channel.open_doorbell()
        return self._channel.ring

    def show(self, image: Image) -> bool:
        """False if the run has no room for it."""
        if has_room := len(self.images) < MAX_IMAGES or image.data in self.images:
            self.images[image.data] = image
        return has_room

    def report(self, result: Result) -> None:
        result.images = list(self.images.values())
        if self._images_left_out:
            result.notes.append(f"{self._images_left_out} more images were left out.")

    def send_value(self, number: int, value: Any) -> Reply:
        """If this raises, the request is still to be answered."""
        if _goes_in_parts(value):
            return self._send_in_parts(number, value)
        self.send(number, reply := self.encode(value))
        return reply

    def encode(self, value: Any, room: int = MAX_MESSAGE_TO_WORKER) -> Reply:
        """Any thread may call this."""
        if type(value) is Reply:
            return value
        images: dict[bytes, Image] = {}
        encoded = encoding.encode(value, doubles_only=self._doubles_only, convert=partial(_form_of, images))
        if len(encoded) > room:
            raise ValueError("it is more than 256 MiB; ask for less at a time")
        return Reply(encoded, tuple(images.values()) if images else ())

    def encode_if_small(self, value: Any) -> Reply | None:
        """For a tool's result that can wait, encoded, for its turn to be sent. A larger one may raise."""
        if isinstance(value, Awaitable) or _goes_in_parts(value):
            return None
        return self.encode(value, _SMALL_BYTES)

    def _send_in_parts(self, number: int, items: list[Any]) -> Reply:
        """So that the worker decodes the first while we encode the rest."""
        items = items.copy()  # other threads run while we write
        size, room = max(_LEAST_PART, len(items) // _MOST_PARTS), MAX_MESSAGE_TO_WORKER
        pieces: list[bytes | memoryview] = []
        images: dict[bytes, Image] = {}
        for start in range(0, len(items), size):
            reply = self.encode(items[start : start + size], room)
            room -= len(part := reply.encoded)
            images |= {image.data: image for image in reply.images}
            if self._doubles_only or encoding.is_tagged(part):
                self._channel.send(b'{"type":"part","id":%d,"value":' % number, part, b"}\n")
            else:
                self._channel.send(b'{"type":"part","id":%d,"marshal":"' % number, _marshal(part), b'"}\n')
            self._channel.flush()
            pieces += b"," if pieces else b"[", memoryview(part)[1:-1]
        self.send(number, reply := Reply(b"[]", tuple(images.values())))
        self._channel.flush()
        return Reply(b"".join((*pieces, b"]")), reply.images)

    def send(self, number: int, reply: Reply) -> None:
        for image in reply.images:
            self._images_left_out += not self.show(image)
        self._channel.send(b'{"type":"tool_result","id":%d,"value":' % number, reply.encoded, b"}\n")

    def send_error(self, number: int, error: BaseException) -> None:
        self.send_encoded_error(number, encode_error(error, message_of(error)))

    def send_encoded_error(self, number: int, encoded: bytes) -> None:
        self._channel.send(b'{"type":"tool_result","id":%d,"error":' % number, encoded, b"}\n")


def _goes_in_parts(value: Any) -> bool:
    return type(value) is list and len(value) > 2 * _LEAST_PART


def _form_of(images: dict[bytes, Image], value: Any) -> Any:
    if isinstance(value, Image):
        images[value.data] = value
    return usual_form(value)


def _marshal(encoded: bytes) -> bytes:
    """Python reads this three times as fast as JSON. It is made from the JSON, so it holds the same data."""
    return b2a_base64(marshal.dumps(encoding.decode(encoded), _MARSHAL_VERSION), newline=False)


def encode_error(error: BaseException, message: str) -> bytes:
    """The script gets the message and the nearest built-in kind, but never a traceback."""
    error = _unwrapped(error)
    errno = error.errno if isinstance(error, OSError) and type(error.errno) is int else None
    return bytes(memoryview(orjson.dumps({"type": _kind_of(error), "message": message, "errno": errno})))


def message_of(error: BaseException) -> str:
    error = _unwrapped(error)
    try:
        message = str(error.args[0] if isinstance(error, KeyError) and len(error.args) == 1 else error)
    except Exception:
        message = ""
    return str(encoding.plain(message[:_MAX_ERROR])) or type(error).__name__


def _kind_of(error: BaseException) -> str:
    built_in = (kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
    passed_on = (kind.__name__ for kind in built_in if kind in _PASSED_ON or issubclass(kind, OSError))
    return next(passed_on, "ToolError")


def _unwrapped(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error
