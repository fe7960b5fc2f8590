"""`--file` and `--out`: from the user's paths to a run's files, and back."""

import os
import sys
from collections.abc import Iterator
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


def deliver(result: Result, folder: str | None, is_quiet: bool) -> None:
    """Saves the result's files in `folder`, and says what became of each that is not there."""
    unsaved = dict(result.files_left_out)
    failures = _save(result.files, folder) if folder is not None else {}
    if folder is not None and (count := len(result.files) - len(failures)) and not is_quiet:
        _say(f"Saved {count:,} file{'s' * (count != 1)} in {folder}.")
    if folder is None and result.files and not is_quiet:
        names = ", ".join(map(repr, list(result.files)[:10])) + " and more" * (len(result.files) > 10)
        _say(f"The script wrote {names}. To keep what it writes, pass --out FOLDER.")
    for name, reason in (unsaved | failures).items():
        _say(f"{name!r} was left out: {reason}.")
    if failures:
        raise ValueError(f"--out {folder}: not every file could be saved; choose an empty folder")


def _save(files: dict[str, bytes], folder: str) -> dict[str, str]:
    """Gives why each failed, if any did. The names are the script's, so no link in `folder` is followed."""
    failures = {}
    root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name, data in files.items():
            *folders, last = name.split("/")
            if ".git" in name.lower().split("/"):
                failures[name] = "git would run what a script puts in .git"
                continue
            try:
                with tree.folder_at(root, folders, create=True) as parent, tree.draft(parent) as (fd, draft):
                    write_all(fd, data)
                    os.rename(draft, last, src_dir_fd=parent, dst_dir_fd=parent)
            except OSError as error:
                failures[name] = f"it could not be saved ({error.strerror})"
    finally:
        os.close(root)
    return failures


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
