"""The languages that scripts are written in."""

from typing import Literal, get_args

Language = Literal["python", "javascript"]
LANGUAGES: tuple[str, ...] = get_args(Language)
