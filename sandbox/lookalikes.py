"""Names a character that stopped a parser, where it cannot be seen or looks like another."""

import re

_PLACE = re.compile(r"line (\d+),? column (\d+)( \(char \d+)?\)$")  # how `json` and `tomllib` end a message


def lookalike_hint(error: Exception, text: str) -> str:
    """Words to put after the message of `error`, which a parser raised for `text`, or none."""
    if not (place := _PLACE.search(str(error))):
        return ""
    line, column = int(place[1]), int(place[2])
    found = text.split("\n", line)[line - 1][column - 1 : column]
    if found.isascii():
        return ""
    import unicodedata

    name = unicodedata.name(found, "unnamed").lower()
    return f"; the character there is U+{ord(found):04X} ({name}), so retype it"
