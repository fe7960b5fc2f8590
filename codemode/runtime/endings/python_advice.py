"""One line of advice for each slip that models often make in Python."""

import re
import sys

import sandbox
from codemode.runtime.endings.advice import (
    USE_TOOLS,
    describe,
    excerpts,
    for_imported_tool,
    for_refusal,
    for_tool_name,
)
from codemode.runtime.workers.protocol import Raised
from codemode.tools.catalogue import Catalogue

_REFUSAL = re.compile(
    r"\[Errno (1|2|13|30|38|97|101|-2|-3)\]|No usable temporary directory|unable to open database file"
)
_SLIPS = {
    r"'(Call|coroutine)'|not Call\b|type Call\b": "That is a call with no result yet: put `await` before it.",
    r"can't be (used in 'await' expression|awaited)": "That is a value already: drop the `await`.",
    r"cannot be called from a running event loop|event loop is already running": (
        "A script with top-level `await` is already in an event loop: write `await main()`."
    ),
    r"'await' outside (async )?function": "Make the enclosing function `async def`, and await it.",
    r"EOF when reading a line": "Nobody can type input here: put the value in the script.",
}
_NETWORK_LIBRARIES = ("requests", "httpx", "aiohttp", "urllib3")


def advise(error: Raised, script: str, catalogue: Catalogue, policy: sandbox.Policy) -> str | None:
    if error.from_tool:
        return None
    message, line = excerpts(error, script)
    if error.type == "NameError" and (name := re.match(r"name '(\w+)' is not defined", message)):
        return _for_name(name[1], catalogue)
    if error.type in ("ModuleNotFoundError", "ImportError"):
        return _for_import(message, line, catalogue)
    if key := re.match(r"'dict' object has no attribute '(\w+)'", message):
        is_call = re.search(rf"\.{key[1]}\s*\(", line)
        return None if is_call else f"A dict's keys are no attributes: write result[{key[1]!r}]."
    if error.type == "FileNotFoundError" and policy.writable:  # It may well have been the script's own file.
        return f"The sandbox has no such file: {describe(policy)}. {USE_TOOLS}"
    if _REFUSAL.search(message):
        return for_refusal(policy)
    return next((advice for pattern, advice in _SLIPS.items() if re.search(pattern, message)), None)


def _for_name(name: str, catalogue: Catalogue) -> str | None:
    if spelling := for_tool_name(name, catalogue):
        return spelling
    if name in sys.stdlib_module_names:
        return f"Add `import {name}`."
    if python := {"true": "True", "false": "False", "null": "None"}.get(name):
        return f"This is Python: write {python}."
    return None


def _for_import(message: str, line: str, catalogue: Catalogue) -> str | None:
    if spelling := for_imported_tool(line, catalogue):
        return spelling
    if not (module := re.match(r"No module named '(\w+)", message)):
        return None
    if module[1] == "tools":
        return "`tools` is already a global: drop the import, and write `await tools.<name>(...)`."
    if module[1] in _NETWORK_LIBRARIES:
        return f"The sandbox has no such package. {USE_TOOLS}"
    return "Only the standard library and the packages that the host has granted can be imported."
