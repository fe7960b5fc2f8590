"""All that one run is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from codemode.runtime.limits import Limits
from codemode.runtime.result import Event, Result
from codemode.runtime.script import mentioned_tools
from codemode.runtime.seat import Seat
from codemode.runtime.witnesses import Witness
from codemode.runtime.workers.preloads import Modules
from codemode.tools.catalogue import Catalogue
from codemode.tools.gate import Gate


@dataclass(slots=True)
class Request:
    script: str
    inputs: bytes
    catalogue: Catalogue
    gate: Gate
    limits: Limits
    resume: Result | None
    on_event: Callable[[Event], object] | None
    seat: Seat | None
    tier: Modules
    witnesses: Sequence[Witness] = ()
    mentions: list[str] = field(init=False)
    """The tools, and groups of them, that the script's text names."""

    def __post_init__(self) -> None:
        self.mentions = mentioned_tools(self.script, self.catalogue)
