"""What a git repository adds to a layout. Git runs what `.git` tells it to, outside any sandbox."""

import os
from typing import Literal

from sandbox.errors import PolicyError
from sandbox.paths import ancestors, follow, within


def shared_repository(root: str) -> list[str]:
    """The repository of a linked worktree. It must point back, since anyone can write a `.git` file."""
    target = _pointer(f"{root}/.git", "gitdir: ")
    if target is None:
        return []
    target = os.path.realpath(target)
    back = _pointer(f"{target}/gitdir")
    worktrees = os.path.dirname(target)
    if back and os.path.realpath(back) == f"{root}/.git" and not within(target, [root]):
        return [os.path.dirname(worktrees)] if os.path.basename(worktrees) == "worktrees" else []
    return []


def protections(root: str, write: list[str]) -> dict[str, Literal["read", "write"]]:
    """Entries that keep a writable folder's repository read-only, unless it is granted by name."""
    entries: dict[str, Literal["read", "write"]] = {}
    git = f"{root}/.git"
    if git in write:
        return entries
    target = _pointer(git, "gitdir: ")
    for path in filter(None, (git, target, target and _pointer(f"{target}/commondir"))):
        if not os.path.lexists(path):
            continue
        real, hops = follow(path) if os.path.exists(path) else (path, {path: ""})
        if real in write:
            continue
        if any(within(link, write) for link in hops):
            raise PolicyError(
                f"{path!r} goes through a symbolic link that the command could replace; "
                "use a `gitdir:` file with the real path, or grant write access to the repository"
            )
        if within(real, write):
            # A mount point cannot be renamed, so each folder on the way becomes one.
            entries.update({up: "write" for up in ancestors(real) if within(up, write) and up not in entries})
            entries[real] = "read"
    return entries


def _pointer(file: str, prefix: str = "") -> str | None:
    """The real path that one of git's one-line pointer files names."""
    if not os.path.isfile(file) or not os.access(file, os.R_OK):
        return None
    with open(file, "rb") as opened:
        line = os.fsdecode(opened.readline(4096)).rstrip("\r\n")
    if not line.startswith(prefix) or "\0" in line:
        return None
    return os.path.join(os.path.dirname(file), line.removeprefix(prefix))
