"""Makes a script's calls as the agent would: through a ToolNode, with its state and middleware."""

import copy
import inspect
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import partial, wraps
from typing import Any
from uuid import uuid4

from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode

from codemode.integrations.langchain.internals import Runtime, acts_on_calls, writing_to
from codemode.tools.arguments import Arguments

Middleware = AgentMiddleware[Any, Any, Any]
_caller: ContextVar["Calls"] = ContextVar("caller")
_seen: ContextVar[dict[str, Any]] = ContextVar("seen")
"""The `value` that the tool being called returned, and the `content` of the message that was made of it."""


class UnsuitableTool(TypeError):
    """It needs something of the graph that it cannot have inside a script."""


class Withheld(RuntimeError):
    """Middleware answered a call with an error, and did not let it reach its tool."""


def node_for(tools: Iterable[BaseTool]) -> ToolNode:
    """One node serves every script, since making it takes long. Each call finds its script's `Calls`."""
    return ToolNode(
        [*map(_watched, tools)],
        handle_tool_errors=False,
        wrap_tool_call=lambda *call: _caller.get().guard("wrap_tool_call", *call),
        awrap_tool_call=lambda *call: _caller.get().guard("awrap_tool_call", *call),
    )


class Calls:
    """Those of one script. `node` comes from `node_for`, and `guards` from `guards_among`."""

    def __init__(self, node: ToolNode, guards: list[Middleware], runtime: Runtime | None) -> None:
        self._node, self._guards, self._runtime = node, guards, runtime
        self._context = copy_context()
        self._artifacts: dict[object, dict[str, Any]] = {}

    def take_artifacts(self) -> list[dict[str, Any]]:
        """The `tool` and the `artifact` of each call that has given one since this was last asked."""
        taken = (self._artifacts.pop(key, None) for key in list(self._artifacts))  # Steps run side by side.
        return [one for one in taken if one]

    def write(self, chunk: Any) -> None:
        """To the agent's own custom stream. From the subgraph, only `subgraphs=True` would show it."""
        if self._runtime:
            self._context.copy().run(self._runtime.stream_writer, chunk)

    def make(self, name: str, arguments: Arguments) -> Any:
        return self._value(name, self._node.invoke(self._request(name, arguments), writing_to(self.write)))

    async def make_async(self, name: str, arguments: Arguments) -> Any:
        return self._value(
            name, await self._node.ainvoke(self._request(name, arguments), writing_to(self.write))
        )

    def _request(self, name: str, arguments: Arguments) -> list[Any]:
        _seen.set({})  # Each call has a context of its own.
        _caller.set(self)
        return [{"type": "tool_call", "name": name, "args": arguments, "id": uuid4().hex}]

    def _value(self, name: str, output: Any) -> Any:
        if not isinstance(output, dict):
            raise UnsuitableTool(f"{name} returns a Command; give it to the agent, not to codemode_tool")
        message, seen = output["messages"][-1], _seen.get()
        if message.artifact is not None:
            self._artifacts[object()] = {"tool": name, "artifact": message.artifact}
        if message.status == "error":
            raise (RuntimeError if "began" in seen else Withheld)(message.text)
        # What middleware has rewritten, perhaps to hide something, must not arrive in its first form.
        return seen["value"] if "value" in seen and seen["content"] == message.content else message.content

    def guard(self, hook: str, request: Any, handler: Callable[[Any], Any]) -> Any:
        if outer := self._runtime:  # tools expect the agent's state, not the script's subgraph's
            own = request.runtime
            runtime = replace(
                outer, config=own.config, tool_call_id=own.tool_call_id, stream_writer=self.write
            )
            request = replace(request, state=outer.state, runtime=runtime)
        for guard in reversed(self._guards):
            handler = partial(
                lambda wrap, inner, request: wrap(request, inner), getattr(guard, hook), handler
            )
        return handler(request)


def _watched(tool: BaseTool) -> BaseTool:
    """A copy that tells what it returned, since its message holds only text."""

    def note(key: str, output: Any) -> Any:
        is_pair = key == "value" and tool.response_format == "content_and_artifact"
        value = output[0] if is_pair and isinstance(output, tuple) else output
        _seen.get()[key] = copy.deepcopy(value.content) if isinstance(value, ToolMessage) else value
        return output

    def watch(key: str, method: Callable[..., Any]) -> Callable[..., Any]:
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            _seen.get()["began"] = True
            return note(key, await method(*args, **kwargs))

        def called(*args: Any, **kwargs: Any) -> Any:
            _seen.get()["began"] = True
            return note(key, method(*args, **kwargs))

        return wraps(method)(awaited if inspect.iscoroutinefunction(method) else called)

    methods = {"run": "content", "arun": "content", "_run": "value", "_arun": "value"}
    twin = tool.model_copy()
    for name, key in methods.items():
        object.__setattr__(twin, name, watch(key, getattr(twin if key == "content" else tool, name)))
    return twin


def guards_among(middleware: Iterable[Middleware]) -> list[Middleware]:
    """Those that wrap tool calls. Raises ValueError for one whose guard a script would slip past."""
    adapted = map(_for_each_call, middleware)
    return [one for one in adapted if _overrides(one, "wrap_tool_call", "awrap_tool_call")]


def _for_each_call(middleware: Middleware) -> Middleware:
    if isinstance(middleware, HumanInTheLoopMiddleware):
        middleware = copy.copy(middleware)
        middleware.interrupt_mode = "per_call"
    elif _overrides(middleware, "after_model", "aafter_model") and acts_on_calls(middleware):
        raise ValueError(
            f"{middleware.name} acts on the model's messages, so it cannot guard a script's calls. "
            "Give it, and any tools that it guards, to the agent alone. If no other middleware is left for "
            "codemode_tool, pass middleware=[]"
        )
    return middleware


def _overrides(middleware: Middleware, *hooks: str) -> bool:
    return any(getattr(type(middleware), hook) is not getattr(AgentMiddleware, hook) for hook in hooks)
