"""Keeps git from taking the tracked files that a sandbox cannot see for deleted.

Where git could commit that, the sandbox is refused. Elsewhere it gets a copy of the index, in which those
files are marked as unchanged.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from sandbox import git, git_index
from sandbox.errors import PolicyError
from sandbox.layout import Access, Layout, nearest
from sandbox.paths import ancestors, within
from sandbox.seen import Seen

_Part = tuple[tuple[str, Access], ...]
"""A layout's entries for one work tree, with that tree's top as the root."""


def reconciled(seen: Seen, layout: Layout) -> Layout:
    """`layout`, with a stand-in for the index of each work tree that it shows only a part of."""
    stand_ins = {}
    for top in sorted(_partly_shown(seen, layout)):
        store = git.own_store(seen, top)
        if not (store and layout.shows(index := f"{store}/index")):
            continue
        inside = [(p[len(top) :], access) for p, access in layout.paths.items() if p.startswith(f"{top}/")]
        part: _Part = (("/", layout.access(top) or "hide"), *inside)
        if layout.access(index) == "write":
            _refuse_unseen(seen, layout, top, store, part)
        elif seen.real(index) == index and (copy := seen.recall(_stand_in, store, part)):
            stand_ins[index] = copy
    return replace(layout, stand_ins=stand_ins) if stand_ins else layout


def _partly_shown(seen: Seen, layout: Layout) -> set[str]:
    """The tops of the work trees that have something hidden, or that the sandbox starts inside of."""
    grants = layout.named + layout.writable
    hidden = [path for path in layout.having("hide") if within(path, grants)]
    tops = {up for path in hidden for up in ancestors(path) if layout.shows(up) and seen.real(f"{up}/.git")}
    for start in [layout.cwd] if layout.cwd else [path for path in grants if "/.git/" not in f"{path}/"]:
        top = next((up for up in (start, *ancestors(start)) if seen.real(f"{up}/.git")), None)
        tops.update([top] if top and not layout.shows(top) else [])
    return tops - {"/"}


def _refuse_unseen(seen: Seen, layout: Layout, top: str, store: str, part: _Part) -> None:
    for name in seen.recall(_unseen, store, part):
        if not os.path.lexists(path := f"{top}/{name}"):  # It really is gone, or is left out of the checkout.
            continue
        danger = f"git tracks {path!r} and {store!r} is writable, so a commit could record it as deleted"
        if layout.access(path) == "hide":
            raise PolicyError(
                f"hide: {danger}, and the history shows it anyway; "
                "use `protect`, untrack it, or drop that grant"
            )
        raise PolicyError(
            f"{danger}, since the sandbox cannot see it; grant the whole work tree with read=[{top!r}] or "
            "--read, or run at its top"
        )


def _unseen(seen: Seen, store: str, part: _Part) -> list[str]:
    is_unseen = _test_for(part)
    return [os.fsdecode(name) for name in git_index.tracked(seen, store) if is_unseen(name)]


def _stand_in(seen: Seen, store: str, part: _Part) -> bytes | None:
    closed = [os.fsencode(path[1:]) for path, access in part if access == "hide"]
    if git_index.may_track(seen, store, closed):
        return git_index.assuming_unchanged(seen, store, _test_for(part))
    return None


def _test_for(part: _Part) -> Callable[[bytes], bool]:
    """Whether a path in the index is out of sight. It is asked of every file, so folders are remembered."""
    paths = dict(part)
    named = {os.fsencode(path[1:]): access == "hide" for path, access in part}

    @cache
    def is_closed(folder: bytes) -> bool:
        return nearest(f"/{os.fsdecode(folder)}", paths) == "hide"

    return lambda name: named[name] if name in named else is_closed(name.rpartition(b"/")[0])
