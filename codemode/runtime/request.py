"""All that one run is given."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from codemode.runtime.files.stdin import Source
from codemode.runtime.limits import Limits
from codemode.runtime.observers import Observer
from codemode.runtime.result import Event
from codemode.runtime.result.ledger import Ledger
from codemode.runtime.session_state import SessionState
from codemode.runtime.workers.preloads import Modules
from codemode.tools.catalogue import Catalogue
from codemode.tools.gate import Gate


class Request(NamedTuple):
    script: str
    inputs: bytes
    catalogue: Catalogue
    gate: Gate
    limits: Limits
    preloads: Modules
    resume: Ledger | None = None
    on_event: Callable[[Event], object] | None = None
    session: SessionState | None = None
    observers: Sequence[Observer] = ()
    files: Mapping[str, bytes | str] | None = None
    """The bytes of each, or its path on the host."""
    stdin: Source | None = None
    plain: bool = False
    checkpoint: Callable[[str], object] | None = None
