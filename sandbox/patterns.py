"""Glob patterns, and the search of a folder's tree for them."""

import os
import re
import sys
from collections import deque
from collections.abc import Hashable, Iterable
from functools import lru_cache
from itertools import islice, pairwise
from typing import NamedTuple

from sandbox.seen import is_unchanged, stamp

_WILDCARDS = {"**/": "(?:[^/]+/)*", "**": "[^/]*", "*": "[^/]*", "?": "[^/]"}
_CLASS = r"\[!?\]?[^]/]*\]"
_MAX_ALTERNATIVES = 256
_FLAGS = re.DOTALL | (re.IGNORECASE if sys.platform == "darwin" else 0)
# A quick search passes over these, which programs fill with thousands of entries and delete whole.
_INSTALLED = frozenset({".git", "site-packages", "__pycache__"})
_NOT_FILES = frozenset({"/proc", "/sys", "/dev"})


def is_pattern(text: str) -> bool:
    return any(char in text for char in "*?[")


def escaped(path: str) -> str:
    """A pattern that matches `path` alone."""
    return re.sub(r"[*?[{]", r"[\g<0>]", path)


def alternatives(pattern: str) -> list[str]:
    """What a shell makes of `{a,b}`. Raises `ValueError` for a range, or for too many."""
    done, pending = [], [pattern]
    while pending:
        if choices := _first_choice(text := pending.pop()):
            pending += reversed(choices)
        else:
            done.append(text)
        if len(done) + len(pending) > _MAX_ALTERNATIVES:
            raise ValueError(f"stands for over {_MAX_ALTERNATIVES} patterns; use a wildcard")
    return done


def _first_choice(pattern: str) -> list[str]:
    """`pattern` with each choice from the first braces to close on a comma. Other braces are plain text."""
    groups: list[list[int]] = []
    for mark in re.finditer(rf"{_CLASS}|[{{,}}]", pattern) if "{" in pattern else ():
        if mark[0] == "{":
            groups.append([mark.start()])
        elif mark[0] == "," and groups:
            groups[-1].append(mark.start())
        elif mark[0] == "}" and groups:
            cuts = [*groups.pop(), mark.start()]
            before, after = pattern[: cuts[0]], pattern[mark.end() :]
            if len(cuts) > 2:
                return [before + pattern[start + 1 : end] + after for start, end in pairwise(cuts)]
            if re.fullmatch(r"[\w-]+\.\.[\w.-]+", pattern[cuts[0] + 1 : cuts[1]]):
                raise ValueError("has a range in braces; write one such as [0-9], or list the choices")
    return []


def _expression(pattern: str) -> str:
    parts = re.split(rf"((?<![^/])\*\*/|\*\*?|\?|{_CLASS})", pattern)
    for index, part in enumerate(parts):
        if index % 2 == 0:
            parts[index] = re.escape(part)
        elif part in _WILDCARDS:
            parts[index] = _WILDCARDS[part]
        else:
            import fnmatch

            parts[index] = "(?!/)" + fnmatch.translate(part)[:-2]  # less its anchor
    return "".join(parts)


class Patterns(NamedTuple):
    names: re.Pattern[str]
    """Fully matches the last part of a path that may match."""
    paths: re.Pattern[str]


@lru_cache(maxsize=64)
def compiled(patterns: tuple[str, ...]) -> Patterns:
    """A relative pattern matches the end of a path. A folder stands for all that it holds."""
    trimmed = [re.sub(r"(?<=.)(/\*\*|/)+$", "", pattern) for pattern in patterns]
    names = "|".join(_expression(each.rpartition("/")[2]) for each in trimmed)
    paths = "|".join(("" if each.startswith("/") else ".*/") + _expression(each) for each in trimmed)
    return Patterns(re.compile(names, _FLAGS), re.compile(paths, _FLAGS))


class Found(NamedTuple):
    paths: list[str]
    unlisted: list[str]
    """Folders that could not be listed, but that a sandbox could enter or open up."""


class _Folder(NamedTuple):
    stamp: Hashable
    subfolders: list[str]
    found: list[str]
    size: int


@lru_cache(maxsize=64)
def _memory(*_key: Hashable) -> list[dict[str, _Folder]]:
    """The place for the folders that one search saw last time."""
    return [{}]


def search(roots: Iterable[str], patterns: Patterns, quick: bool = False, most: int | None = None) -> Found:
    """The paths under `roots` that match. It follows no link, and lists only the folders that have changed.

    A `quick` search leaves out installed packages. With `most`, it ends after about that many entries.
    """
    found, unlisted = list[str](), list[str]()
    for root in dict.fromkeys(roots):
        memory = _memory(root, patterns, quick, most)
        before, after, pending, size = memory[0], {}, deque([root]), 0
        while pending and (most is None or size < most):
            folder = before.get(path := pending.popleft())
            if folder is None or not is_unchanged(path, folder.stamp):
                now = stamp(path)
                try:
                    folder = _list(path, now, patterns, quick, most)
                except PermissionError:
                    if now and (os.access(path, os.X_OK) or os.lstat(path).st_uid == os.geteuid()):
                        unlisted.append(path)
                    continue
                except OSError:  # It is a file, or has just gone.
                    continue
            after[path] = folder
            pending += folder.subfolders
            found += folder.found
            size += folder.size + 20  # A folder costs as much to check as that many entries.
        memory[0] = after
    return Found(found, unlisted)


def _list(path: str, now: Hashable, patterns: Patterns, quick: bool, most: int | None) -> _Folder:
    with os.scandir(path) as scan:
        entries, may_match = [*islice(scan, most)], patterns.names.fullmatch
    found = [each.path for each in entries if may_match(each.name) and patterns.paths.fullmatch(each.path)]
    subfolders = [e.path for e in entries if e.is_dir(follow_symlinks=False) and e.path not in _NOT_FILES]
    size = len(entries)
    if quick and "/node_modules/" in path and re.search(r"/node_modules/(@[^/]*/)?[^@/][^/]*$", path):
        # A package is looked into only to see whether someone keeps a repository in its place.
        return _Folder(now, [], [each for each in found if each.endswith("/.git")], size)
    if quick:
        subfolders = [each for each in subfolders if each.rpartition("/")[2] not in _INSTALLED]
    return _Folder(now, sorted(subfolders), found, size)
