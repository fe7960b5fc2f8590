"""Absolute, normalised paths: containment and symbolic links."""

import errno
import os
from collections.abc import Callable, Iterable

_MAX_HOPS = 40


def state_folder() -> str:
    """Where our own logins are kept. No sandbox sees it unless it is granted by name."""
    state = os.environ.get("XDG_STATE_HOME", "")
    return os.path.join(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "codemode")


def within(path: str, roots: Iterable[str]) -> bool:
    """Whether `path` is one of `roots` or lies under one."""
    return any(path == root or path.startswith(root.rstrip("/") + "/") for root in roots)


def ancestors(path: str) -> list[str]:
    """The folders above `path`, nearest first."""
    found = []
    while path != "/":
        path = path.rpartition("/")[0] or "/"
        found.append(path)
    return found


def link_text(path: str) -> str | None:
    """None if `path` is no link. Raises OSError if it is missing."""
    try:
        return os.readlink(path)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return None


def follow(path: str, read_link: Callable[[str], str | None] = link_text) -> tuple[str, dict[str, str]]:
    """The real path of `path`, and each link on the way with its text. Raises OSError if missing."""
    real, links, hops = "", {}, 0
    pending = path.split("/")[::-1]
    while pending:
        part = pending.pop()
        if part == "..":
            real = real.rpartition("/")[0]
        elif part not in ("", "."):
            here = f"{real}/{part}"
            if (target := read_link(here)) is None:
                real = here
                continue
            links[here] = target
            if (hops := hops + 1) > _MAX_HOPS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            real = "" if target.startswith("/") else real
            pending += target.split("/")[::-1]
    return real or "/", links
