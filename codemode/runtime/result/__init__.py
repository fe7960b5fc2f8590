"""What a run gives back, and what it reports while it lasts."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec

from codemode.tools import encoding, large_values, pieces
from codemode.tools.gate import Pause
from codemode.tools.images import Image
from codemode.tools.large_values import Encoded
from codemode.tools.pieces import LARGE, Bytes, Pieces
from sandbox import Usage

if TYPE_CHECKING:
    from codemode.runtime.result.ledger import Ledger

Status = Literal["ok", "error", "timeout", "limit", "crashed", "paused"]
CallStatus = Literal["ok", "error", "denied", "replayed", "unknown", "pending"]
Pauser = Literal["hook", "approver", "tool"]

NEVER_STARTED = "it was never started"
PAST_LIMIT = "it is past the"
"""How the reason begins for a file that is sound, and was left out only for lack of room in the result."""
_MANY_CALLS = 1000
_MANY_MEMBERS = 10_000
_BRIEF_BYTES = 2000


class Call:
    """One tool call. `id` is its place among the run's calls, from 1, and `tool` is the tool's name.

    `status` says how it ended, and `error` why it failed. Its `arguments` and `result` are decoded each time
    that they are read, from `encoded_arguments` and `encoded_result`.
    """

    __slots__ = (
        "allows_correction",
        "began",
        "encoded_arguments",
        "encoded_error",
        "encoded_result",
        "ended",
        "error",
        "id",
        "images",
        "is_new",
        "pause",
        "pause_id",
        "paused_by",
        "rewritten_digest",
        "status",
        "took_effect",
        "tool",
        "turn",
        "was_cancelled",
        "was_dropped",
        "was_replayed",
    )

    def __init__(self, id: int, tool: str, encoded_arguments: bytes) -> None:
        self.id = id
        """Its place among the run's calls, from 1."""
        self.tool = tool
        self.status: CallStatus = "error"
        self.error: str | None = NEVER_STARTED
        self.took_effect = False
        """Whether the tool returned, in this run or one that it resumes, even if the script got an error."""
        self.was_dropped = True
        """True until its tool begins, or it is refused or replayed. So it stays true of a call that the
        script cancelled in time, or that the run did not live to make. Its status is then `error`,
        or `pending` while it waits."""
        self.was_cancelled = False
        """Whether the script gave up on it. A tool that had started goes on."""
        self.is_new = False
        """Whether it is known not to repeat a call of a run that this one resumed."""
        self.allows_correction = False
        """Whether, though its outcome is unknown, a resumed script may call its tool in another way."""
        self.images: Sequence[Image] = ()
        """The images in its result, which are shown again if it is replayed."""
        self.encoded_arguments = encoded_arguments
        self.encoded_result: bytes | None = None
        self.encoded_error: bytes | None = None
        self.was_replayed = False
        """Whether the ledger answered it, with a result or with the error that it had before."""
        self.pause_id: str | None = None
        """Given when it is paused. On resuming, the very same call has it again, and no other does."""
        self.paused_by: Pauser | None = None
        self.pause: Pause | None = None
        """The exception that paused it. A ledger does not keep this."""
        self.rewritten_digest: str | None = None
        """Of the arguments that a `before` hook had given it when it was paused."""
        self.began = self.ended = self.turn = 0
        """On a counter that goes on through resumes: when it was first asked, when it first ended, and when
        this run answered or paused it."""

    def begin(self) -> None:
        """Marks that its tool has started, so that from now on it may have taken effect."""
        self.status, self.error, self.was_dropped = "unknown", None, False

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments by name, as a new copy."""
        return encoding.decode(self.encoded_arguments)  # type: ignore[no-any-return]

    @property
    def result(self) -> Any:
        """None if there is none, or if the ledger had no room for it."""
        return None if self.encoded_result is None else encoding.decode(self.encoded_result)

    def to_dict(self) -> dict[str, Any]:
        """As standard JSON data, without the result."""
        return self._outline(encoding.plain(self.arguments))

    def outline(self) -> dict[str, Any]:
        """`to_dict()` for `pieces.dump`, which writes the arguments without decoding them whole."""
        return self._outline(large_values.plain_pieces(self.encoded_arguments))

    def _outline(self, arguments: Any) -> dict[str, Any]:
        return {
            "id": self.id,
            "tool": self.tool,
            "arguments": arguments,
            "status": self.status,
            "error": self.error,
            **({"pause_id": self.pause_id} if self.status == "pending" else {}),
        }

    def __str__(self) -> str:
        encoded = self.encoded_arguments
        if len(encoded) <= _BRIEF_BYTES:
            members = {name: encoding.encode(value) for name, value in islice(self.arguments.items(), 8)}
        elif encoded.count(b":") < _MANY_MEMBERS:
            members = {name: bytes(raw) for name, raw in islice(encoding.decode_members(encoded).items(), 8)}
        else:
            return f"{self.tool}({_brief(encoded)})"
        arguments = ", ".join(f"{name!s:.300}={_brief(value)}" for name, value in members.items())
        return f"{self.tool}({encoding.plain(arguments):.300})"

    def __repr__(self) -> str:
        return f"<Call {self}: {self.status}>"


def _brief(encoded: bytes) -> str:
    """The start of a value. That of a long one is shown as it was sent, since the rest is never read."""
    if len(encoded) <= _BRIEF_BYTES:
        text = encoding.show(encoded)
    else:
        text = encoded[:_BRIEF_BYTES].removeprefix(b'{"$tag":"bytes","v":').decode(errors="ignore")
    return text if len(text) <= 80 else f"{text[:77]}..."


@dataclass(slots=True)
class Failure:
    type: str
    message: str
    """With a line of advice after it, where the slip is a usual one."""
    line: int | None = None
    traceback: str = ""


@dataclass(frozen=True)
class Isolation:
    backend: str
    layers: tuple[str, ...]


class _DecodedOnFirstRead:
    """A field of `Result` that may be held encoded. An instance's own attribute hides this, at no cost."""

    def __init__(self, default: Any) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, result: "Result | None", owner: type) -> Any:
        if result is None:
            return self._default
        held = result.held(self._name)
        decoded = encoding.decode(held.data) if isinstance(held, Encoded) else held.decode(errors="replace")
        return vars(result).setdefault(self._name, decoded)


