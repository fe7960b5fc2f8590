"""The host's half of a script's helpers. Every argument comes from a hostile worker."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from codemode.runtime.calls.replies import MAX_IMAGES, Replies, Reply
from codemode.runtime.limits import MIB
from codemode.runtime.rendering import body_of
from codemode.runtime.request import Request
from codemode.runtime.workers.protocol import Helper, ProtocolError
from codemode.tools import encoding
from codemode.tools.images import Image
from codemode.tools.tool import Tool

MAX_STORED_VALUE = 256 * 1024
MAX_STORE = MIB
MAX_SEARCH_RESULTS = 50
_MAX_QUESTION_BYTES = 64 * MIB
_QUESTION_OVERHEAD = 1024


class Helpers:
    def __init__(self, request: Request, language: str, replies: Replies) -> None:
        self.questions: deque[Helper] = deque()
        self.store = dict(request.session.store) if request.session else {}
        """A copy, which the session takes only if the run succeeds."""
        self._store_size: int | None = None
        self._question_bytes = 0
        self._catalogue, self._session, self._language = request.catalogue, request.session, language
        self._replies = replies

    def queue(self, question: Helper) -> None:
        self._question_bytes += len(question.args) + _QUESTION_OVERHEAD
        if self._question_bytes > _MAX_QUESTION_BYTES:
            raise ProtocolError("a flood of requests without reading the replies")
        self.questions.append(question)

    def answer_one(self) -> Iterator[object] | None:
        """Gives the steps that are left, if the answer takes long to make."""
        question = self.questions.popleft()
        self._question_bytes -= len(question.args) + _QUESTION_OVERHEAD
        if question.name == "show":
            return self._show(question)
        try:
            if question.name not in _HELPERS:
                raise LookupError(f"there is no helper named {question.name!r}")
            self._replies.send_value(question.id, _HELPERS[question.name](self, *question.arguments()))
        except (TypeError, ValueError, LookupError) as error:
            self._replies.send_error(question.id, error)
        return None

    def _image(self, source: Any) -> None:
        for image in Image.all_in(source):
            if not self._replies.show(image):
                raise ValueError(f"a run can show at most {MAX_IMAGES} images")

    def _store(self, key: Any, value: Any) -> None:
        encoded = b"" if value is None else encoding.encode(value)
        if len(encoded) > MAX_STORED_VALUE:
            raise ValueError(
                f"a stored value is at most 256 KiB, and this is {len(encoded):,} bytes; store less"
            )
        if self._store_size is None:
            self._store_size = sum(len(name) + len(kept) for name, kept in self.store.items())
        old = self.store.get(_text(key, "a key"), b"")
        size = self._store_size + len(encoded) - len(old) + len(key) * (bool(encoded) - bool(old))
        if size > MAX_STORE:
            raise ValueError("the store holds at most 1 MiB; remove a key by storing None under it")
        self._store_size = size
        if encoded:
            self.store[key] = encoded
        else:
            self.store.pop(key, None)

    def _load(self, key: Any) -> Any:
        return encoding.decode(self.store.get(_text(key, "a key"), b"null"))

    def _last_output(self) -> str:
        if not (self._session and self._session.last_cut):
            raise LookupError("no earlier result of this session was cut")
        return body_of(self._session.last_cut)

    def _show(self, question: Helper) -> Iterator[object]:
        self._replies.send(question.id, Reply((yield from question.show())))

    def _all_tools(self) -> list[dict[str, str]]:
        return [{"name": tool.name, "description": tool.description} for tool in self._catalogue]

    def _describe_tool(self, name: Any) -> str:
        """A tool's declaration, or those of a whole server after its own instructions."""
        catalogue, name = self._catalogue, _text(name, "a tool's name").removeprefix("tools.")
        if (tool := catalogue.get(name)) and not catalogue.hides(tool):
            return self._declare(tool)
        if not (catalogue.knows(name) and (members := catalogue.group(name))):
            raise LookupError(catalogue.miss(name))
        said = (
            text
            for server, text in catalogue.instructions.items()
            if members[0].name.startswith(f"{server}.")
        )
        return "\n\n".join([*said, *map(self._declare, members)])

    def _search_tools(self, query: Any, limit: Any = 8) -> list[dict[str, str]]:
        if not isinstance(limit, int):
            raise TypeError("the limit must be a whole number")
        found = self._catalogue.index.search(_text(query, "the query"), min(limit, MAX_SEARCH_RESULTS))
        return [{"name": tool.name, "declaration": self._declare(tool)} for tool in found]

    def _declare(self, tool: Tool) -> str:
        from codemode.tools.declarations import declare

        return declare(tool, self._catalogue.spelling(tool), self._language)

    def _names(self, group: Any) -> list[str]:
        prefix = f"{group}." if _text(group, "a group") else ""
        names = (tool.name.removeprefix(prefix) for tool in self._catalogue if tool.name.startswith(prefix))
        return sorted({name.partition(".")[0] for name in names})

    def _find(self, path: Any) -> str | None:
        """What is wrong with `tools.<path>`, if anything."""
        return None if self._catalogue.knows(_text(path, "a tool's name")) else self._catalogue.miss(path)

    def _check(self, uses: Any) -> dict[str, Any] | None:
        """The first call, among those that a script is sure to reach, that could only fail."""
        for path, keywords, line in uses:
            if not (tool := self._catalogue.get(_text(path, "a tool's name"))):
                return {"type": "AttributeError", "message": self._catalogue.miss(path), "line": line}
            try:
                if not self._catalogue.hides(tool):
                    tool.parameters.check_names(keywords)
            except TypeError as error:
                return {"type": "TypeError", "message": str(error), "line": line}
        return None


_HELPERS: dict[str, Callable[..., Any]] = {
    "image": Helpers._image,
    "store": Helpers._store,
    "load": Helpers._load,
    "last_output": Helpers._last_output,
    "all_tools": Helpers._all_tools,
    "describe_tool": Helpers._describe_tool,
    "search_tools": Helpers._search_tools,
    "names": Helpers._names,
    "find": Helpers._find,
    "check": Helpers._check,
}


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    return value
