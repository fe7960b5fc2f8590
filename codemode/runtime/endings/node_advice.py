"""One line of advice for each slip that models often make in JavaScript."""

import re

import sandbox
from codemode.runtime.endings import advice
from codemode.runtime.workers.protocol import Raised
from codemode.tools.catalogue import Catalogue

_REFUSAL = re.compile(r"Access to this API has been restricted|\b(EACCES|EPERM|EROFS|ENETUNREACH)\b")
_SLIPS = {
    r"\[object Promise\]": "That is a call with no result yet: put `await` before it.",
    r'"\[object Object\].* is not valid JSON': "JSON.parse takes text, and was given an object.",
    r"^(Object|Map)\.groupBy is not a function": "That needs Node 21 or later: group with a loop.",
    r"Cannot mix BigInt|Cannot convert a BigInt": (
        "An integer past 2^53 is a BigInt: compute with others, such as 1n, or round it with Number()."
    ),
    r"^(string|number|boolean|any|unknown) is not defined": (
        "If that is a type, leave it out: TypeScript needs Node 22.13 or later."
    ),
    r"^(module|exports) is not defined": "A script exports nothing: `return` its value.",
    r"^(print|None|True|False|len) is not defined": "This is JavaScript, not Python.",
}


def advise(error: Raised, script: str, catalogue: Catalogue, policy: sandbox.Policy) -> str | None:
    if error.from_tool:
        return None
    message, line = advice.excerpts(error, script)
    missing = re.match(r"(\w+) is not defined", message)
    if missing and (spelling := advice.for_tool_name(missing[1], catalogue)):
        return spelling.replace("attributes", "properties")
    if message.startswith(("cannot import", "cannot require")):
        return advice.for_imported_tool(line, catalogue)
    if _REFUSAL.search(message):
        return advice.for_refusal(policy)
    if error.type == "SyntaxError" and "await " in line and re.match("Unexpected token|Cannot use", message):
        return "If that `await` is inside a function, make the function `async`."
    return next((remedy for pattern, remedy in _SLIPS.items() if re.search(pattern, message)), None)
