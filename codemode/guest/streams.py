"""Gives a script its standard input, and the names by which programs open their standard streams."""

from __future__ import annotations

import _io
import _socket
import builtins
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .bridge import Bridge

_STREAMS = {
    name: fd
    for fd, stream in enumerate(("stdin", "stdout", "stderr"))
    for name in (f"/dev/{stream}", f"/dev/fd/{fd}", f"/proc/self/fd/{fd}")
}


def receive_stdin(bridge: Bridge) -> None:
    """Asks the host for a descriptor, which becomes number 0."""
    socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, bridge.fd)
    try:
        socket.setblocking(True)  # whatever default timeout an earlier script has set
        bridge.send(b'{"type":"stdin"}\n')
        _, ancillary, _, _ = socket.recvmsg(1, _socket.CMSG_SPACE(4))
    finally:
        socket.detach()
    if not (ancillary and ancillary[0][2]):
        raise OSError(24, "Too many open files to take standard input; close some")
    become_stdin(memoryview(ancillary[0][2]).cast("i")[0])
    answer_to_names()


def drop_stdin() -> None:
    become_stdin(os.open(os.devnull, os.O_RDONLY))


def become_stdin(fd: int) -> None:
    if fd:
        os.dup2(fd, 0)
        os.close(fd)
    stream: Any = _io.open(0, "r", -1, "utf-8", "surrogateescape", "\n", False)
    stream.buffer.raw.name = "<stdin>"
    sys.stdin = sys.__stdin__ = stream  # type: ignore[misc]


def answer_to_names(source: tuple[str, bytes] | None = None) -> None:
    """Where there is no /proc, makes `open` know /dev/stdin and its like, and the program's `source`."""
    if source or not (isinstance(builtins.open, _Open) or os.path.exists("/dev/stdin")):
        builtins.open = io.open = _Open(_io.open, _open_file, source)
        os.open = _Open(os.open, lambda fd, *_, **__: fd, None)
        os.supports_dir_fd.add(os.open)


def _open_file(fd: int, *args: Any, **kwargs: Any) -> Any:
    return _io.open(fd, *args, **kwargs)


class _Open:
    """Steps in only where the real function has failed. Like that, it does not bind as a method."""

    def __init__(self, real: Any, wrap: Callable[..., Any], source: tuple[str, bytes] | None) -> None:
        self.__wrapped__, self._wrap, self._source = real, wrap, source
        self.__name__, self.__qualname__, self.__doc__ = real.__name__, real.__qualname__, real.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            name = error.filename if isinstance(error, OSError) else None
            name = os.fsdecode(name) if isinstance(name, (str, bytes, os.PathLike)) else ""
            if name not in _STREAMS and not (self._source and os.path.abspath(name) == self._source[0]):
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # not our frame
                raise
        kwargs.pop("file", None)
        if name in _STREAMS:
            return self._wrap(os.dup(_STREAMS[name]), *args[1:], **kwargs)
        return _open_source(self._source[1], *args[1:], **kwargs)  # type: ignore[index]


def _open_source(data: bytes, mode: str = "r", buffering: int = -1, *args: Any, **kwargs: Any) -> Any:
    if mode.strip("rbt"):
        raise PermissionError(13, "Permission denied")
    return io.BytesIO(data) if "b" in mode else io.TextIOWrapper(io.BytesIO(data), *args, **kwargs)
