"""A stand-in for an object that stays in the other process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
UNARY = ("len", "bool", "iter", "next", "reversed", "str", "repr", "int", "float", "index", "neg", "abs")
ON_ITEMS = ("getitem", "setitem", "delitem", "contains")
_DESCRIPTIVE = ("__name__", "__qualname__", "__doc__", "__dict__")


class Handle:
    """It equals only itself, and has no order.

    Tests put expected values beside results, as in `abs(got - 0.5) < 1e-6` or `3 in got`. So no operator
    hands its other operand over, unless that is a handle too. `claims` has the rules for `in` and `with`.
    """

    __slots__ = ("__ask__", "__kind__", "__weakref__")
    __ask__: Callable[..., Any]

    def __init__(self, ask: Callable[..., Any], kind: type | None = None) -> None:
        object.__setattr__(self, "__ask__", ask)
        object.__setattr__(self, "__kind__", kind or Handle)

    __class__ = property(lambda self: self.__kind__)  # `isinstance` looks here too.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return self.__ask__("call_with_keywords", self, tuple(kwargs.items()), *args)
        return self.__ask__("call", self, *args)

    def __getattr__(self, name: str) -> Any:
        # Libraries trust what special names give: numpy takes a memory address from `__array_interface__`.
        if name.startswith("__") and name.endswith("__") and name not in _DESCRIPTIVE:
            raise AttributeError(name)
        return self.__ask__("getattr", self, name)

    def __instancecheck__(self, instance: object) -> bool:
        return type(instance) is Handle and self.__ask__("isinstance", instance, self) is True

    def __subclasscheck__(self, subclass: object) -> bool:
        return type(subclass) is Handle and self.__ask__("issubclass", subclass, self) is True

    def __deepcopy__(self, memo: object) -> Any:
        return self.__ask__("deepcopy", self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> Any:
        return self.__ask__("exit", self, error)


def _forward(operation: str) -> Callable[..., Any]:
    return lambda self, *args: self.__ask__(operation, self, *args)


def _between_handles(operation: str) -> Callable[..., Any]:
    return lambda self, other: (
        self.__ask__(operation, self, other) if type(other) is Handle else NotImplemented
    )


for _name in (*UNARY, *ON_ITEMS, "setattr", "delattr", "enter", "copy", "format"):
    setattr(Handle, f"__{_name}__", _forward(_name))
for _name in ARITHMETIC:
    setattr(Handle, f"__{_name}__", _between_handles(_name))
