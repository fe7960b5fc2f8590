"""Gives a script the built-in kind of an error that reaches it second hand."""

import builtins

BUILT_IN = {  # those that take just a message
    kind.__name__: kind
    for kind in vars(builtins).values()
    if isinstance(kind, type)
    and issubclass(kind, BaseException)
    and not issubclass(kind, UnicodeError | BaseExceptionGroup)
}


def built_in_kind(error: BaseException) -> type[BaseException]:
    """The nearest built-in class that `error` is an instance of."""
    return next(kind for kind in type(error).__mro__ if kind in BUILT_IN.values())
