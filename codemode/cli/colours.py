"""Lets a command's colours reach a terminal, and nothing that makes the terminal type or keep a setting."""

import codecs
import re

_COLOUR = r"\x1b\[[0-9;:]{0,64}m"
# None of these makes a terminal answer, which would be to type into it, or outlasts `end`.
_DRAWING = (
    r"\x1b\[[0-9;]{0,32}[@A-HJ-MPSTXZ`bdfrsu]"  # moving, erasing and scrolling
    r"|\x1b\[\?(?:1|7|12|25|47|1047|1049|2004)[hl]"  # modes of the keys, the cursor and the screen
    r"|\x1b[78=>DEM]|\x1b\([B0]|[\x07\x08]"
)
_OTHERS = (
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]"  # any other control sequence
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # a string, such as a title or the clipboard
    r"|\x1b[ -/]*[0-~]"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
_RESET = b"\x1b[0m"
_RESET_DRAWING = b"\x1b7\x1b[r\x1b8\x1b[?1047l\x1b[?1l\x1b>\x1b[?7h\x1b[?25h\x1b[?2004l\x1b(B"
_UNFINISHED = re.compile(r"(?:(?:\x1b\[|\x9b)[0-?]*[ -/]*|\x1b[\]PX^_][^\x07\x1b\n]*\x1b?|\x1b[ -/]*)\Z")
_LONGEST = 4096


class OnlyColours:
    """Filters one stream, which may be cut anywhere. One that `may_draw` can also move and erase."""

    def __init__(self, may_draw: bool = False) -> None:
        self._sequence = re.compile(f"({_COLOUR}{f'|{_DRAWING}' * may_draw})|{_OTHERS}")
        self._reset = _RESET + _RESET_DRAWING * may_draw
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._is_coloured = False

    def filter(self, data: bytes) -> bytes:
        text, self._held = self._held + self._decoder.decode(data), ""
        if unfinished := _UNFINISHED.search(text, max(0, len(text) - _LONGEST)):
            text, self._held = text[: unfinished.start()], unfinished[0]
        text = self._sequence.sub(r"\1", text)
        self._is_coloured |= "\x1b" in text
        return text.encode()

    def end(self) -> bytes:
        """What leaves the terminal as it was."""
        return self._decoder.decode(b"", final=True).encode() + (self._reset if self._is_coloured else b"")
