"""Runs a command to its end, awaited or blocking."""

import contextvars
import os
import shlex
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from subprocess import PIPE, STDOUT
from typing import IO, TypedDict, Unpack

from sandbox.backends.base import Backend, Job
from sandbox.capture import HeadAndTail, Stream, pump
from sandbox.errors import SandboxUnavailable, StartError
from sandbox.feed import Feed, Stdin, source_of, stdin_for
from sandbox.futures import resolved
from sandbox.launcher import checked_arguments, launch, prepare
from sandbox.limits import Limits
from sandbox.policy import Policy, StrPath
from sandbox.process import TERMINAL, Exit, Process

_HINTED_BYTES = 4096
_GIT_DELETIONS = (b"deleted: ", b" D ", b" delete mode ", b"+++ /dev/null")


@dataclass(frozen=True, kw_only=True)
class Completed(Exit):
    """How a command ended, as in `Exit`, with what it printed to `stdout` and `stderr`.

    `truncated` counts the bytes that were cut from those, and `backend` names the sandbox that ran it.
    `refused_hosts` and `hint` say what the policy refused.
    """

    stdout: bytes
    stderr: bytes
    truncated: int
    """Bytes cut from the middle of the two streams. A notice stands in their place."""
    backend: str
    refused_hosts: tuple[str, ...] = ()
    """Each `host:port` that the policy's allow list refused, and at most 100 of them."""
    hint: str | None
    """Lines on what the policy refused and how to grant it, and on new files that the host may run."""
    unmatched: tuple[tuple[str, str], ...] = ()
    """The policy's entries that matched nothing, such as `("hide", ".evn")`."""


class Options(TypedDict, total=False):
    policy: StrPath | Policy
    backend: str | Backend
    cwd: StrPath | None
    env: Mapping[str, str] | None
    stdin: Stdin
    """Data, or an open file or descriptor."""
    stderr: int
    """`STDOUT` sends it into stdout, so that the order of the two is kept."""
    terminal: bool
    """If `stdin` is a terminal, gives the command one of its own, for its stdin and its stdout."""
    timeout: float | None
    """Short for `limits=Limits(timeout=...)`."""
    limits: Limits
    keep: int
    """The most bytes of each stream to return: its head and its tail."""
    on_output: Callable[[Stream, bytes], object] | None
    """Gets each piece as it arrives. `run` calls it on another thread."""
    log: StrPath | None
    """A file to which the command line, and then its output, are appended."""


def run_sync(command: Sequence[StrPath], **options: Unpack[Options]) -> Completed:
    """Runs `command`, a list of a program and its arguments, in a sandbox, and waits for its whole tree.

    These `options` confine it. `policy` is a profile's name, a TOML file or a `Policy`, and is "read-only"
    unless given. `backend` names the kind of sandbox. `limits` bound the tree, and `timeout` sets that one
    limit, in seconds.

    `cwd` is its working directory, and `env` adds variables. `stdin` is bytes, text, an open file or a
    descriptor. With `terminal`, a terminal there gives the command one of its own.

    `stderr=STDOUT` joins the two streams. At most `keep` bytes of each are returned, from its head and its
    tail. `on_output(stream, data)` gets each piece as it arrives, and `log` is a file to append them to.

    Raises StartError if the program cannot start, and SandboxUnavailable if nothing can enforce the policy.
    """
    _check_names(options)
    return _Run(command, **options).complete()


async def run(command: Sequence[StrPath], **options: Unpack[Options]) -> Completed:
    """`run_sync` for trio and asyncio, with the same `command` and `options`. Cancelling kills the tree."""
    import anyio

    _check_names(options)
    job, outcome = _Run(command, **options), Future[Completed]()

    def work() -> None:
        try:
            outcome.set_result(job.complete())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(
        target=contextvars.copy_context().run, args=(work,), name="sandbox-io", daemon=True
    ).start()
    try:
        return await resolved(outcome)
    except BaseException:
        job.cancel()  # before any await: asyncio's cancellation can break through a shield
        with anyio.CancelScope(shield=True):
            await resolved(job.gone)
        raise


def _check_names(options: Options) -> None:
    for name in sorted(options.keys() - Options.__optional_keys__):
        if name in ("read", "write", "hide", "protect", "network", "allow"):
            key = "network" if name == "allow" else name
            raise TypeError(
                f"{name!r} belongs to the policy, so use Policy.grant: "
                f"policy=sandbox.Policy.load('read-only').grant({key}=[...])"
            )
        raise TypeError(f"there is no option {name!r}; the options are {', '.join(Options.__annotations__)}")


