"""What an adapter remembers between scripts: sessions, and the ledgers of failed runs."""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping

from codemode.facade import CodeMode
from codemode.runtime.files.content import Content

MAX_SESSIONS = 64
MAX_LEDGERS = 1024
_LEDGER_CHARACTERS = 2**28  # in all


class Conversation:
    """One session, and the files that it has been given."""

    def __init__(self, mode: CodeMode) -> None:
        self.session = mode.session()
        self.step: Hashable = None
        """The model's turn that its latest script came from."""
        self.is_new = True
        self.files: dict[str, Content] = {}

    def reset(self) -> None:
        self.session.reset()
        self.is_new, self.files = True, {}

    def lacking(self, files: Mapping[str, Content]) -> dict[str, Content]:
        """To give a file again would undo what scripts have done to it."""
        return {name: content for name, content in files.items() if self.files.get(name) != content}


class Conversations:
    """The latest few. A session that is dropped ends once no script is using it."""

    def __init__(self, mode: CodeMode) -> None:
        self._mode, self._lock = mode, threading.Lock()
        self._open: OrderedDict[Hashable, Conversation] = OrderedDict()

    def __getitem__(self, key: Hashable) -> Conversation:
        with self._lock:
            found = self._open[key] = self._open.get(key) or Conversation(self._mode)
            self._open.move_to_end(key)
            if len(self._open) > MAX_SESSIONS:
                self._open.popitem(last=False)
            return found


class Ledgers:
    """Those of the latest failed scripts. All of an agent's users share this, so an id cannot be guessed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[str, str] = OrderedDict()

    def keep(self, ledger: str, resume_id: str | None = None) -> str:
        resume_id = resume_id or f"r{secrets.token_hex(8)}"
        with self._lock:
            self._kept[resume_id] = ledger
            size = sum(map(len, self._kept.values()))
            while len(self._kept) > MAX_LEDGERS or (size > _LEDGER_CHARACTERS and len(self._kept) > 1):
                size -= len(self._kept.popitem(last=False)[1])
        return resume_id

    def take(self, resume_id: str) -> str | None:
        """Removes it: once its script has run again, it no longer tells all that was done."""
        with self._lock:
            return self._kept.pop(resume_id, None)
