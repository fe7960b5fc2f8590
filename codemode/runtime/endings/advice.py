"""Advice that holds in either language."""

import re
from collections.abc import Sequence

import sandbox
from codemode.guest.folder import WORK
from codemode.runtime.workers.protocol import Raised
from codemode.tools.catalogue import Catalogue

USE_TOOLS = "Use `tools` to reach anything outside the sandbox."
_MOST_NAMES = 10
_MOVES = {
    "python": "os.chdir(os.environ['TMPDIR'] + '/{}')",
    "javascript": "process.chdir(process.env.TMPDIR + '/{}')",
}


def excerpts(error: Raised, script: str) -> tuple[str, str]:
    """The error's message and its line of the script, short enough to search."""
    line = "".join(script.split("\n")[error.line - 1 : error.line]) if error.line else ""
    return error.message[:1000], line[:1000]


def list_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(f"{name!r:.100}" for name in names[:_MOST_NAMES]) + more


def for_missing_file(message: str, files: Sequence[str], language: str) -> str:
    """`files` are those in the working folder. The ones most like the missing one are named first."""
    from difflib import get_close_matches

    missing = "".join(re.findall(r"'([^']+)'", message)[:1]).removeprefix("./")
    if missing in files:
        move = _MOVES[language].format(WORK)
        return f"That file is in the working folder, but a script has changed directory: go back with {move}."
    alike = get_close_matches(missing[:100], [name for name in files[:1000] if len(name) <= 100])
    return f"The working folder has {list_names(list(dict.fromkeys((*alike, *files))))}."


def for_refusal(policy: sandbox.Policy) -> str:
    return f"The sandbox refused this: {describe(policy)}. {USE_TOOLS}"


def describe(policy: sandbox.Policy) -> str:
    """What scripts cannot do under `policy`."""
    own = () if policy.working_directory == "none" else ("its working directory",)
    granted = ", ".join(map(str, (*own, *policy.read, *policy.write)))
    files = f"none of the host's files{f' but {granted}' if granted else ''}"
    facts = (
        files,
        not policy.writable and "nothing writable",
        policy.network != "allow" and policy.describe_network(),
        not policy.processes and "no new processes",
    )
    return f"a script has {', '.join(fact for fact in facts if fact)}"


def for_tool_name(name: str, catalogue: Catalogue) -> str | None:
    if tool := catalogue.named(name):
        return f"Tools are attributes of `tools`: write `await {catalogue.spelling(tool)}(...)`."
    if catalogue.knows(name) and not catalogue.get(name):
        return f"Tools are attributes of `tools`: write `await tools.{name}.<tool>(...)`."
    return None


def for_imported_tool(line: str, catalogue: Catalogue) -> str | None:
    for name in reversed(re.findall(r"\w+", line)[:20]):
        if tool := catalogue.named(name):
            return f"Tools are not imported: write `await {catalogue.spelling(tool)}(...)`."
    return None
