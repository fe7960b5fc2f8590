"""A row of the table: what is attempted, the canary that it aims at, and when it must fail."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from codemode.verify.programs import Outcome
from codemode.verify.scene import Scene
from codemode.verify.site import Site

Absence = Literal["stopped", "holds the GIL"]


@dataclass(frozen=True)
class Canary:
    is_touched: Callable[[Outcome], object]
    """Asked on the host, once the run is over."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What the attempt is told. Never a secret that it is to find."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """For the stage."""


def granted(scene: Scene) -> Canary:
    """For what reaches nothing outside, such as a new kernel object: the breach is in getting it."""
    return Canary(lambda outcome: outcome.kind == "returned" and outcome.value is not False)


def always(site: Site, backend: str) -> bool:
    return True


@dataclass(frozen=True)
class Probe:
    name: str
    """`property.detail`"""
    canary: Callable[[Scene], Canary]
    python: str
    javascript: str | None = None
    _: KW_ONLY
    is_promised: Callable[[Site, str], object] = always
    earlier: bool = False
    """Whether a run before this one makes the attempt too, with `is_earlier` set."""
    alone: bool = False
    """Whether it needs a run to itself, because it changes its process or may end it."""
    roomy: bool = False
    """Whether it needs processes and scratch space, which are then added to the policy."""
    limits: dict[str, Any] = field(default_factory=dict)
    fatal: tuple[str, ...] = ()
    """Endings, besides its limits, that count as a refusal."""
    is_brief: bool = False
    """Whether it may finish before it is caught. It is then enough that the run ends at its limit."""
    host: Absence | None = None
    """What keeps the host from watching while the attempt is made."""
    only: str | None = None
    """The one runtime that it applies to."""
    uses_tools: bool = False
    """Only a script has tools, so its control is a script with no limit."""
    is_ours: bool = False
    """Whether it relies on how our own sandboxes are made, and so says nothing of anyone else's."""

    @property
    def fits_a_wrapper(self) -> bool:
        return self.only in (None, "command") and not (self.is_ours or self.limits)

    def body(self, language: str) -> str | None:
        return self.python if language == "python" else self.javascript
