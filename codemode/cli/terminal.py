"""Keeps text from scripts from acting on a terminal."""

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    return text.replace("\r\n", "\n").translate(_CONTROLS)
