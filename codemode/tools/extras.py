"""Imports what an optional extra provides, or says how to install it."""

from importlib import import_module
from types import ModuleType


class MissingExtra(ImportError):
    """A feature was asked for whose extra is not installed."""


def require(module: str, *, extra: str) -> ModuleType:
    """Imports `module`, or raises MissingExtra with the command that installs `extra`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"this needs the {extra!r} extra, as {error.name!r} is not installed. "
            f"In a clone of codemode-sandbox, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
