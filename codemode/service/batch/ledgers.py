"""The ledgers of the lines that are under way. A line that runs again resumes, and repeats no call."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from codemode.runtime.files.content import write_all


class Ledgers:
    """With a `folder`, each ledger is a file there too, named by its line and kept until that has a result.

    A file's first line is its `heading`, which says what input and settings it belongs to.
    """

    def __init__(self, folder: Path | None, heading: Callable[[int], bytes]) -> None:
        self._folder, self._heading = folder, heading
        self._texts: dict[int, list[str]] = {}

    def recover(self, is_wanted: Callable[[str, bytes], bool]) -> None:
        """Reads what a killed batch left. `is_wanted` is given each file's name and heading."""
        for path in self._files():
            data = path.read_bytes()
            whole = data[: data.rfind(b"\n") + 1]  # No tool starts before its line is whole.
            heading, _, text = whole.partition(b"\n")
            if text and is_wanted(str(path), heading):
                os.truncate(path, len(whole))
                self._texts[int(path.stem)] = [text.decode(errors="replace")]
            else:
                path.unlink()

    def discard_all(self) -> None:
        for path in self._files():
            path.unlink()

    def _files(self) -> list[Path]:
        return (
            [path for path in self._folder.glob("*.ledger") if path.stem.isdecimal()] if self._folder else []
        )

    def text_of(self, number: int) -> str:
        return "".join(self._texts.get(number, ()))

    def add(self, number: int, text: str) -> None:
        if self._folder:
            is_new = number not in self._texts
            if is_new:
                self._folder.mkdir(0o700, exist_ok=True)  # It holds the tools' results.
            with open(f"{self._folder}/{number}.ledger", "ab", buffering=0) as file:
                write_all(file.fileno(), (self._heading(number) if is_new else b"") + text.encode())
        self._texts.setdefault(number, []).append(text)

    def discard(self, number: int) -> None:
        if self._texts.pop(number, None) and self._folder:
            (self._folder / f"{number}.ledger").unlink(missing_ok=True)

    def close(self) -> None:
        if self._folder:
            with suppress(OSError):  # It stays while it holds anything.
                self._folder.rmdir()
