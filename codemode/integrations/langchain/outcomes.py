"""Carries what came of a call from one step of the graph to the next, as text that suits any checkpointer."""

from typing import Any

from codemode.guest.values import usual_form
from codemode.integrations.errors import BUILT_IN, built_in_kind
from codemode.integrations.langchain.calls import Withheld
from codemode.integrations.scripts import Rejected
from codemode.integrations.specs import with_images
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
    found = {}

    def convert(value: Any) -> Any:
        if isinstance(value, Image):  # so that the model still gets it as one
            found["has_images"] = "yes"
        return usual_form(value)

    try:
        return {"value": encoding.encode(outcome, convert=convert).decode()} | found
    except (TypeError, ValueError) as error:
        return of(TypeError(f"it completed, but its result is of no use: {error}")) | {"in_doubt": "yes"}


def deliver(outcome: Outcome) -> Any:
    """Returns or raises as the call did."""
    if "rejected" in outcome:
        raise Rejected(outcome["rejected"])
    if "error" in outcome:
        cause = OutcomeUnknown() if "in_doubt" in outcome else None
        raise BUILT_IN[outcome["error"]](outcome["message"]) from cause
    value = encoding.decode(outcome["value"].encode())
    return with_images(value, lambda image: image) if "has_images" in outcome else value
