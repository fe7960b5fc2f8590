"""The audit log: each run, call, decision and outcome, as JSON lines."""

import hashlib
import json
import os
import re
import secrets
import stat
import weakref
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import sandbox
from codemode.runtime.files import stdin
from codemode.runtime.files.content import size_of
from codemode.runtime.limits import MAX_SCRIPT_BYTES
from codemode.runtime.observers import Handler, Observer, Subject, status_of
from codemode.runtime.result import Call, Result
from codemode.tools import pieces

FORMAT_VERSION = 1
_OWNER_ONLY = 0o600
_NOT_ASCII = re.compile(r"[^\x00-\x7e]+")
_BLANKS = str.maketrans("\t\r", "  ")  # A worker may put these between values.
_DECISIONS = {"denied": "denied", "pending": "paused", "error": "invalid"}


class AuditLog:
    """Opened anew for each record, which is one append. So threads, forks and rotation need no lock."""

    def __init__(self, path: str | os.PathLike[str], policy: sandbox.Policy) -> None:
        self.path = Path(path).expanduser().absolute()
        self.check_hidden_under(policy)
        self._sessions: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
        self.append(b"")

    def check_hidden_under(self, policy: sandbox.Policy) -> None:
        """Raises ValueError if a sandbox with this policy could read or change the log."""
        for folder in (*policy.write, *(["."] if policy.working_directory == "write" else [])):
            granted = Path(folder).resolve()
            if any(path.resolve().is_relative_to(granted) for path in (self.path, *self.path.parents)):
                raise ValueError(
                    f"scripts may write to {granted}, so they could alter the audit log {self.path}; "
                    "keep the log somewhere else"
                )
        for folder in (*policy.read, *(["."] if policy.working_directory == "read" else [])):
            if self.path.resolve().is_relative_to(granted := Path(folder).resolve()):
                raise ValueError(
                    f"scripts may read {granted}, so they could read other runs in the audit log "
                    f"{self.path}; keep the log somewhere else"
                )

    def __call__(self, subject: Subject) -> Observer:
        session = (
            self._sessions.setdefault(subject.session, secrets.token_hex(16)) if subject.session else None
        )
        return _Entries(self, subject, session)

    def write(self, event: str, run: str, **fields: Any) -> None:
        # It is all ASCII, so it is safe to show in a terminal.
        self.append(f"{json.dumps(_record(event, run, **fields))}\n".encode())

    def append(self, line: pieces.Bytes) -> None:
        try:
            fd = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, _OWNER_ONLY)
            try:
                _append(fd, line)
            finally:
                os.close(fd)
        except OSError as error:
            raise OSError(
                f"cannot write the audit log {self.path}: {error.strerror or error}. "
                "Nothing runs until it can be written"
            ) from error


def _record(event: str, run: str, **fields: Any) -> dict[str, Any]:
    time = datetime.now(UTC).isoformat(timespec="microseconds")
    return {"version": FORMAT_VERSION, "time": time, "event": event, "run": run, **fields}


def _append(fd: int, line: pieces.Bytes) -> None:
    mode = os.fstat(fd).st_mode
    if stat.S_ISREG(mode) and stat.S_IMODE(mode) != _OWNER_ONLY:
        os.fchmod(fd, _OWNER_ONLY)
    if (written := os.write(fd, line)) < len(line):
        if (end := os.lseek(fd, 0, os.SEEK_CUR)) == os.fstat(fd).st_size:
            os.ftruncate(fd, end - written)  # half a line would spoil the next record too
        raise OSError("there is no room for a whole record")


class _Entries(Observer):
    def __init__(self, log: AuditLog, subject: Subject, session: str | None) -> None:
        self._log, self._run = log, secrets.token_hex(16)
        self._is_on_record: dict[Call, bool] = {}  # for each call under way
        self._write(
            "run_started",
            pid=os.getpid(),
            session=session,
            language=subject.language,
            script=subject.script[:MAX_SCRIPT_BYTES],
            inputs_sha256=hashlib.sha256(subject.inputs).hexdigest() if subject.inputs else None,
            files={name: size_of(content) for name, content in (subject.files or {}).items()},
            stdin=None if subject.stdin is None else {"size": stdin.size_of(subject.stdin)},
            policy=vars(subject.policy),
            isolation=vars(subject.isolation),
            limits=subject.limits and asdict(subject.limits),
        )

    def call_asked(self, call: Call) -> None:
        self._is_on_record[call] = False

    def call_allowed(self, call: Call, handler: Handler, was_approved: bool) -> Handler:
        self._write_call(call, "approved" if was_approved else "allowed")
        self._is_on_record[call] = True
        return handler

    def call_ended(self, call: Call) -> None:
        self._end_call(call, "replayed" if call.was_replayed else _DECISIONS.get(call.status))

    def run_ended(self, outcome: Result | BaseException) -> None:
        for call in list(self._is_on_record):
            self._end_call(call, "undecided")
        if isinstance(outcome, Result):
            failure = outcome.error
            error = failure and {"type": failure.type, "message": failure.message, "line": failure.line}
            details = {"error": error, "limit": outcome.limit, "usage": asdict(outcome.usage)}
            files = {name: len(data) for name, data in outcome.files.items()}
        else:
            error = {"type": type(outcome).__name__, "message": str(outcome), "line": None}
            details = {"error": error, "limit": None, "usage": None}
            files = {}
        self._write("run_ended", status=status_of(outcome), files=files, **details)

    def _end_call(self, call: Call, decision: str | None) -> None:
        if not self._is_on_record.pop(call, True):
            self._write_call(call, decision)
        self._write(
            "call_ended", call=call.id, status=call.status, took_effect=call.took_effect, error=call.error
        )

    def _write_call(self, call: Call, decision: str | None) -> None:
        if len(call.encoded_arguments) > pieces.LARGE:
            outline = _record("call", self._run, call=call.id, tool=call.tool, decision=decision)
            line = bytearray(json.dumps(outline)[:-1].encode() + b', "arguments": ')
            for text in pieces.decode(call.outline()["arguments"]):
                line += (
                    _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text).translate(_BLANKS).encode()
                )
            line += b"}\n"
            self._log.append(line)
            return
        arguments = call.to_dict()["arguments"]
        self._write("call", call=call.id, tool=call.tool, arguments=arguments, decision=decision)

    def _write(self, event: str, **fields: Any) -> None:
        self._log.write(event, self._run, **fields)
