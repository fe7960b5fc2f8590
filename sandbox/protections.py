"""Takes back parts of what a layout grants: `hide`, `protect`, and what the host runs unasked."""

import os
from dataclasses import replace

from sandbox import git
from sandbox.errors import PolicyError
from sandbox.layout import Access, Layout, nearest
from sandbox.paths import ancestors, state_folder, within
from sandbox.patterns import Found, compiled, escaped, is_pattern, search
from sandbox.policy import Policy
from sandbox.seen import Seen

# Programs outside the sandbox run what these say, as soon as someone opens the folder, enters it or commits.
PROTECTED = (
    # Version control, and the managers of its hooks.
    ".git", ".gitconfig", ".config/git", ".hg", ".husky", ".pre-commit-config.yaml", "lefthook.yml",
    ".lefthook.yml", "lefthook-local.yml",
    # Shells.
    ".envrc", ".direnv", "mise.toml", ".mise.toml", "mise.local.toml", ".profile", ".bashrc", ".bash_profile",
    ".bash_login", ".bash_logout", ".bash_aliases", ".zshrc", ".zshenv", ".zprofile", ".zlogin", ".zlogout",
    ".config/fish", ".ripgreprc", ".ssh",
    # Editors.
    ".vscode", "*.code-workspace", ".idea", ".zed", ".devcontainer", ".devcontainer.json", ".vimrc", ".exrc",
    ".nvim.lua", ".nvimrc", ".dir-locals.el",
    # Agents.
    ".mcp.json", ".claude", ".claude.json", ".codex", ".cursor", ".gemini", ".windsurf", ".continue", ".roo",
    ".kiro", ".opencode", "opencode.json", ".aider.conf.yml",
)  # fmt: skip
_VENV = "pyvenv.cfg"
_MAX_ENTRIES = 1000  # Each is a mount, and bubblewrap takes 9,000 arguments.
_GLANCE = 1000


def _survey(seen: Seen, folders: tuple[str, ...]) -> Found:
    """One search serves both the protections and the toolchains."""
    found = Found([], [])
    for folder in folders:
        paths, unlisted = seen.ask(_search, folder)
        found.paths.extend(paths)
        found.unlisted.extend(unlisted)
    return found


def _search(folder: str) -> Found:
    return search([folder], compiled((*PROTECTED, _VENV)), quick=True)


def environments(seen: Seen, layout: Layout) -> tuple[str, ...]:
    """Every virtual environment that is writable, and those near the top of a read-only working directory."""
    paths = _survey(seen, layout.writable).paths
    if layout.cwd and not within(layout.cwd, layout.writable):
        paths += search([layout.cwd], compiled((_VENV,)), quick=True, most=_GLANCE).paths
    return tuple(sorted({os.path.dirname(path) for path in paths if os.path.basename(path) == _VENV}))


def restricted(seen: Seen, policy: Policy, layout: Layout) -> Layout:
    """`layout`, with what must stay closed or read-only made so."""
    granted = layout.named + layout.writable
    folder = seen.real(state_folder()) if granted else None
    state = [folder] if folder and folder not in granted and layout.shows(folder) else []
    if not (layout.writable or policy.hide or policy.protect or state):
        return layout
    paths, guarded = dict(layout.paths), _guarded(seen, layout)
    protected = [real for path in guarded if (real := _default(seen, layout, path))]
    protected += _survey(seen, layout.writable).unlisted
    protected += [real for file in policy.files if (real := seen.real(file)) and not seen.is_folder(real)]
    protected += [venv for venv in environments(seen, layout) if _is_stranded(seen, layout, venv)]
    protected = [path for path in protected if path not in layout.writable]
    to_protect, idle_protect = _matches(seen, layout, "protect", policy.protect, layout.writable)
    to_hide, idle_hide = _matches(seen, layout, "hide", policy.hide, granted)
    protected += to_protect
    hidden = to_hide + state

    # What the policy grants by name inside these keeps its access.
    paths.update({path: "write" for path in layout.writable if within(path, protected + hidden)})
    paths.update(
        {path: "read" for path in layout.named if within(path, hidden) and path not in layout.writable}
    )
    for path in [path for path in paths if within(path, hidden)]:
        if path not in layout.named + layout.writable:
            del paths[path]
    for path in sorted({*protected, *hidden}):
        access: Access = "hide" if path in hidden else "read"
        if nearest(path, paths) in (("read", "write") if access == "hide" else ("write",)):
            paths[path] = access
    for path in [path for path, access in paths.items() if access != "write"]:
        # A mount point cannot be renamed, so each writable folder on the way becomes one.
        paths.update({up: "write" for up in ancestors(path) if nearest(up, paths) == "write"})

    if len(paths) - len(layout.paths) > _MAX_ENTRIES:
        raise PolicyError(
            f"over {_MAX_ENTRIES} paths are to be hidden or protected, such as {(hidden + protected)[-1]!r}; "
            "name whole folders, or grant a smaller one"
        )
    if layout.cwd and nearest(layout.cwd, paths) not in ("read", "write"):
        raise PolicyError(f"hide: that covers the working directory {layout.cwd!r}; hide only parts of it")
    return replace(
        layout,
        paths=dict(sorted(paths.items())),
        links={link: text for link, text in layout.links.items() if link not in paths},
        hidden_files=layout.hidden_files.union(path for path in hidden if not seen.is_folder(path)),
        guarded=guarded,
        unmatched=(*idle_hide, *idle_protect),
    )