@dataclass(eq=False, repr=False)
class _Run:
    """One command, from its options to its `Completed`."""

    command: Sequence[StrPath]
    policy: StrPath | Policy = "read-only"
    backend: str | Backend = "auto"
    cwd: StrPath | None = None
    env: Mapping[str, str] | None = None
    stdin: Stdin = None
    stderr: int = PIPE
    terminal: bool = False
    timeout: float | None = None
    limits: Limits = field(default_factory=Limits)
    keep: int = 8 << 20
    on_output: Callable[[Stream, bytes], object] | None = None
    log: StrPath | None = None

    def __post_init__(self) -> None:
        if type(self.keep) is not int or self.keep < 0:
            raise ValueError(f"keep must be a number of bytes, not {self.keep!r}")
        if self.stderr not in (PIPE, STDOUT):
            raise ValueError(f"stderr must be sandbox.PIPE or sandbox.STDOUT, not {self.stderr!r}")
        if not isinstance(self.limits, Limits):
            raise TypeError(f"limits must be a sandbox.Limits, not {self.limits!r}")
        if self.timeout is not None:
            self.limits = replace(self.limits, timeout=self.timeout)
        self.gone = Future[None]()
        self._process: Process | None = None
        self._cancelled = False
        self._printed = 0

    def cancel(self) -> None:
        self._cancelled = True
        if self._process:
            self._process.kill()

    def complete(self) -> Completed:
        size = int(min(self.keep, self.limits.output or self.keep))
        kept: dict[Stream, HeadAndTail] = {"stdout": HeadAndTail(size), "stderr": HeadAndTail(size)}
        with ExitStack() as stack:
            stack.callback(self.gone.set_result, None)
            arguments, policy = checked_arguments(self.command), Policy.load(self.policy)
            source = source_of(self.stdin)
            log = stack.enter_context(_open_log(self.log, arguments)) if self.log else None
            backend, job = prepare(
                arguments, policy, self.backend, self.cwd, self.env or {}, inherit_env=True
            )
            process, feed = self._at_terminal(backend, job, source, stack) or self._on_pipes(
                backend, job, source, stack
            )
            self._process = process
            if self._cancelled:
                process.kill()

            def deliver(stream: Stream, data: bytes) -> None:
                earlier, self._printed = self._printed, self._printed + len(data)
                if self._overflowed():
                    process.kill("output")  # that takes a moment, in which it may print on
                    if not (data := data[: max(0, int(self.limits.output or 0) - earlier)]):
                        return
                kept[stream].add(data)
                if log:
                    log.write(data)
                    log.flush()
                if self.on_output and not self._cancelled:
                    self.on_output(stream, data)

            pump(process, feed, deliver)
            exit = process.exited.result()
        stdout, stderr = bytes(kept["stdout"]), bytes(kept["stderr"])
        if exit.error:
            said = (stdout if self.stderr == STDOUT else stderr).decode(errors="replace").strip()
            raise StartError(f"cannot start {arguments[0]!r}: {exit.error}" + (f": {said!r}" if said else ""))
        if self._overflowed() and not exit.limit:  # it finished before the kill arrived
            exit = replace(exit, status="limit", limit="output")
        refused = tuple(process.take_refused_hosts())
        return Completed(
            **vars(exit),
            stdout=stdout,
            stderr=stderr,
            truncated=sum(each.cut for each in kept.values()),
            backend=process.backend.name,
            refused_hosts=refused,
            unmatched=job.layout.unmatched,
            hint=_hint(policy, backend, job, exit, refused, self.cwd, stdout, stderr)
            if backend.layers
            else None,
        )

    def _on_pipes(
        self, backend: Backend, job: Job, source: bytes | int, stack: ExitStack
    ) -> tuple[Process, Feed]:
        stdin, feed = stack.enter_context(stdin_for(source))
        return stack.enter_context(launch(backend, job, (stdin, PIPE, self.stderr), self.limits)), feed

    def _at_terminal(
        self, backend: Backend, job: Job, source: bytes | int, stack: ExitStack
    ) -> tuple[Process, Feed] | None:
        if not (self.terminal and isinstance(source, int) and os.isatty(source)):
            return None
        from sandbox import terminal

        if not terminal.is_in_foreground(source):
            return None
        columns, rows = os.get_terminal_size(source)
        try:
            process = launch(backend, job, (TERMINAL, TERMINAL, self.stderr), self.limits, (rows, columns))
        except SandboxUnavailable:  # Pipes give it less, never more.
            return None
        stack.enter_context(process)
        assert process.terminal
        return process, stack.enter_context(terminal.joined(source, process.terminal))

    def _overflowed(self) -> bool:
        return self.limits.output is not None and self._printed > self.limits.output


def _hint(
    policy: Policy,
    backend: Backend,
    job: Job,
    exit: Exit,
    refused: Sequence[str],
    cwd: StrPath | None,
    *streams: bytes,
) -> str | None:
    from sandbox.protections import appeared

    lines, failed = [], exit.exit_code and not exit.limit
    ends = b"\n".join(stream[-_HINTED_BYTES:] for stream in streams)
    is_partial = job.layout.repository or policy.hide
    if failed or (is_partial and (any(sign in ends for sign in _GIT_DELETIONS))):
        from sandbox import hints  # only here, so that commands start without it

        output, folder = os.fsdecode(ends), None
        with suppress(FileNotFoundError):  # Our own folder may have been removed.
            folder = os.path.abspath(cwd or ".")
        lines += hints.denials(policy, backend, job, refused, output, folder) if failed else []
        lines += hints.partial_view(job.layout, output)
    if new := appeared(job.layout):
        names = ", ".join(map(repr, new[:10])) + (f" and {len(new) - 10} more" if new[10:] else "")
        lines.append(
            f"new since the command started, and acted on by programs outside, so review first: {names}"
        )
    return "\n".join(lines) or None


def _open_log(path: StrPath, arguments: list[str]) -> IO[bytes]:
    # An earlier command may have left a link or a named pipe under this name.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    if os.path.islink(path):
        raise ValueError(f"the log {os.fspath(path)!r} is a symbolic link: name the file itself")
    log = open(os.open(path, flags, 0o600), "ab")  # noqa: SIM115
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shlex.join(arguments))
    log.write(f"$ {line}\n".encode())
    log.flush()
    return log
