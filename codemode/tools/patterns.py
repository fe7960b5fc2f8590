"""The shell-style patterns of `deny` and `ask`, and the names that a mistyped one may have been meant for."""

import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase, translate

_TOKEN = re.compile(r"\[!?.[^]]*\]|.")  # a set of characters, or a single one


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether one of `patterns` is `name`, or matches it."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def may_match_within(pattern: str, group: str) -> bool:
    """Whether `pattern` could match some tool named `group.*`, to judge by what comes before any wildcard."""
    start, *wild = re.split(r"[*?\[]", pattern, maxsplit=1)
    return start.startswith(f"{group}.") or bool(wild and f"{group}.".startswith(start))


def resembles(name: str, pattern: str) -> bool:
    """Whether `pattern` would match `name` with up to a third of its letters changed, added or dropped.

    This is generous, so it suits a decision that is cheap to get wrong. Two swapped letters count as one.
    """
    tokens, name = _TOKEN.findall(_words(pattern)), _words(name)
    # A row holds the edit distance from the tokens so far to each prefix of the name.
    rows = [list(range(len(name) + 1))]
    for at, token in enumerate(tokens):
        above = rows[-1]
        row = [above[0] + (token != "*")]
        for column, letter in enumerate(name):
            if token == "*":
                row.append(min(above[column + 1], row[column]))
                continue
            differs = token not in (letter, "?") and len(token) == 1
            cost = min(above[column] + differs, above[column + 1] + 1, row[column] + 1)
            if at and column and (token, tokens[at - 1]) == (name[column - 1], letter):
                cost = min(cost, rows[-2][column - 1] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1] <= max(1, sum(map(str.isalnum, tokens)) // 3)


def typo_test(pattern: str) -> Callable[[str], object]:
    """A function that tells whether `pattern` misses a name by a single typing mistake."""
    corrected = re.compile("|".join(map(translate, _corrections(_words(pattern)))))
    return lambda name: corrected.match(_words(name))


def _corrections(pattern: str) -> Iterator[str]:
    """The pattern itself, and then with one letter changed, added, dropped or swapped with its neighbour.

    A word keeps its first letter and its final `d`, since `get` and `set` are both real names, and so are
    `delete` and `deleted`.
    """
    yield pattern
    for at in range(1, len(pattern) + 1):
        before, letter, after = pattern[:at], pattern[at : at + 1], pattern[at + 1 :]
        if not before[-1].isalpha():
            continue
        if not letter.isalpha():
            yield f"{before}[a-ce-z]{letter}{after}"
            continue
        yield f"{before[:-1]}{letter}{before[-1]}{after}"
        yield f"{before}[a-z]{letter}{after}"
        if letter != "d" or after[:1].isalpha():
            yield f"{before}[a-z]{after}"
            yield before + after


def _words(name: str) -> str:
    """What `sendMail`, `send-mail` and `send.mail` have in common."""
    return re.sub(r"[-. ]|(?<=[a-z])(?=[A-Z])", "_", name).lower()
