"""The conversation between the tests and the solution, over a socket that joins them directly.

A request is `["ask", operation, arguments, wants_output]`. Its reply is `["return" or "raise", changes,
value, output, description]`, where the changes are the new contents of the arguments. The description is of
the error, or else names a subclass that was flattened. Either side may ask while it is being asked, as when a
solution calls a function that the tests gave it.
"""

from __future__ import annotations

import builtins
import io
import operator
import os
import sys
from _thread import RLock
from collections.abc import Callable
from types import BuiltinFunctionType, CoroutineType, GeneratorType
from typing import Any, NoReturn

from . import errors, frames
from .handles import ARITHMETIC, ON_ITEMS, UNARY, Handle
from .values import Decoder, Encoder, Headroom, contents, fill, has_changed, pack, unpack

_CHUNK = 1 << 16
_MOST_BYTES = 256 << 20  # in one message

OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, /, *args: function(*args),
    "call_with_keywords": lambda function, keywords, /, *args: function(*args, **dict(keywords)),
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager, error: manager.__exit__(None if error is None else type(error), error, None),
    **{name: getattr(builtins, name, None) or getattr(operator, name) for name in UNARY},
    **{name: getattr(builtins, name) for name in ("format", "isinstance", "issubclass")},
    **{name: getattr(operator, f"__{name}__") for name in (*ARITHMETIC, *ON_ITEMS)},
}
"""What both sides do for the other. None of it looks inside an object."""


def write_all(fd: int, data: bytes) -> None:
    sent = os.write(fd, data)
    while sent < len(data):
        sent += os.write(fd, memoryview(data)[sent:])


