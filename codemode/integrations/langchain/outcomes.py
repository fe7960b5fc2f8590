"""Carries what came of a call from one step of the graph to the next, as text that suits any checkpointer."""

from typing import Any

from codemode.integrations.errors import BUILT_IN, built_in_kind
from codemode.integrations.langchain.calls import Withheld
from codemode.integrations.scripts import Rejected
from codemode.runtime.calls.replies import message_of
from codemode.tools import encoding
from codemode.tools.images import Image
from codemode.tools.outcomes import may_have_acted
from codemode.tools.tool import OutcomeUnknown

Outcome = dict[str, str]


def of(outcome: Any) -> Outcome:
    """`outcome` is the value that a call gave after a person's answer, or the exception that it raised."""
    if isinstance(outcome, Withheld):
        return {"rejected": str(outcome)}
    if isinstance(outcome, Exception):
        error = {"error": built_in_kind(outcome).__name__, "message": message_of(outcome)}
        return error | {"in_doubt": "yes"} if may_have_acted(outcome) else error
    try:
        value = {"value": encoding.encode(outcome).decode()}
    except (TypeError, ValueError) as error:
        return of(TypeError(f"it completed, but its result is of no use: {error}")) | {"in_doubt": "yes"}
    return value | {"image": "yes"} if isinstance(outcome, Image) else value


def deliver(outcome: Outcome) -> Any:
    """Returns or raises as the call did."""
    if "rejected" in outcome:
        raise Rejected(outcome["rejected"])
    if "error" in outcome:
        cause = OutcomeUnknown() if "in_doubt" in outcome else None
        raise BUILT_IN[outcome["error"]](outcome["message"]) from cause
    value = encoding.decode(outcome["value"].encode())
    return Image.parse(value) if "image" in outcome else value
