"""Finds the libraries that a macOS program loads, as its loader would, without running any of its code."""

import os
import stat
import struct
from collections.abc import Iterable, Iterator
from functools import cache
from typing import BinaryIO, NamedTuple

from macholib import mach_o

_LOADS = (
    mach_o.LC_LOAD_DYLIB, mach_o.LC_LOAD_WEAK_DYLIB, mach_o.LC_REEXPORT_DYLIB, mach_o.LC_LAZY_LOAD_DYLIB,
    mach_o.LC_LOAD_UPWARD_DYLIB,
)  # fmt: skip
_SLICES = {mach_o.FAT_MAGIC: mach_o.fat_arch, mach_o.FAT_MAGIC_64: mach_o.fat_arch64}
# Real files stay far below these. A Java class file starts as a universal binary with 45 slices or more does.
_MOST_SLICES, _MOST_COMMANDS, _PATH_MAX = 16, 10_000, 1024


class _Image(NamedTuple):
    is_library: bool
    loads: tuple[str, ...]
    search_paths: tuple[str, ...]


def libraries(executable: str, modules: Iterable[str] = ()) -> list[str]:
    """The libraries that `executable` loads with `modules` in it, each by the path that the loader opens.

    The system's own lie in a shared cache and not in files, so they are not among them.
    """
    executable = os.path.realpath(executable)
    found: dict[str, None] = {}
    walked: set[str] = set()

    def expand(path: str, loader: str) -> str:
        anchor, _, rest = path.partition("/")
        beside = {"@loader_path": loader, "@executable_path": executable}.get(anchor)
        return f"{os.path.dirname(beside)}/{rest}" if beside else path

    def search_paths(file: str) -> list[str]:
        image = _image(file)
        return [expand(path, file) for path in image.search_paths] if image else []

    # @rpath stands for the search paths of each file in the chain that led to a library, the nearest first.
    pending = [(os.path.realpath(module), search_paths(executable)) for module in modules]
    pending.append((executable, []))
    while pending:
        file, inherited = pending.pop()
        if file in walked or not (image := _image(file)):
            continue
        walked.add(file)
        folders = search_paths(file) + inherited
        for name in image.loads:
            rest = name.removeprefix("@rpath/")
            candidates = [expand(name, file)] if rest == name else [f"{folder}/{rest}" for folder in folders]
            # The program may be untrusted and name any file at all, so only a library is ever granted.
            if library := next(filter(_is_library, filter(os.path.isabs, candidates)), None):
                folder, last = os.path.split(library)
                library = f"{os.path.realpath(folder)}/{last}" if "/../" in library else library
                found[os.path.normpath(library)] = None
                pending.append((os.path.realpath(library), folders))
    return list(found)


def _is_library(path: str) -> bool:
    return bool((image := _image(path)) and image.is_library)


def _image(path: str) -> _Image | None:
    """None for what is missing, damaged or no Mach-O file. The loader will refuse that too."""
    try:
        info = os.stat(path)
        return _read(path, info.st_ino, info.st_ctime_ns) if stat.S_ISREG(info.st_mode) else None
    except (OSError, ValueError, OverflowError, struct.error):
        return None


@cache
def _read(path: str, *_version: int) -> _Image | None:
    """macholib's own reader loads every section, so only its structures are used, on the headers alone."""
    kinds, loads, search_paths = set[int](), list[str](), list[str]()
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        for start in _slices(file):
            file.seek(start)
            header = mach_o.mach_header_64.from_fileobj(file, _endian_="<")
            if header.magic != mach_o.MH_MAGIC_64 or header.ncmds > _MOST_COMMANDS:
                continue  # No Mac that can run us loads 32-bit code.
            kinds.add(int(header.filetype))
            for kind, text in _paths(file, header.ncmds):
                (search_paths if kind == mach_o.LC_RPATH else loads).append(text)
    return _Image(mach_o.MH_DYLIB in kinds, tuple(loads), tuple(search_paths)) if kinds else None


def _slices(file: BinaryIO) -> list[int]:
    """Where each architecture's code starts."""
    header = mach_o.fat_header.from_fileobj(file)
    if header.magic not in _SLICES or header.nfat_arch > _MOST_SLICES:
        return [0]
    return [_SLICES[header.magic].from_fileobj(file).offset for _ in range(header.nfat_arch)]


def _paths(file: BinaryIO, count: int) -> Iterator[tuple[int, str]]:
    """The kind and the path of each load command that names a library or a search path."""
    for _ in range(count):
        start = file.tell()
        command = mach_o.load_command.from_fileobj(file, _endian_="<")
        if command.cmd in (*_LOADS, mach_o.LC_RPATH):
            file.seek(start + mach_o.lc_str.from_fileobj(file, _endian_="<"))
            yield command.cmd, os.fsdecode(file.read(_PATH_MAX).partition(b"\0")[0])
        file.seek(start + command.cmdsize)
