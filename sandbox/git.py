"""Where a git repository keeps its history, its settings and its hooks. Git is never run to find out."""

import os
import re

from sandbox.paths import ancestors, within
from sandbox.seen import Seen

_MAX_INCLUDES = 32
_SETTING = (
    r'(?ms)^[ \t]*(?:\[[ \t]*([\w.-]+)(?:[ \t]+"(?:\\.|[^"\\\n])*")?[ \t]*\])?'
    r'[ \t]*(?:([\w-]+)[ \t]*=((?:"(?:\\.|[^"\\\n])*"|\\.|[^"\\#;\n])*))?'
)


def repository(seen: Seen, folder: str, home: str) -> tuple[str | None, list[str]]:
    """The top of the work tree if that lies above `folder`, and what git must read outside `folder`."""
    for top in (folder, *ancestors(folder)):
        if top != folder and within(
            home, [top]
        ):  # A repository of dot files holds the home folder's secrets.
            break
        git = f"{top}/.git"
        if (real := seen.real(git)) is None:
            continue
        if real != git or seen.ask(_owner, git) not in (os.geteuid(), seen.ask(_owner, folder)):
            break
        if top == folder:
            return None, _shared(seen, top)
        return top, [git, *_shared(seen, top)]
    return None, []


def _owner(path: str) -> int | None:
    try:
        return os.lstat(path).st_uid
    except OSError:
        return None


def _shared(seen: Seen, top: str) -> list[str]:
    """The repository of a linked worktree or a submodule. It must point back, as anyone can write `.git`."""
    target = _pointer(seen, f"{top}/.git", "gitdir: ")
    if not target or not (target := seen.real(target)) or within(target, [top]):
        return []
    back, worktrees = _pointer(seen, f"{target}/gitdir"), os.path.dirname(target)
    if back and seen.real(back) == f"{top}/.git" and os.path.basename(worktrees) == "worktrees":
        return [os.path.dirname(worktrees)]
    trees = [value for key, value in _settings(seen, f"{target}/config") if key == "core.worktree"]
    return [target] if trees and seen.real(os.path.join(target, trees[-1])) == top else []


def stores(seen: Seen, top: str) -> list[str]:
    """The `.git` of the work tree at `top`, and the folders that it points to."""
    git = f"{top}/.git"
    target = _pointer(seen, git, "gitdir: ")
    return [path for path in (git, target, _pointer(seen, f"{target or git}/commondir")) if path]


def own_store(seen: Seen, top: str) -> str | None:
    """The real path of the folder that holds the index of the work tree at `top`."""
    return seen.real(_pointer(seen, f"{top}/.git", "gitdir: ") or f"{top}/.git")


def hash_size(seen: Seen, store: str) -> int:
    """The bytes in an object's name."""
    common = _pointer(seen, f"{store}/commondir") or store
    return 32 if ("extensions.objectformat", "sha256") in _settings(seen, f"{common}/config") else 20


def user_settings() -> tuple[str, ...]:
    """The files of settings that hold for every repository."""
    xdg = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    named = (os.environ.get("GIT_CONFIG_SYSTEM"), os.environ.get("GIT_CONFIG_GLOBAL"))
    files = ("/etc/gitconfig", f"{xdg}/git/config", "~/.gitconfig", *filter(None, named))
    return tuple(os.path.abspath(os.path.expanduser(file)) for file in files)


def hooks(seen: Seen, top: str, user_files: tuple[str, ...]) -> list[str]:
    """The folders of hooks that the work tree at `top` may use, the links in those, and its settings."""
    folders = [f"{store}/hooks" for store in stores(seen, top)]
    files = [f"{store}/{name}" for store in stores(seen, top) for name in ("config", "config.worktree")]
    files += user_files
    for file in files:
        for key, value in _settings(seen, file):
            if key == "core.hookspath":
                folders.append(os.path.join(top, os.path.expanduser(value)))
            elif key in ("include.path", "includeif.path") and len(files) < _MAX_INCLUDES:
                files.append(os.path.join(os.path.dirname(file), os.path.expanduser(value)))
    for folder in folders[:]:
        # The top itself cannot be read-only, so where it is the hooks folder, its hooks are taken singly.
        is_top = seen.real(folder) == top
        files += [
            entry.path
            for entry in seen.entries(folder)
            if (_is_hook(entry.name) if is_top else entry.is_symlink())
        ]
        if is_top:
            folders.remove(folder)
    return folders + files


def _is_hook(name: str) -> bool:
    starts = ("pre-", "post-", "prepare-", "commit-", "applypatch-", "push-", "reference-", "fsmonitor-")
    return name == "update" or name.startswith(starts)


def _settings(seen: Seen, file: str) -> list[tuple[str, str]]:
    """The keys in a file of settings, in lower case and without subsections, with their values."""
    found, section = [], ""
    for header, key, value in re.findall(_SETTING, seen.text(file).replace("\r\n", "\n")):
        section = header or section
        plain = re.sub(r'\\\n|\\(.)|"', r"\1", value.strip())
        if plain and "\0" not in plain:
            found.append((f"{section}.{key}".lower(), plain))
    return found


def _pointer(seen: Seen, file: str, prefix: str = "") -> str | None:
    """The path that one of git's one-line pointer files names."""
    line = os.fsdecode(seen.read(file, 4096)).partition("\n")[0].rstrip("\r")
    if not line or not line.startswith(prefix) or "\0" in line:
        return None
    return os.path.join(os.path.dirname(file), line.removeprefix(prefix))
