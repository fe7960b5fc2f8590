"""The calls of one run that wait for the user's word, and the form in which each is put to them."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import anyio
from mcp import MCPError, types

from codemode import Call
from codemode.service.mcp.reports import Context
from codemode.tools.approval_text import approval_text

_FORM: dict[str, Any] = {
    "type": "object",
    "properties": {
        "repeat": {
            "type": "boolean",
            "title": "Allow this script's other calls to this tool",
            "default": False,
        }
    },
}


def can_ask(context: Context) -> bool:
    forms = types.ElicitationCapability(form=types.FormElicitationCapability())
    return context.session.check_client_capability(types.ClientCapabilities(elicitation=forms))


@dataclass(eq=False)
class Question:
    call: Call
    message: str
    key: str = field(default_factory=lambda: secrets.token_hex(8))
    answered: anyio.Event = field(default_factory=anyio.Event)
    approved: bool = False

    def as_request(self) -> types.ElicitRequest:
        params = types.ElicitRequestFormParams(message=self.message, requested_schema=_FORM)
        return types.ElicitRequest(params=params)

    async def ask(self, context: Context) -> types.ElicitResult | None:
        try:
            return await context.session.elicit_form(self.message, _FORM, context.request_id)
        except (MCPError, ValueError):  # no reply, or a malformed one, is a refusal
            return None


class Approvals:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._questions: list[Question] = []
        self._allowed: set[str] = set()

    async def approve(self, call: Call) -> bool:
        if call.tool in self._allowed:
            return True
        question = Question(call, approval_text(call.tool, call.arguments))
        self._questions.append(question)
        self._wake()
        try:
            await question.answered.wait()
        finally:
            self._questions.remove(question)
        return question.approved

    def answer(self, question: Question, reply: object) -> None:
        if isinstance(reply, types.ElicitResult) and reply.action == "accept":
            question.approved = True
            if (reply.content or {}).get("repeat") is True:
                self._allowed.add(question.call.tool)
        question.answered.set()

    def open_questions(self) -> list[Question]:
        for question in self._questions:
            if question.call.tool in self._allowed and not question.answered.is_set():
                question.approved = True
                question.answered.set()
        return [question for question in self._questions if not question.answered.is_set()]