@dataclass(eq=False)
class Result:
    """What a run gave. Give `text` to a model, and check `ok` before you use anything else.

    `status` says how it ended, `error` what went wrong, and `limit` which limit ended it. `value` is what the
    script returned, and `stdout` and `stderr` are what it printed. `calls` are its tool calls, of which
    `pending` wait if it is paused. `images` are for the model, and `files` are those that it wrote. `usage`
    is what it cost, and `isolation` is what confined it.
    """

    status: Status
    isolation: Isolation
    value: Any = _DecodedOnFirstRead(None)
    stdout: str = _DecodedOnFirstRead("")  # type: ignore[assignment]
    stderr: str = _DecodedOnFirstRead("")  # type: ignore[assignment]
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
    """The room that `text` has."""
    in_session: bool = field(default=False, repr=False)
    """Whether it ran in a session."""
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The regular files that the run made or changed in its working folder, by their paths from there."""
    files_left_out: dict[str, str] = field(default_factory=dict, repr=False)
    """What else it made or changed there, and why each did not come back."""
    keeps_files: bool = field(default=False, repr=False)
    """Whether its session lived on, and so still had the files."""
    exit_code: int | None = None
    """Of a plain program that ended by itself. As in a shell, it is 128 + n after signal n."""
    refused_hosts: list[str] = field(default_factory=list)
    """Each `host:port` that the policy's allow list refused during the run, and at most 100 of them."""
    pending: list[Call] = field(default_factory=list)
    """If it is paused, the calls that wait, with the arguments that their tools would get."""
    script: str = field(default="", repr=False)
    language: str = field(default="", repr=False)
    """The language of `script`, which is the source that was run."""
    errors_seen: int = field(default=0, repr=False)
    """How many of its calls' errors are known to have reached the script."""
    run_id: str = field(default="", repr=False)
    """What its ledger knows it by."""

    def __post_init__(self) -> None:
        if type(self.value) is Encoded:
            self._hold("value", self.value)

    def set_output(self, stream: Literal["stdout", "stderr"], data: Bytes) -> None:
        """Takes the `data` that a script printed to `stream`. If large or not UTF-8, the bytes are kept."""
        if len(data) > LARGE or "\ufffd" in (text := data.decode(errors="replace")):
            self._hold(stream, data)
        else:
            setattr(self, stream, text)

    @property
    def stdout_bytes(self) -> bytes:
        """Exactly what was written. In `stdout`, U+FFFD stands for whatever was not UTF-8."""
        return self._bytes_of("stdout")

    @property
    def stderr_bytes(self) -> bytes:
        """As `stdout_bytes`, for `stderr`."""
        return self._bytes_of("stderr")

    def _bytes_of(self, stream: str) -> bytes:
        return bytes(vars(self).get("_encoded", {}).get(stream) or getattr(self, stream).encode())

    def _hold(self, name: str, encoded: Encoded | Bytes) -> None:
        vars(self).setdefault("_encoded", {})[name] = encoded
        vars(self).pop(name, None)

    def held(self, name: str) -> Any:
        """The field `name` with no decoding. A large, unread value or output is `Encoded` or bytes."""
        fields = vars(self)
        return fields[name] if name in fields else fields["_encoded"][name]

    @property
    def is_large(self) -> bool:
        """Whether `to_dict()` may cost much more memory or time than `to_json()`."""
        if "_encoded" in vars(self) or self.images or self.files or len(self.calls) > _MANY_CALLS:
            return True
        size = len(self.stdout) + len(self.stderr) + sum(len(call.encoded_arguments) for call in self.calls)
        return size + (len(self.error.message) + len(self.error.traceback) if self.error else 0) > LARGE

    @property
    def ok(self) -> bool:
        """Whether the script ran to its end, with no error and within its limits."""
        return self.status == "ok"

    @cached_property
    def record(self) -> "Ledger":
        """The ledger before it is made into text."""
        from codemode.runtime.result.ledger import Ledger, digest

        is_paused = self.status == "paused"
        return Ledger(
            self.language, digest(self.script), is_paused, self.calls, self.unused_calls, self.run_id
        )

    @cached_property
    def ledger(self) -> str:
        """Text from which any process can `resume` this run. It holds the calls' arguments and results."""
        return self.record.text()

    @cached_property
    def text(self) -> str:
        """The result as a model should read it, within `Limits.output_tokens`."""
        from codemode.runtime.rendering import render

        return render(self)

    def to_dict(self) -> dict[str, Any]:
        """As standard JSON data."""
        return self._outline(
            encoding.plain(self.value),
            self.stdout,
            self.stderr,
            [call.to_dict() for call in self.calls],
            [image.base64 for image in self.images],
            {name: b64encode(data).decode() for name, data in self.files.items()},
        )

    def to_json(self, **extra: str) -> Pieces:
        """`to_dict()` as UTF-8 JSON, in pieces that each take little time and memory to make.

        Each of `extra` is one more member.
        """
        if not self.is_large:
            return iter((msgspec.json.encode(self.to_dict() | extra),))
        value = self.held("value")
        outline = self._outline(
            pieces.cut(value.plain) if isinstance(value, Encoded) else encoding.plain(value),
            pieces.quote(self.held("stdout")),
            pieces.quote(self.held("stderr")),
            [call.outline() for call in self.calls],
            [pieces.quote(image.base64_pieces()) for image in self.images],
            {name: pieces.quote(pieces.base64(data)) for name, data in self.files.items()},
        )
        return pieces.dump(outline | {name: pieces.quote(text) for name, text in extra.items()})

    def _outline(
        self, value: Any, stdout: Any, stderr: Any, calls: Any, images: list[Any], files: Any
    ) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "status": self.status,
            "value": value,
            "stdout": stdout,
            "stderr": stderr,
            "error": self.error and asdict(self.error),
            "limit": self.limit,
            "calls": calls,
            **({"pending": [call.to_dict() for call in self.pending]} if self.pending else {}),
            "images": [
                {"mime_type": image.mime_type, "data": data}
                for image, data in zip(self.images, images, strict=True)
            ],
            "files": files,
            "files_left_out": self.files_left_out,
            "exit_code": self.exit_code,
            "refused_hosts": self.refused_hosts,
            "usage": {name: getattr(self.usage, name) for name in Usage.__slots__},
            "isolation": {"backend": self.isolation.backend, "layers": list(self.isolation.layers)},
            "text": self.text,
        }


@dataclass(frozen=True, slots=True)
class Output:
    """The event that a script has printed `text` to `stream`. `data` is the same as bytes."""

    type: ClassVar[str] = "output"
    stream: Literal["stdout", "stderr"]
    text: str
    data: bytes = field(default=b"", repr=False, compare=False)
    """The bytes that `text` was decoded from."""


@dataclass(frozen=True, slots=True)
class CallStarted:
    """The event that a script has asked for `call`, which may yet be refused."""

    type: ClassVar[str] = "call_started"
    call: Call


@dataclass(frozen=True, slots=True)
class CallEnded:
    """The event that `call` has its outcome, which its `status` gives."""

    type: ClassVar[str] = "call_ended"
    call: Call


@dataclass(frozen=True, slots=True)
class CallProgress:
    """An MCP server's report on `call`: the `progress` made of a `total`, if known, and a `message`."""

    type: ClassVar[str] = "call_progress"
    call: Call
    progress: float
    total: float | None
    message: str | None


Event = Output | CallStarted | CallProgress | CallEnded
