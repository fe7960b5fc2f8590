"""Tells a slip in a configuration from another program's key, which may rightly stand in the same file."""

import re
from collections.abc import Collection
from typing import Any

from codemode.tools.arguments import letters, suggestion

# The words that people and other programs use for each kind of restriction.
_WORDS = {
    "deny": "deny denied denies denial disallow disallowed block blocked black ban banned forbid forbidden "
    "exclude excluded disable disabled hide hidden ignore ignored reject rejected",
    "ask": "ask asked confirm confirmation approval approvals requireapproval requiresapproval needsapproval "
    "requireconfirmation",
    "allow": "allow allowed white include included enable enabled only",
}
_FILLER = re.compile("tools?|lists?|patterns?|names?|rules?|calls?|before|first|user|always(?=ask|deny)")
# Codex's spellings of a setting that restricts nothing.
_FOREIGN = ("startup_timeout_sec", "startup_timeout_ms")


def misspelling_of(key: str, known: Collection[str]) -> str | None:
    """The `known` key that `key` was most likely meant to be, if any."""
    return None if key in known or key in _FOREIGN else suggestion(key, known, likeness=0.85)


def restriction_in(key: str, value: Any) -> str | None:
    """The kind of restriction, if an unknown setting reads as a list of tools to deny, ask about or allow."""
    names = value if isinstance(value, list) else [value]
    if not any(isinstance(name, str) and name for name in names):
        return None
    stem = _FILLER.sub("", letters(key).replace(" ", ""))
    for kind, words in _WORDS.items():
        if stem in words.split():
            return kind
    # Short words are unlike each other after a single slip, so these are held to a looser standard.
    for word, kind in ("deny", "deny"), ("denied", "deny"), ("disabled", "deny"), ("ask", "ask"):
        if sorted(stem) == sorted(word) or (stem[:1] == word[0] and suggestion(stem, [word], likeness=0.75)):
            return kind
    return None
