"""The form in which a call is put to the client's user, and what the user has said."""

from collections.abc import Mapping
from typing import Any

from mcp import MCPError, types

from codemode import Call, Pause
from codemode.service.mcp.reports import Context
from codemode.service.pausing import Answers
from codemode.tools.approval_text import approval_text
from codemode.tools.gate import Gate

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


def _has_forms(context: Context) -> bool:
    forms = types.ElicitationCapability(form=types.FormElicitationCapability())
    return context.session.check_client_capability(types.ClientCapabilities(elicitation=forms))


def request_for(call: Call) -> types.ElicitRequest:
    """The form that asks about `call`. Raises Refused if the call is too long to show."""
    message = approval_text(call.tool, call.arguments)
    return types.ElicitRequest(params=types.ElicitRequestFormParams(message=message, requested_schema=_FORM))


class Approvals:
    """Those of one script."""

    def __init__(self, gate: Gate, context: Context, allowed: set[str]) -> None:
        """`allowed` names the tools for which the user need not be asked again. It is added to."""
        self.given: dict[str, bool] = {}
        # The client's user decides, unless the host has an approver of its own.
        self.can_ask = not gate.approvers and bool(gate.ask) and _has_forms(context)
        self._gate, self._context, self._allowed = gate, context, allowed

    def begin_asking(self) -> None:
        """For a run that has paused, which a tool can bring about with no `ask` pattern."""
        self.can_ask = not self._gate.approvers and _has_forms(self._context)

    async def approve(self, call: Call) -> bool:
        try:
            return await Answers(self._gate, self.given, self.can_ask).approve(call)
        except Pause:
            if call.tool in self._allowed:
                return True
            approval_text(call.tool, call.arguments)  # It refuses a call that is too long to show.
            raise

    def take(self, replies: Mapping[str, object], asked: Mapping[str, str]) -> None:
        """`asked` has the tool of each call that was put to the user. Both are by `Call.pause_id`."""
        for id in replies.keys() & asked.keys():
            reply = replies[id]
            self.given[id] = False
            if isinstance(reply, types.ElicitResult) and reply.action == "accept":
                self.given[id] = True
                if (reply.content or {}).get("repeat") is True:
                    self._allowed.add(asked[id])

    async def ask(self, id: str, call: Call) -> None:
        """In mid-request, as revisions before 2026-07-28 allow."""
        if call.tool not in self._allowed:
            context, message = self._context, approval_text(call.tool, call.arguments)
            try:
                reply = await context.session.elicit_form(message, _FORM, context.request_id)
            except (MCPError, ValueError):  # no reply, or a malformed one, is a refusal
                reply = None
            self.take({id: reply}, {id: call.tool})
