"""Remembers what was worked out from the file system, for exactly as long as the files say the same.

A result is kept with every question that was put to the file system on the way to it. Before its next use,
each of those is asked anew. Nothing expires by time, so a result is never stale.
"""

import os
import stat
import time
from collections.abc import Callable, Hashable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Concatenate, ParamSpec, TypeVar

from sandbox.paths import follow

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Question = tuple[Callable[[str], Any], str]
_MAX_TEXT = 1 << 20
_LONG_UNCHANGED = 60_000_000_000


def stamp(path: str) -> Hashable:
    """Differs once the file, or the names in the folder, have changed. No program can set it back."""
    try:
        info = os.lstat(path)
    except OSError:
        return None
    # The clock that dates files moves in steps, so a second change within one step would not show.
    step = 20_000_000 if info.st_ctime_ns % 1_000_000_000 else 2_000_000_000
    if abs(time.time_ns() - info.st_ctime_ns) < step:
        return object()
    return info.st_dev, info.st_ino, info.st_ctime_ns


def is_unchanged(path: str, earlier: Hashable) -> bool:
    """Whether `path` still has the `earlier` stamp. That was old enough to trust, so this needs no clock."""
    try:
        info = os.lstat(path)
    except OSError:
        return False
    return (info.st_dev, info.st_ino, info.st_ctime_ns) == earlier


def _entry(path: str) -> str | int:
    """A link's text, any other file's type, or a negative error number."""
    try:
        mode = os.lstat(path).st_mode
        return os.readlink(path) if stat.S_ISLNK(mode) else stat.S_IFMT(mode)
    except OSError as error:
        return -(error.errno or 0)


def _is_executable(path: str) -> bool:
    return os.access(path, os.X_OK)


def _condensed(asked: dict[_Question, object]) -> dict[_Question, object]:
    """The same in fewer questions: a folder that has long been unchanged vouches for its entries."""
    by_folder: dict[str, list[_Question]] = {}
    for question, path in asked:
        if question is _entry:
            by_folder.setdefault(path.rpartition("/")[0] or "/", []).append((question, path))
    fewer = dict(asked)
    for folder, questions in by_folder.items():
        if len(questions) == 1 and (stamp, folder) not in asked:
            continue
        now = stamp(folder)
        if isinstance(now, tuple) and now[2] < time.time_ns() - _LONG_UNCHANGED:
            fewer.setdefault((stamp, folder), now)
            for each in questions:
                del fewer[each]
    return fewer


@lru_cache(maxsize=256)
def _memory(*_key: Hashable) -> list[tuple[dict[_Question, object], Any]]:
    """The place for one function's last result with these arguments."""
    return []


class Seen:
    """The file system at one moment. Make a new one for each sandbox."""

    def __init__(self, answers: dict[_Question, Any] | None = None) -> None:
        self._answers = {} if answers is None else answers
        self._asked: dict[_Question, object] = {}

    def recall(self, work: Callable[Concatenate["Seen", _P], _T], *args: _P.args, **_: _P.kwargs) -> _T:
        """The result of `work(seen, *args)`, which must look at files only through `seen`."""
        memory, answers = _memory(work, *args), self._answers
        result: _T
        for asked, result in memory[:]:
            for question in asked.keys() - answers.keys():
                answers[question] = question[0](question[1])
            if asked.items() <= answers.items():
                self._asked.update(asked)
                return result
        inner = Seen(answers)
        result = work(inner, *args, **_)
        memory[:] = [(_condensed(inner._asked), result)]
        self._asked.update(inner._asked)
        return result

    def ask(self, question: Callable[[str], _T], path: str) -> _T:
        """`question(path)`, which is worked out once in this moment."""
        key = question, path
        if key not in self._answers:
            self._answers[key] = question(path)
        answer: _T = self._answers[key]
        self._asked[key] = answer
        return answer

    def link_text(self, path: str) -> str | None:
        entry = self.ask(_entry, path)
        if isinstance(entry, int) and entry < 0:
            raise OSError(-entry, os.strerror(-entry), path)
        return entry if isinstance(entry, str) else None

    def follow(self, path: str) -> tuple[str, dict[str, str]]:
        """As `paths.follow`."""
        return follow(path, self.link_text)

    def real(self, path: str) -> str | None:
        """The real path, or None if there is nothing there."""
        try:
            return self.follow(path)[0]
        except OSError:
            return None

    def _type(self, path: str) -> int:
        """Of the file that `path` leads to, or 0."""
        return int(self.ask(_entry, real)) if (real := self.real(path)) else 0

    def is_folder(self, path: str) -> bool:
        return stat.S_ISDIR(self._type(path))

    def is_program(self, path: str) -> bool:
        return stat.S_ISREG(self._type(path)) and self.ask(_is_executable, path)

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        """A link's text cannot change without its folder changing, so that may be read directly."""
        if not (real := self.real(folder)):
            return []
        self.ask(stamp, real)
        try:
            with os.scandir(real) as scan:
                return sorted(scan, key=lambda entry: entry.name)
        except OSError:
            return []

    def glob(self, folder: str, pattern: str) -> list[str]:
        """The paths in `folder` that match, where `pattern` has `*` as its only wildcard."""
        found = [folder]
        for part in pattern.split("/"):
            if "*" in part:
                found = [
                    f"{up}/{e.name}" for up in found for e in self.entries(up) if fnmatchcase(e.name, part)
                ]
            else:
                found = [f"{up}/{part}" for up in found if self.real(f"{up}/{part}")]
        return found

    def read(self, file: str, size: int = _MAX_TEXT) -> bytes:
        """The start of a regular file. Anything else is empty, since a sandbox may have left a pipe there."""
        if not stat.S_ISREG(self._type(file)):
            return b""
        self.ask(stamp, real := self.follow(file)[0])
        try:
            with open(os.open(real, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as opened:
                return opened.read(size) or b""
        except OSError:
            return b""

    def text(self, file: str) -> str:
        return os.fsdecode(self.read(file)).removeprefix("\ufeff")
