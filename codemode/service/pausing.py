"""What HTTP and MCP share to let a client resume a run: the seal on its ledger, and its user's answers."""

import hashlib
import logging
import os
import secrets
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import anyio.to_thread
import msgspec
from mcp.server.request_state import AESGCMRequestStateCodec, InvalidRequestState

from codemode import BadLedger, Call, Pause, Refused, SessionLost, SessionPaused
from codemode.runtime.files.content import BadInput
from codemode.tools.gate import Gate
from sandbox.paths import state_folder

KEY_VARIABLE = "CODEMODE_LEDGER_KEY"
_LEAST_KEY = 32
_NOT_LASTING = "paused scripts will not outlast this process"
_log = logging.getLogger("codemode")
T = TypeVar("T", bound=msgspec.Struct)
Key = str | Callable[[], str]
"""A secret, or a function that gives it when it is first needed."""


class AlreadyResumed(BadLedger):
    pass


def checked_key(key: object, spelling: str) -> str:
    """`key` without the space around it. Raises ValueError if it is short enough to guess."""
    if not (isinstance(key, str) and len(key := key.strip()) >= _LEAST_KEY):
        raise ValueError(
            f"{spelling} must have {_LEAST_KEY} characters or more; `openssl rand -hex 32` makes one"
        )
    return key


def key_from_environment() -> str | None:
    key = os.environ.pop(KEY_VARIABLE, None)  # so that no program that a tool starts inherits it
    return None if key is None else checked_key(key, KEY_VARIABLE)


def stored_key(folder: Path) -> str:
    """The key in `folder`, which the first process to need one makes."""
    path, key = folder / "ledger.key", secrets.token_hex(32)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder) as file, suppress(FileExistsError):
            print(key, file=file, flush=True)
            os.link(file.name, path)  # The file appears whole, and only for the first of two processes.
        return checked_key(path.read_text("utf-8-sig"), str(path))
    except (OSError, ValueError) as error:  # The script is half done, and this process can still finish it.
        _log.warning("%s: %s", _NOT_LASTING, error)
        return key


class Spent:
    """The sealed ledgers that have been resumed.

    Each is an empty file in the state folder, so that it is known after a restart, and to other servers.
    """

    def __init__(self) -> None:
        self._folder, self._here = Path(state_folder(), "resumed"), set[str]()
        try:
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
            self.is_lasting = True
        except OSError as error:
            _log.warning("%s: %s. Set XDG_STATE_HOME to a folder that can be written", _NOT_LASTING, error)
            self.is_lasting = False

    def add(self, mark: str) -> bool:
        """False if it was there already. Of several processes that add one at once, only one gets True."""
        if not self.is_lasting:
            is_new = mark not in self._here
            self._here.add(mark)
            return is_new
        try:
            (self._folder / mark).touch(0o600, exist_ok=False)
        except FileExistsError:
            return False
        return True

    def remove(self, mark: str) -> None:
        self._here.discard(mark)
        if self.is_lasting:
            (self._folder / mark).unlink(missing_ok=True)


class Seal(Generic[T]):
    """Encrypts a `kind` of struct, so that the client that carries it can neither read nor change it."""

    def __init__(self, key: Key, kind: type[T], purpose: str) -> None:
        self._key, self._kind, self._purpose = key, kind, purpose
        self._lock = threading.Lock()  # Two threads must not each make a key.

    @cached_property
    def _spent(self) -> Spent:
        return Spent()

    def _codec(self) -> AESGCMRequestStateCodec:
        with self._lock:
            return self._only_codec

    @cached_property
    def _only_codec(self) -> AESGCMRequestStateCodec:
        if not self._spent.is_lasting:  # No other process could tell that a ledger had been resumed here.
            return AESGCMRequestStateCodec([secrets.token_bytes(32)])
        # The secret may be a token that a person chose, so each guess at it must be costly.
        secret = (self._key if isinstance(self._key, str) else self._key()).encode(errors="surrogatepass")
        salt = f"codemode ledger 1 {self._purpose}".encode()
        return AESGCMRequestStateCodec([hashlib.scrypt(secret, salt=salt, n=2**14, r=8, p=1)])

    async def close(self, make: Callable[[], T]) -> str:
        def close() -> str:
            return self._codec().seal(zlib.compress(msgspec.json.encode(make()), 1))

        return await anyio.to_thread.run_sync(close)

    async def open(self, sealed: str) -> T:
        def open() -> T:
            return msgspec.json.decode(zlib.decompress(self._codec().unseal(sealed)), type=self._kind)

        try:
            return await anyio.to_thread.run_sync(open)
        except (InvalidRequestState, ValueError, zlib.error):
            raise BadLedger(
                "this ledger is damaged, or a server with another key sealed it. Send it back unchanged, to "
                "a server with the same key. Nothing was run"
            ) from None

    @contextmanager
    def spending(self, sealed: str) -> Iterator[None]:
        """Around the run that resumes `sealed`. To resume it again would repeat that run's calls."""
        mark = hashlib.sha256(sealed.encode()).hexdigest()  # Only one spelling of it opens.
        if not self._spent.add(mark):
            raise AlreadyResumed(
                "this ledger has already been resumed, and the calls of that run stand. Go on from the "
                "ledger of its result. Nothing more was run"
            )
        try:
            yield
        except (BadLedger, BadInput, SessionLost, SessionPaused):  # These come before anything runs.
            self._spent.remove(mark)
            raise


@dataclass
class Answers:
    """The approver of a run whose client speaks for a person."""

    gate: Gate
    given: Mapping[str, bool]
    """By `Call.pause_id`."""
    may_pause: bool
    """Whether the client can be asked. If not, a call that needs it is refused."""
    asks_unprompted: bool = False
    """Whether, with no `ask` patterns, it is asked about every tool that is not read-only."""

    async def approve(self, call: Call) -> bool:
        if call.pause_id and call.pause_id in self.given:
            return self.given[call.pause_id]
        if not call.pause_id and (self.gate.approvers or not (self.gate.ask or self.asks_unprompted)):
            return True  # It is not the client's to decide.
        if self.may_pause:
            raise Pause
        raise Refused(f"a call to {call.tool} needs approval, and there is nobody to ask")
