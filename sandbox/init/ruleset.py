"""Confines the calling process, and all that it starts, with Landlock."""

import os

from .linux import call, pack

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _REFER, _TRUNCATE = 1, 2, 4, 8, 1 << 13, 1 << 14
_MAKE_DEVICES_AND_SOCKETS = 1 << 6 | 1 << 9 | 1 << 11
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_RIGHTS = {
    "move": _REFER,
    "list": _READ_DIR,
    "read": _EXECUTE | _READ_FILE | _READ_DIR,
    "write": ~_MAKE_DEVICES_AND_SOCKETS,
}
_SIGNALS_AND_ABSTRACT_SOCKETS = 3

_RESOLVE_UNIX, _ABSTRACT_SOCKETS = 1 << 16, 1

TRUNCATION_ABI, SCOPE_ABI, SOCKET_PATH_ABI = 3, 6, 9


def kernel_abi() -> int:
    return call("syscall", _CREATE_RULESET, None, 0, 1)


def restrict(abi: int, rules: list[tuple[str, str]]) -> None:
    """Allows each (access, path) and nothing else, using no feature newer than `abi`."""
    handled = (_REFER - 1) | (_REFER if abi >= 2 else 0) | (_TRUNCATE if abi >= TRUNCATION_ABI else 0)
    _restrict(handled, _SIGNALS_AND_ABSTRACT_SOCKETS if abi >= SCOPE_ABI else 0, rules)


def keep_to_own_sockets() -> None:
    """Refuses every Unix socket that was made outside, by path or by abstract name, whenever it was made."""
    # Any rule set forbids moving a file to another folder, unless it says otherwise.
    _restrict(_RESOLVE_UNIX | _REFER, _ABSTRACT_SOCKETS, [("move", "/")])


def _restrict(handled: int, scopes: int, rules: list[tuple[str, str]]) -> None:
    attributes = pack(handled, 0, scopes)
    ruleset = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for access, path in rules:
        fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        rights = _RIGHTS[access] & handled & (-1 if os.path.isdir(fd) else _ON_FILES)
        call("syscall", _ADD_RULE, ruleset, 1, pack(rights, fd), 0)
        os.close(fd)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