class Link:
    """One end of the socket `fd`.

    It carries out `operations` for the other side. If that side goes away or breaks the protocol, it calls
    `lose` with the reason. That must end the process, since a test could catch an exception and carry on.
    Only a side that `is_trusting` takes built-in functions, such as `exec`, by name.
    """

    def __init__(
        self,
        fd: int,
        operations: dict[str, Callable[..., Any]],
        lose: Callable[[str], NoReturn],
        is_trusting: bool,
    ) -> None:
        self._fd, self._operations, self._lose, self._is_trusting = fd, operations, lose, is_trusting
        self._unread = bytearray()
        self._lock = RLock()
        self.calls = 0
        """How many times it has asked for more than to find a name."""
        self.flattened = ""
        """The name of the last subclass that crossed, either way, as its base type."""
        self.has_handles = False
        """Whether an object other than a function or a class has crossed, either way, as a handle."""
        self._lent: dict[int, Any] = {}  # our objects, by number
        self._numbers: dict[int, int] = {}  # their numbers, by identity
        self._borrowed: dict[int, Any] = {}  # handles and mirrored classes, by the other side's number
        self._their_numbers: dict[int, int] = {}

    def send(self, message: list[Any]) -> None:
        with Headroom():
            data = pack(message)
        try:
            write_all(self._fd, len(data).to_bytes(8, "little") + data)
        except OSError:
            self._lose("")

    def receive(self) -> Any:
        if (size := int.from_bytes(self._read(8), "little")) > _MOST_BYTES:
            self._lose(f"it sent a value of more than {_MOST_BYTES >> 20} MiB")
        try:
            data = self._read(size)
            with Headroom():
                return unpack(data)
        except (ValueError, RecursionError, MemoryError):
            self._lose("it sent something that is not a message")

    def _read(self, count: int) -> bytearray:
        unread = self._unread
        while len(unread) < count:
            try:
                data = os.read(self._fd, _CHUNK)
            except ConnectionError:
                data = b""
            if not data:
                self._lose("")
            unread += data
        taken = unread[:count]
        del unread[:count]
        return taken

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Has the other side carry out an operation, and returns or raises what it did."""
        # Tests that have replaced `sys.stdout` want to see what the solution prints.
        wants_output = not self._is_trusting and sys.stdout is not sys.__stdout__
        with self._lock:
            self.calls += operation != "find"
            encoder = Encoder(self._refer)
            with Headroom():
                trees = [encoder.tree(each) for each in arguments]
            self.flattened = encoder.flattened or self.flattened
            self.send(["ask", operation, trees, wants_output])
            reply = self.serve()
            try:
                kind, changes, tree, output, description = reply
                decoder = Decoder(self._resolve, encoder.containers)
                with Headroom():
                    for number, trees in changes:
                        fill(encoder.containers[number], decoder.values(trees))
                    value = decoder.value(tree)
                if wants_output:
                    sys.stdout.write(output)
                if kind == "return":
                    self.flattened = str(description)[:80] or self.flattened
                    return value
                if not isinstance(value, Exception):
                    raise TypeError("only an exception can be raised")
                error = errors.as_ordinary(value, may_stop=operation == "next")
                vars(error)["__description__"] = str(description)
            except Exception as problem:
                self._lose(f"its reply could not be read ({errors.describe(problem)})")
        raise error

    def serve(self) -> Any:
        """Answers requests until some other message comes, and returns that."""
        while True:
            message = self.receive()
            if type(message) is not list or message[:1] != ["ask"]:
                return message
            decoder = Decoder(self._resolve)
            try:
                _, name, trees, wants_output = message
                with Headroom():
                    operation, arguments = self._operations[name], decoder.values(trees)
            except Exception as problem:
                self._lose(f"its request could not be read ({errors.describe(problem)})")
            self.send(self._answer(operation, arguments, decoder.containers, wants_output))

    def _answer(
        self, operation: Callable[..., Any], arguments: list[Any], containers: list[Any], wants_output: bool
    ) -> list[Any]:
        before = [contents(container) for container in containers]
        stdout, output = sys.stdout, io.StringIO() if wants_output and self._is_trusting else None
        sys.stdout = output or stdout
        try:
            kind, value, description = "return", operation(*arguments), ""
        except BaseException as error:
            kind, value, description = "raise", error, errors.describe(error)
        if output:
            sys.stdout = stdout
        encoder = Encoder(self._refer, containers)
        try:
            with Headroom():
                changes = [
                    [number, encoder.trees(now)]
                    for number, container in enumerate(containers)
                    if has_changed(before[number], now := contents(container))
                ]
                tree = encoder.tree(value)
            self.flattened = encoder.flattened or self.flattened
            return [
                kind,
                changes,
                tree,
                output.getvalue() if output else "",
                description or encoder.flattened,
            ]
        except RecursionError as error:
            return ["raise", [], Encoder(self._refer).tree(error), "", "the result is nested too deeply"]

    def snapshot(self, value: Any) -> Any:
        """A deep copy that shares the other side's objects, or else `value` itself."""
        try:
            with Headroom():
                return __import__("copy").deepcopy(
                    value, {id(each): each for each in self._borrowed.values()}
                )
        except Exception:
            return value

    def _refer(self, value: Any, encoder: Encoder) -> list[Any]:
        if id(value) in self._their_numbers:
            return ["yours", self._their_numbers[id(value)]]
        if frames.is_frame(value) and (parts := frames.parts(value)):
            encoder.number(value)
            return ["pandas", type(value).__name__, encoder.trees(parts)]
        if isinstance(value, BaseException):
            attributes = {name: each for name, each in vars(value).items() if not name.startswith("_")}
            return ["error", encoder.tree((type(value), value.args, errors.text(value), attributes))]
        is_error_class = isinstance(value, type) and issubclass(value, BaseException)
        if is_error_class and errors.is_shared(value):
            return ["shared", value.__module__, value.__name__]
        is_built_in = isinstance(value, BuiltinFunctionType | type)
        if is_built_in and not self._is_trusting and vars(builtins).get(name := value.__name__) is value:
            return ["builtin", name]
        number = self._numbers.setdefault(id(value), len(self._lent))
        self._lent[number] = value
        if is_error_class:
            bases = [base for base in value.__bases__ if issubclass(base, BaseException)]
            return ["mirror", number, value.__name__, encoder.trees(bases)]
        if callable(value):
            return ["callable", number]
        self.has_handles = True
        return [{CoroutineType: "coroutine", GeneratorType: "generator"}.get(type(value), "mine"), number]

    def _resolve(self, tree: list[Any], decoder: Decoder) -> Any:
        match tree:
            case ["yours", int(number)]:
                return self._lent[number]
            case ["mine" | "callable" | "generator" as tag, int(number)]:
                self.has_handles |= tag != "callable"
                kind: type | None = GeneratorType if tag == "generator" else None
                return self._borrow(number, lambda: Handle(self.ask, kind))
            case ["coroutine", int(number)]:
                return self._awaited(self._borrow(number, lambda: Handle(self.ask)))
            case ["mirror", int(number), str(name), bases]:
                return self._borrow(number, lambda: errors.mirror(name, decoder.values(bases)))
            case ["shared", str(module), str(name)] if shared := errors.shared(module, name):
                return shared
            case ["pandas", "DataFrame" | "Series" as name, parts]:
                decoder.containers.append(frame := getattr(__import__("pandas"), name)())
                fill(frame, decoder.values(parts))
                return frame
            case ["error", parts]:
                return errors.rebuild(*decoder.value(parts))
            case ["builtin", str(name)] if self._is_trusting:
                return getattr(builtins, name)
        raise ValueError("a value has an unknown tag")

    def _borrow(self, number: int, make: Callable[[], Any]) -> Any:
        if number not in self._borrowed:
            self._borrowed[number] = stand_in = make()
            self._their_numbers[id(stand_in)] = number
        return self._borrowed[number]

    async def _awaited(self, coroutine: Handle) -> Any:
        return self.ask("await", coroutine)
