"""Advice that holds in either language."""

import re

import sandbox
from codemode.runtime.workers.protocol import Raised
from codemode.tools.catalogue import Catalogue

USE_TOOLS = "Use `tools` to reach anything outside the sandbox."


def excerpts(error: Raised, script: str) -> tuple[str, str]:
    """The error's message and its line of the script, short enough to search."""
    line = "".join(script.split("\n")[error.line - 1 : error.line]) if error.line else ""
    return error.message[:1000], line[:1000]


def for_refusal(policy: sandbox.Policy) -> str:
    return f"The sandbox refused this: {describe(policy)}. {USE_TOOLS}"


def describe(policy: sandbox.Policy) -> str:
    """What scripts cannot do under `policy`."""
    granted = ", ".join(map(str, (*policy.read, *policy.write)))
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
