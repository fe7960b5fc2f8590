"""Shows a run to a person: its output as it comes, and then its value or what went wrong."""

from dataclasses import replace
from typing import TextIO

from codemode import Event, Output, Result
from codemode.cli.terminal import printable
from codemode.runtime.rendering import report_of, show_in_pieces
from codemode.tools import pieces


class Display:
    def __init__(self, stdout: TextIO, stderr: TextIO) -> None:
        self._stdout, self._stderr = stdout, stderr
        self._last_line_is_open = False
        self._echoed = {"stdout": 0, "stderr": 0}

    def echo(self, event: Event) -> None:
        if isinstance(event, Output):
            self._pass_on(event.stream, event.data)

    def echo_rest(self, result: Result) -> None:
        """Output that ends part of the way through a character has no event."""
        self._pass_on("stdout", result.stdout_bytes[self._echoed["stdout"] :])
        self._pass_on("stderr", result.stderr_bytes[self._echoed["stderr"] :])

    def _pass_on(self, name: str, data: bytes) -> None:
        self._echoed[name] += len(data)
        _write_bytes(self._stdout if name == "stdout" else self._stderr, data)
        if data and name == "stdout":
            self._last_line_is_open = not data.endswith(b"\n")

    def conclude(self, result: Result) -> None:
        if (value := result.held("value")) is not None:
            _write(self._stdout, "\n" * self._last_line_is_open)
            for text in pieces.decode(show_in_pieces(value)):
                _write(self._stdout, text)
            _write(self._stdout, "\n")
        elif result.ok and not result.files and not result.held("stdout") and not result.held("stderr"):
            _write(self._stderr, replace(result, calls=[], files_left_out={}, notes=[]).text + "\n")
        if result.images:
            _write(self._stderr, f"The script made {len(result.images)} image(s); --json has them.\n")
        for paragraph in filter(None, (report_of(result), *result.notes)):
            _write(self._stderr, paragraph + "\n")


def _write(stream: TextIO, text: str) -> None:
    _write_bytes(stream, text.encode())


def _write_bytes(stream: TextIO, data: bytes) -> None:
    stream.buffer.write(printable(data.decode(errors="replace")).encode() if stream.isatty() else data)
    stream.buffer.flush()
