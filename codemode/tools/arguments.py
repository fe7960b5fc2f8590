"""Binds a call's arguments to a tool's parameters, and checks them before the tool sees them."""

from collections.abc import Collection, Iterable
from typing import Any

Arguments = dict[str, Any]


def suggestion(word: str, choices: Iterable[str], likeness: float = 0.6) -> str | None:
    """The choice that `word` was most likely meant to be, if any is that much alike."""
    import difflib  # only a mistake needs it

    by_letters = {letters(choice): choice for choice in choices}
    close = difflib.get_close_matches(letters(word[:100]), by_letters, n=1, cutoff=likeness)
    return by_letters[close[0]] if close else None


def letters(name: str) -> str:
    """What `dry_run`, `dryRun` and `dry-run` have in common."""
    return name.lower().replace("_", "").replace("-", "")


def unknown_key(key: Any, known: Collection[str]) -> str:
    """Says that an object within an argument has a key that it should not."""
    close = suggestion(str(key), known)
    hint = f"Did you mean {close!r}?" if close else f"Its keys are: {', '.join(known) or 'none'}"
    return f"it has no key {key!r:.100}. {hint}"


class Parameters:
    """What a tool takes. Every refusal is a TypeError that names the tool."""

    def __init__(
        self, tool: str, names: Iterable[str], required: Collection[str], takes_others: bool
    ) -> None:
        self.tool = tool
        self.names = dict.fromkeys(names)
        self.required = required
        self.takes_others = takes_others

    def check(self, arguments: Arguments) -> Arguments:
        """What the handler is given, if `arguments` are right."""
        raise NotImplementedError

    def fault(self) -> str | None:
        """Why no call to this tool can be checked, if none can."""
        return None

    def bind(self, positional: list[Any], keywords: Arguments) -> Arguments:
        if len(positional) == 1 and not keywords and isinstance(positional[0], dict):
            return self._bind_lone(positional[0])
        if len(positional) > len(self.names):
            raise self.refusal(f"got {len(positional)} positional arguments. {self._listing()}")
        bound = dict(zip(self.names, positional, strict=False))
        for name in bound.keys() & keywords.keys():
            raise self.refusal(f"got two values for {name!r}")
        return bound | keywords

    def _bind_lone(self, lone: dict[Any, Any]) -> Arguments:
        first = next(iter(self.names), None)
        if first is None:
            return lone
        as_first_is_valid = self._accepts({first: lone})
        if not lone.keys() <= self.names.keys():
            # Where it cannot be the first argument either, the misspelt key is the more useful error.
            return {first: lone} if as_first_is_valid or lone.keys().isdisjoint(self.names) else lone
        if not as_first_is_valid:
            return lone
        if self._accepts(lone):
            raise self.refusal(
                f"cannot tell whether the dict is its arguments or the value of {first!r}. "
                f"Pass it as **{{...}} or as {first}={{...}}"
            )
        return {first: lone}

    def _accepts(self, arguments: Arguments) -> bool:
        try:
            self.check(arguments)
        except TypeError:
            return False
        return True

    def check_names(self, names: Iterable[Any]) -> None:
        for name in names:
            if name not in self.names and not (self.takes_others and isinstance(name, str)):
                close = suggestion(str(name), self.names)
                hint = f"Did you mean {close!r}?" if close else self._listing()
                raise self.refusal(f"has no parameter {name!r:.100}. {hint}")

    def refusal(self, problem: str) -> TypeError:
        return TypeError(f"{self.tool}() {problem}")

    def bad_argument(self, path: Iterable[Any], problem: str) -> TypeError:
        where = ".".join(f"{step!s:.100}" for step in path)
        return self.refusal(f"got a bad argument{f' {where!r:.200}' if where else ''}: {problem}")

    def _listing(self) -> str:
        return f"Its parameters are: {', '.join(self.names)}" if self.names else "It takes no arguments"