def appeared(layout: Layout) -> list[str]:
    """What would have been protected, had it been there when the sandbox started."""
    now = _guarded(Seen(), layout) if layout.writable else {}
    closed = [path for path in (*layout.guarded, *layout.having("hide")) if path not in now or not now[path]]
    new = [path for path, text in now.items() if layout.guarded.get(path, "") != text]
    new = [path for path in new if path in layout.guarded or not within(path, closed)]
    return [path for path in new if not within(os.path.dirname(path), new)]


def _guarded(seen: Seen, layout: Layout) -> dict[str, str | None]:
    """The paths that are protected by default, and the links on the way to them with their text."""
    paths = [path for path in _survey(seen, layout.writable).paths if os.path.basename(path) != _VENV]
    tops = [os.path.dirname(path) for path in paths if path.endswith("/.git")]
    above = {up for root in layout.writable for up in ancestors(root)}
    user_files = git.user_settings()
    for top in [*tops, *sorted(up for up in above if seen.real(f"{up}/.git"))]:
        stores = seen.recall(git.stores, top)
        # Whoever may change a repository's settings can point them at any hooks.
        if not any(seen.real(store) in layout.writable for store in stores):
            paths += stores + seen.recall(git.hooks, top, user_files)
    guarded: dict[str, str | None] = {}
    for path in paths:
        try:
            real, links = seen.follow(path)
            guarded.update({**links, real: None})
        except OSError:
            if os.path.islink(path):
                guarded[path] = os.readlink(path)
    return {path: text for path, text in guarded.items() if within(path, layout.writable)}


def _default(seen: Seen, layout: Layout, path: str) -> str | None:
    """`path`, unless it is a link. Nothing keeps a link from being replaced."""
    if seen.link_text(path) is None:
        return path
    is_top = os.path.basename(path) == ".git" and os.path.dirname(path) in layout.writable
    if is_top and seen.real(path) not in layout.writable:
        raise PolicyError(
            f"{path!r} goes through a symbolic link that the command could replace; "
            "use a `gitdir:` file with the real path, or grant write access to the repository"
        )
    return None


def _is_stranded(seen: Seen, layout: Layout, venv: str) -> bool:
    """Whether its interpreter exists, but not for the sandbox. uv would take it for broken, and delete it."""
    python = f"{venv}/bin/python"
    if not seen.is_program(python):
        return False
    real, links = seen.follow(python)
    return not layout.shows(real) or not all(link in layout.links or layout.shows(link) for link in links)


def _matches(
    seen: Seen, layout: Layout, field: str, entries: tuple[str, ...], roots: tuple[str, ...]
) -> tuple[list[str], list[tuple[str, str]]]:
    """The real paths that `entries` stand for now, and the entries that stand for none."""
    paths = [entry for entry in entries if entry.startswith("/") and os.path.lexists(entry)]
    matched = set(paths)
    if relative := tuple(entry for entry in entries if not entry.startswith("/")):
        patterns = compiled(relative)
        paths += [root for root in roots if root != layout.cwd and patterns.paths.fullmatch(root)]
        paths += [path for found in search(roots, patterns) for path in found]
        matched.update(e for e in relative if paths and any(map(compiled((e,)).paths.fullmatch, paths)))
    for entry in entries:
        if entry.startswith("/") and is_pattern(entry) and (more := _absolute_matches(seen, layout, entry)):
            paths += more
            matched.add(entry)
    if field == "protect":
        _require_presence(layout, entries, paths)
    followed = {path: seen.follow(path) for path in paths if seen.real(path)}
    plain = [real for real, links in followed.values() if not any(within(e, layout.writable) for e in links)]
    for path, (real, links) in followed.items():
        replaceable = [link for link in links if layout.access(link) == "write" and not within(link, plain)]
        if replaceable and (field == "protect" or (layout.shows(real) and not within(real, plain))):
            raise PolicyError(
                f"{field}: {path!r} follows a symbolic link that the command could replace; name {real!r}"
            )
    return [real for real, _ in followed.values()], [(field, e) for e in entries if e not in matched]


def _absolute_matches(seen: Seen, layout: Layout, pattern: str) -> list[str]:
    fixed = next(up for up in ancestors(pattern) if not is_pattern(up))
    if not (real := seen.real(fixed)):
        return []
    roots = [real] if layout.shows(real) else [path for path in layout.paths if within(path, [real])]
    patterns = compiled((os.path.join(escaped(real), pattern.removeprefix(fixed).lstrip("/")),))
    above = {path for root in roots for path in (root, *ancestors(root)) if patterns.paths.fullmatch(path)}
    matches = [*above, *(path for found in search(roots, patterns) for path in found)]
    return [os.path.normpath(f"{fixed}/{os.path.relpath(path, real)}") for path in matches]


def _require_presence(layout: Layout, entries: tuple[str, ...], found: list[str]) -> None:
    """A sandbox could create what is missing, so a plain name that matches nothing would protect nothing."""
    for entry in entries if layout.writable else ():
        if is_pattern(entry) or (
            entry.startswith("/") and not within(os.path.realpath(entry), layout.writable)
        ):
            continue
        if not any(compiled((entry,)).paths.fullmatch(path) and os.path.exists(path) for path in found):
            raise PolicyError(
                f"protect: there is no {entry!r} in a writable folder, and only what exists can be "
                "protected; create it, or drop the entry"
            )
