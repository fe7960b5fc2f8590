"""Checks on the fields of `Policy` and `Needs`. Each error names the field and the remedy."""

import os
from collections.abc import Iterable, Mapping

from sandbox.errors import PolicyError


def items(field: str, value: object) -> tuple[object, ...]:
    """The members of a list. A lone string is refused: each of its characters, "/" too, would be granted."""
    if isinstance(value, str | os.PathLike):
        raise PolicyError(f"{field}: must be a list, even of one; write [{os.fspath(value)!r}]")
    if isinstance(value, bytes | Mapping) or not isinstance(value, Iterable):
        raise PolicyError(f"{field}: must be a list, not {value!r}")
    return tuple(value)


def text(field: str, value: object) -> str:
    """A string that the kernel can be given."""
    if not isinstance(value, str):
        raise PolicyError(f"{field}: must be a string, not {value!r}")
    try:
        if b"\0" not in os.fsencode(value):
            return value
    except UnicodeEncodeError:
        pass
    raise PolicyError(f"{field}: {value!r} holds a NUL or a character that cannot be encoded; remove it")


def path(field: str, value: object) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value:
        raise PolicyError(f"{field}: {value!r} is not a path; name a file or a folder")
    return text(field, value)


def absolute_paths(field: str, value: object) -> tuple[str, ...]:
    paths = tuple(path(field, each) for each in items(field, value))
    for each in paths:
        if not each.startswith("/"):
            raise PolicyError(f"{field}: {each!r} is not an absolute path; write it in full, from /")
    return paths


def patterns(field: str, value: object) -> tuple[str, ...]:
    """Paths or glob patterns. A relative one is matched against the end of a path, so it has no `..`."""
    found = tuple(path(field, each) for each in items(field, value))
    for each in found:
        if each.startswith(("~/", "!")) or not {".", ".."}.isdisjoint(each.split("/")):
            raise PolicyError(
                f"{field}: {each!r} could match nothing; write a path from /, or a name such as '*.pem'"
            )
    return found


def _pairs(field: str, value: object, form: str) -> tuple[tuple[str, str], ...]:
    pairs = []
    for pair in items(field, value):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise PolicyError(f"{field}: {pair!r} is not a pair; write {form}")
        pairs.append((text(field, pair[0]), text(field, pair[1])))
    return tuple(pairs)


def variables(field: str, value: object) -> tuple[tuple[str, str], ...]:
    """Pairs of an environment variable's name and its value."""
    pairs = _pairs(field, value, "(name, value)")
    for name, _ in pairs:
        if not name or "=" in name:
            raise PolicyError(f"{field}: {name!r} is not a variable's name; give one without '='")
    return pairs


def links(field: str, value: object) -> tuple[tuple[str, str], ...]:
    """Pairs of a symbolic link's path and its text."""
    pairs = _pairs(field, value, "(path, text)")
    absolute_paths(field, [link for link, _ in pairs])
    return pairs


def choice(field: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise PolicyError(f"{field}: {value!r} is not a choice; use {' or '.join(map(repr, choices))}")


def flag(field: str, value: object) -> None:
    if not isinstance(value, bool):
        raise PolicyError(f"{field}: must be a boolean, true or false, not {value!r}")


def size(field: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 1 << 63:
        raise PolicyError(f"{field}: {value!r} is not a size; give a whole number of bytes, or 0 for none")
