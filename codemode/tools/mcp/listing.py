"""Reads a server's list of tools, one tool at a time, so that an odd one costs only itself."""

from dataclasses import dataclass
from typing import Any

_ORIGINAL = "original"


@dataclass(frozen=True)
class Listed:
    """A tool as its server lists it. `read_only` is only the server's own claim."""

    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    read_only: bool = False
    needs_task: bool = False
    fault: str | None = None
    """Why it cannot be offered."""


def for_the_sdk(page: dict[str, Any]) -> dict[str, Any]:
    """The SDK refuses a whole page for one tool. So it gets only what it needs, with the rest in `_meta`."""
    if not isinstance(page.get("tools"), list):
        return page
    tools = []
    for tool in map(_as_dict, page["tools"]):
        # It reads the parameters to find those that go in HTTP headers.
        properties = _as_dict(_as_dict(tool.get("inputSchema")).get("properties"))
        schema = {"type": "object", "properties": {name: _as_dict(one) for name, one in properties.items()}}
        tools.append({"name": str(tool.get("name")), "inputSchema": schema, "_meta": {_ORIGINAL: tool}})
    return {**page, "tools": tools}


def read_tool(meta: dict[str, Any] | None) -> Listed:
    """From the `_meta` that `for_the_sdk` gave a tool. What is malformed and not needed is passed over."""
    tool = _as_dict(meta)[_ORIGINAL]
    name, schema = tool.get("name"), tool.get("inputSchema")
    if not isinstance(name, str) or not name.isprintable() or not name:
        return Listed(f"{name!a:.100}", "", {}, fault="its name is not printable text")
    schema = {} if schema is None or schema is True else schema
    kind = schema.get("type", "object") if isinstance(schema, dict) else None
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        return Listed(name, "", {}, fault="its input schema does not describe an object of arguments")
    # Some servers write null for a keyword that they leave out.
    schema = {keyword: value for keyword, value in schema.items() if value is not None}
    return Listed(
        name,
        next(
            (text for key in ("description", "title") if (text := tool.get(key)) and isinstance(text, str)),
            "",
        ),
        {**schema, "type": "object"},
        _as_dict(tool.get("outputSchema")) or None,
        read_only=_as_dict(tool.get("annotations")).get("readOnlyHint") is True,
        needs_task=_as_dict(tool.get("execution")).get("taskSupport") == "required",
    )


def _as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
