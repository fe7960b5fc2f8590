"""What a run gives back, and what it reports while it lasts."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

from codemode.tools import encoding
from codemode.tools.images import Image

Status = Literal["ok", "error", "timeout", "limit", "crashed"]
CallStatus = Literal["ok", "error", "denied", "replayed", "unknown"]


class Call:
    """One tool call. Its arguments and result are kept encoded, and decoded each time that they are read."""

    __slots__ = (
        "encoded_arguments",
        "encoded_result",
        "error",
        "id",
        "images",
        "status",
        "took_effect",
        "tool",
        "was_dropped",
    )

    def __init__(self, id: int, tool: str, encoded_arguments: bytes) -> None:
        self.id = id
        """Its place among the run's calls, from 1."""
        self.tool = tool
        self.status: CallStatus = "error"
        self.error: str | None = "it was never started"
        self.took_effect = False
        """Whether the tool returned, in this run or one that it resumes, even if the script got an error."""
        self.was_dropped = True
        """True until its tool begins, or it is refused or replayed. So it stays true of a call that the
        script cancelled in time, or that the run did not live to make. Its status is then `error`."""
        self.images: Sequence[Image] = ()
        """The images in its result, which are shown again if it is replayed."""
        self.encoded_arguments = encoded_arguments
        self.encoded_result: bytes | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        return encoding.decode(self.encoded_arguments)  # type: ignore[no-any-return]

    @property
    def result(self) -> Any:
        """None if there is none, or if the ledger had no room for it."""
        return None if self.encoded_result is None else encoding.decode(self.encoded_result)

    def to_dict(self) -> dict[str, Any]:
        arguments = encoding.plain(self.arguments)
        return {
            "id": self.id,
            "tool": self.tool,
            "arguments": arguments,
            "status": self.status,
            "error": self.error,
        }

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={_brief(value)}" for name, value in list(self.arguments.items())[:8])
        return f"{self.tool}({arguments:.300})"

    def __repr__(self) -> str:
        return f"<Call {self}: {self.status}>"


def _brief(value: Any) -> str:
    text = encoding.show(encoding.encode(value[:100] if isinstance(value, str | bytes | list) else value))
    return text if len(text) <= 80 else f"{text[:77]}..."


@dataclass(slots=True)
class Failure:
    type: str
    message: str
    """With a line of advice after it, where the slip is a usual one."""
    line: int | None = None
    traceback: str = ""


@dataclass(slots=True)
class Usage:
    wall_time: float = 0.0
    cpu_time: float = 0.0
    peak_memory: int = 0


@dataclass(frozen=True)
class Isolation:
    backend: str
    layers: tuple[str, ...]


@dataclass(eq=False)
class Result:
    status: Status
    isolation: Isolation
    value: Any = None
    stdout: str = ""
    stderr: str = ""
    error: Failure | None = None
    limit: str | None = None
    """The name of the limit that ended the run."""
    calls: list[Call] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    notes: list[str] = field(default_factory=list)
    """Lines that end `text`. Add them before `text` is first read."""
    assigned: dict[str, Any] = field(default_factory=dict, repr=False)
    """With no value: the start of what the last statement assigned."""
    unused_calls: Sequence[Call] = field(default=(), repr=False)
    """Calls of the runs that this one resumed, which it did not repeat."""
    output_tokens: int | None = field(default=None, repr=False)
    in_session: bool = field(default=False, repr=False)

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @cached_property
    def text(self) -> str:
        """The result as a model should read it, within `Limits.output_tokens`."""
        from codemode.runtime.rendering import render

        return render(self)

    def to_dict(self) -> dict[str, Any]:
        """As standard JSON data."""
        return {
            "ok": self.ok,
            "status": self.status,
            "value": encoding.plain(self.value),
            "stdout": self.stdout,
            "stderr": self.stderr,
            "error": self.error and asdict(self.error),
            "limit": self.limit,
            "calls": [call.to_dict() for call in self.calls],
            "images": [{"mime_type": image.mime_type, "data": image.base64} for image in self.images],
            "usage": {name: getattr(self.usage, name) for name in Usage.__slots__},
            "isolation": {"backend": self.isolation.backend, "layers": list(self.isolation.layers)},
            "text": self.text,
        }


@dataclass(frozen=True, slots=True)
class Output:
    type: ClassVar[str] = "output"
    stream: Literal["stdout", "stderr"]
    text: str


@dataclass(frozen=True, slots=True)
class CallStarted:
    type: ClassVar[str] = "call_started"
    call: Call


@dataclass(frozen=True, slots=True)
class CallEnded:
    type: ClassVar[str] = "call_ended"
    call: Call


Event = Output | CallStarted | CallEnded
