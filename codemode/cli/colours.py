"""Lets a command's colours reach a terminal, and nothing else that a terminal would act on."""

import codecs
import re

_SEQUENCE = re.compile(
    r"(\x1b\[[0-9;:]{0,64}m)"  # a colour
    r"|(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]"  # any other control sequence
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # a string, such as a title or the clipboard
    r"|\x1b[ -/]*[0-~]"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
_UNFINISHED = re.compile(r"(?:(?:\x1b\[|\x9b)[0-?]*[ -/]*|\x1b[\]PX^_][^\x07\x1b\n]*\x1b?|\x1b[ -/]*)\Z")
_LONGEST = 4096


class OnlyColours:
    """Filters one stream, which may be cut anywhere."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._is_coloured = False

    def filter(self, data: bytes) -> bytes:
        text, self._held = self._held + self._decoder.decode(data), ""
        if unfinished := _UNFINISHED.search(text, max(0, len(text) - _LONGEST)):
            text, self._held = text[: unfinished.start()], unfinished[0]
        text = _SEQUENCE.sub(r"\1", text)
        self._is_coloured |= "\x1b" in text
        return text.encode()

    def end(self) -> bytes:
        """What leaves the terminal in its own colours."""
        return self._decoder.decode(b"", final=True).encode() + (b"\x1b[0m" if self._is_coloured else b"")
