"""Puts what a model must know where MCP clients pass it on.

Claude Code keeps 2,048 characters of a tool's description and of a server's instructions, and all of a
schema. Codex keeps a whole description and 1,000 bytes of instructions, but strips a large schema's texts.
"""

from typing import Any

from codemode import ModelTool
from codemode.service.mcp.reports import Context
from codemode.service.mcp.sessions import NEW
from codemode.tools import listing
from codemode.tools.catalogue import Catalogue

_MAX_DESCRIPTION = 2048
_MAX_INSTRUCTIONS = 1000
_CODEX = "codex-mcp-client"


def definition(tool: ModelTool, context: Context) -> tuple[str, dict[str, Any]]:
    """The description and the input schema for this client."""
    hello = context.session.client_params
    if hello and hello.client_info.name == _CODEX:
        return tool.description, tool.input_schema
    return tool.split_definition(_MAX_DESCRIPTION)


def with_handles(schema: dict[str, Any]) -> dict[str, Any]:
    """For a client whose connection is no session."""
    session = (
        "Leave it out to start afresh. To keep variables, files and the store for later scripts, give "
        f'"{NEW}", and after that the handle that the result names'
    )
    added = {
        "session": {"type": "string", "description": session},
        "resume": {"type": "string", "description": "A resume id, if a result gave one for this script"},
    }
    return {**schema, "properties": schema["properties"] | added}


def instructions(catalogue: Catalogue) -> str:
    """A client that loads tools on demand shows only this, so it says what the one tool leads to."""
    text = f"The `{ModelTool.name}` tool runs a script in a sandbox. Use it to compute"
    if not len(catalogue):
        return f"{text}."
    text += ", and to call any of these tools, as many as a job needs in one script:"
    return text + listing.names(catalogue, _MAX_INSTRUCTIONS - len(text))
