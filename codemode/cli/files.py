"""`--file` and `--out`: from the user's paths to a run's files, and back."""

import errno
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import sandbox
from codemode.cli.terminal import printable
from codemode.runtime.files import tree
from codemode.runtime.files.content import MAX_GIVEN, require_scratch, write_all
from codemode.runtime.result import Result


def gather(arguments: list[str]) -> dict[str, Path]:
    """The files that `--file` names, by the names that the script is to see."""
    files: dict[str, Path] = {}
    for argument in arguments:
        name, is_named, path = argument.partition("=")
        if not is_named or os.path.exists(argument):
            name, path = os.path.basename(os.path.abspath(argument)), argument
        for inner, source in _files_at(Path(path).expanduser()):
            if name + inner in files:
                raise ValueError(f"--file: two files would be {name + inner!r}; name one, as in NAME={path}")
            files[name + inner] = source
            if len(files) > MAX_GIVEN:
                raise ValueError(f"--file {path}: a run takes at most {MAX_GIVEN:,} files; pass an archive")
    return files


def _files_at(path: Path) -> Iterator[tuple[str, Path]]:
    if not path.is_dir():
        yield "", path
        return
    for inner in path.rglob("*"):
        if inner.is_symlink():  # It could hand over a file that the user never meant to.
            _say(f"{inner} is a link, and is left out. To pass it, give it a --file of its own.")
        elif not inner.is_dir():
            yield f"/{inner.relative_to(path)}", inner


def prepare_folder(folder: str, policy: sandbox.Policy) -> None:
    """Fails before the run, while nothing can be lost."""
    require_scratch(policy)
    os.makedirs(folder, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise ValueError(f"--out {folder}: this folder is not writable; choose another")


def deliver(result: Result, folder: str | None, *, overwrites: bool, is_quiet: bool) -> None:
    """Saves the result's files in `folder`, and says what became of each that is not there by its name."""
    for name, reason in result.files_left_out.items():
        _say(f"{name!r} was left out: {reason}.")
    if folder is None:
        if result.files and not is_quiet:
            names = ", ".join(map(repr, list(result.files)[:10])) + " and more" * (len(result.files) > 10)
            _say(f"The script wrote {names}. To keep what it writes, pass --out FOLDER.")
        return
    renamed = failed = 0
    root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in result.files:
            try:
                if (saved_as := _save(root, name, result.files, overwrites)) != name:
                    _say(f"{name!r} is there already and is left as it was. The new one is {saved_as!r}.")
                    renamed += 1
            except OSError as error:
                _say(f"{name!r} was left out: it could not be saved ({error.strerror}).")
                failed += 1
    finally:
        os.close(root)
    if (count := len(result.files) - failed) and not is_quiet:
        _say(f"Saved {count:,} file{'s' * (count != 1)} in {folder}.")
    if failed:
        raise ValueError(f"--out {folder}: not every file could be saved; choose an empty folder")
    if renamed:  # Whatever runs next must not take the old file for the new.
        raise ValueError(
            f"--out {folder}: some names were taken; pass --overwrite, or choose an empty folder"
        )


def _save(root: int, name: str, files: dict[str, bytes], overwrites: bool) -> str:
    """Saves one of `files`, and gives the name that it got. The script chose it, so no link is followed."""
    *folders, last = name.split("/")
    if ".git" in name.lower().split("/"):
        raise PermissionError(errno.EPERM, "git would run what a script puts in .git")
    with tree.folder_at(root, folders, create=True) as parent:
        if _holds(parent, last, files[name]):
            return name
        with tree.draft(parent) as (fd, draft):
            write_all(fd, files[name])
            if not overwrites:
                last = _claim_name(parent, last, lambda other: "/".join((*folders, other)) in files)
            os.rename(draft, last, src_dir_fd=parent, dst_dir_fd=parent)
    return "/".join((*folders, last))


def _holds(parent: int, name: str, data: bytes) -> bool:
    with suppress(OSError), open(tree.open_regular(parent, name)[0], "rb") as file:
        return file.read(len(data) + 1) == data
    return False


def _claim_name(parent: int, name: str, is_wanted: Callable[[str], bool]) -> str:
    """Makes an empty file called `name`, or else `report.1.txt` and so on if no other file is to be that."""
    stem, suffix = os.path.splitext(name)
    others = (f"{stem}.{number}{suffix}" for number in itertools.count(1))
    candidates = itertools.filterfalse(is_wanted, others)
    while True:
        try:
            os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent))
            return name
        except FileExistsError:
            name = next(candidates)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
