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

    def echo(self, event: Event) -> None:
        if isinstance(event, Output) and event.stream == "stdout":
            _write(self._stdout, event.text)
            self._last_line_is_open = not event.text.endswith("\n")
        elif isinstance(event, Output):
            _write(self._stderr, event.text)

    def conclude(self, result: Result) -> None:
        if (value := result.held("value")) is not None:
            _write(self._stdout, "\n" * self._last_line_is_open)
            for text in pieces.decode(show_in_pieces(value)):
                _write(self._stdout, text)
            _write(self._stdout, "\n")
        elif result.ok and not result.files and not result.held("stdout") and not result.held("stderr"):
            _write(self._stderr, replace(result, calls=[], files_left_out={}).text + "\n")
        if result.images:
            _write(self._stderr, f"The script made {len(result.images)} image(s); --json has them.\n")
        if report := report_of(result):
            _write(self._stderr, report + "\n")


def _write(stream: TextIO, text: str) -> None:
    stream.buffer.write((printable(text) if stream.isatty() else text).encode())
    stream.buffer.flush()
