"""The files that a program needs to start. They are found without running any of its code."""

import glob
import os
import re
import struct
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from sandbox import checks
from sandbox.policy import StrPath

_PT_INTERP = 3
_PRELOADS_A_RUN = 400  # an environment variable holds 128 KiB
_RUNTIME_DATA = ("/etc/ld.so.cache", "/usr/lib/locale/C.utf8", "/usr/share/zoneinfo")
# Python's `mimetypes` raises if one of these exists and is unreadable.
_MIME_TYPES = ("/etc/mime.types", "/etc/apache2/mime.types", "/etc/httpd/conf/mime.types")


@dataclass(frozen=True)
class Needs:
    """What a program must see, whatever the policy. Paths that do not exist are passed over.

    It can `read` these paths, less those in `hide`, and only the code of the packages in `code`. The folders
    in `listed` can be listed, the symbolic `links` exist, and the variables in `env` are set.
    """

    read: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    """Paths inside `read` that stay closed, except for what is granted in them."""
    listed: tuple[str, ...] = ()
    """Folders in which the names of granted entries must be listable."""
    env: tuple[tuple[str, str], ...] = ()
    """Variables without which it cannot find its own files."""
    code: tuple[str, ...] = ()
    """Folders of Python packages in which only the code is readable."""
    links: tuple[tuple[str, str], ...] = ()
    """Symbolic links, each with its text. What they lead to is not granted by them."""

    def __post_init__(self) -> None:
        for field in ("read", "hide", "listed", "code"):
            object.__setattr__(self, field, checks.absolute_paths(field, getattr(self, field)))
        object.__setattr__(self, "env", checks.variables("env", self.env))
        object.__setattr__(self, "links", checks.links("links", self.links))

    def __or__(self, other: "Needs") -> "Needs":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Needs(*(tuple(dict.fromkeys((*ours, *theirs))) for ours, theirs in pairs))


def program(path: StrPath) -> Needs:
    """What the executable at `path` needs: itself, its shared libraries, time-zone and locale data."""
    path = os.path.abspath(path)
    return _program(path, os.stat(path).st_ctime_ns)


@cache
def _program(path: str, _changed: int) -> Needs:
    # Debian builds Node with parts of itself in /usr/share/nodejs.
    extra = ("/usr/share/nodejs",) if os.path.realpath(path) in ("/usr/bin/node", "/usr/bin/nodejs") else ()
    return Needs(read=(path, *libraries(path), *_RUNTIME_DATA, *extra))


def standard_library(executable: str, stdlib: str, extensions: str = "*") -> Needs:
    """A Python executable with the standard library in `stdlib`, less the packages installed there.

    Only the extension modules whose names match `extensions` get their shared libraries.
    """
    modules = glob.glob(f"{glob.escape(stdlib)}/lib-dynload/{extensions}.so")
    prefix = os.path.dirname(os.path.dirname(stdlib))
    beside = (f"{prefix}/share/zoneinfo", os.path.normpath(f"{executable}/../../pyvenv.cfg"))
    own = (stdlib, *(path for path in beside if not os.path.islink(path)))  # a link could lead anywhere
    # A macOS framework build executes Python.app, which lies beside the standard library.
    framework = (prefix,) if ".framework/Versions/" in prefix else ()
    return Needs(
        read=(executable, *own, *framework, *libraries(executable, modules), *_RUNTIME_DATA, *_MIME_TYPES),
        hide=(f"{stdlib}/site-packages",),
    )


def libraries(executable: str, modules: Iterable[str] = ()) -> list[str]:
    """The shared libraries that `executable` loads, with `modules` loaded into it."""
    executable = os.path.realpath(executable)
    if sys.platform == "darwin":
        from sandbox import macho

        return macho.libraries(executable, modules)
    loader = _loader(executable)
    if loader is None:
        return []
    # glibc opens libgcc_s only when a thread exits. LD_PRELOAD cannot quote its separators.
    plain, awkward = ["libgcc_s.so.1"], list[str]()
    for module in modules:
        (awkward if re.search(r"[\s:]", module) else plain).append(module)
    found = [loader] if os.path.isabs(loader) and _is_elf(loader) else []
    for start in range(0, len(plain), _PRELOADS_A_RUN):
        found += _trace(executable, plain[start : start + _PRELOADS_A_RUN])
    for module in awkward:
        found += _trace(module, [])
    return list(dict.fromkeys(found))


def _trace(binary: str, preload: list[str]) -> list[str]:
    # Our own loader does the listing: the one that `binary` names could be any program.
    loader = _loader(sys.executable) or _loader("/bin/sh")
    if loader is None:
        return []
    env = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": ":".join(preload)}
    listing = subprocess.run(
        [loader, binary], env=env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True
    )
    return re.findall(r"^\t(?:.* => )?(/.*) \(0x\w+\)$", os.fsdecode(listing.stdout), re.MULTILINE)


def _is_elf(path: str) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(6) == b"\x7fELF\x02\x01"  # 64-bit, little-endian


def _loader(path: str) -> str | None:
    """The dynamic loader that an executable names, if it names one."""
    if not _is_elf(path):
        return None
    with open(path, "rb") as file:
        try:
            table, entry_size, entries = struct.unpack("<32xQ14xHH", file.read(58))
            for index in range(entries):
                file.seek(table + index * entry_size)
                kind, offset, size = struct.unpack("<I4xQ16xQ", file.read(40))
                if kind == _PT_INTERP:
                    file.seek(offset)
                    return os.fsdecode(file.read(min(size, 4096)).partition(b"\0")[0])
        except (struct.error, OSError, ValueError):  # a damaged file: the kernel will refuse it too
            pass
    return None
