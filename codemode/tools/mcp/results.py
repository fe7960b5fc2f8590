"""The one rule by which an MCP tool's result becomes a script's value, and the type that this gives it."""

import json
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from codemode.tools.images import Image
from codemode.tools.tool import OutcomeUnknown

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock


class ToolFailed(RuntimeError, OutcomeUnknown):
    """The tool itself reported a failure, which it does in one way for a bad argument and for a timeout."""

    allows_correction = True


def value_schema(output_schema: dict[str, Any] | None) -> dict[str, Any] | None:
    """The schema of what a script gets from a tool that declares `output_schema`."""
    if output_schema is None:
        return None
    if _is_wrapper(output_schema):
        inner = output_schema["properties"]["result"]
        definitions = {key: value for key, value in output_schema.items() if key in ("$defs", "definitions")}
        return dict(definitions, **inner) if isinstance(inner, dict) else None
    properties = output_schema.get("properties")
    # A member with one of these names is where a server repeats its text, and a description has little room.
    if not properties or not isinstance(properties, dict) or properties.keys() & {"content", "text", "_text"}:
        return output_schema
    return {**output_schema, "properties": {**properties, "_text": {"type": "string"}}}


def value_of(result: "CallToolResult", output_schema: dict[str, Any] | None, read_only: bool) -> Any:
    """Structured content where there is some, with the blocks that it does not hold. Otherwise the blocks.

    Text is never parsed for the script: a value's type must not depend on what a file happens to hold.
    """
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    structured = value = result.structured_content
    if result.is_error:
        said = "\n".join(texts) or ("the tool failed" if value is None else json.dumps(value))
        raise (RuntimeError if read_only else ToolFailed)(said)
    # Only a schema tells a structured null from a server that writes null for what it leaves out.
    if value is None and not (output_schema and "structured_content" in result.model_fields_set):
        return parts if len(parts) > 1 else next(iter(parts), None)
    if output_schema and _is_wrapper(output_schema) and isinstance(value, dict) and "result" in value:
        value = value["result"]
    images = [part for part in parts if isinstance(part, Image)]
    beside = {
        "_text": "" if _repeats(texts, structured) else "\n".join(texts),
        "_blocks": _not_within([part for part in parts if isinstance(part, dict)], structured),
        "_images": images,
    }
    beside = {key: held for key, held in beside.items() if held}
    if not beside:
        return value
    if isinstance(value, dict):
        return value | beside if value.keys().isdisjoint(beside) else {"result": value} | beside
    return [value, *images] if list(beside) == ["_images"] else {"result": value} | beside


def _repeats(texts: list[str], structured: Any) -> bool:
    """Whether the texts say nothing that the structured content does not."""
    if not texts:
        return True
    # Servers write out the whole or its only member, and a list either in one block or item by item.
    wholes = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        wholes += structured.values()
    if any(all(_says(text, whole) for text in texts) for whole in wholes):
        return True
    items = list(_flattened(wholes[-1]))
    if len(items) == len(texts) and all(map(_says, texts, items)):
        return True
    strings = {one for one in _within(structured) if isinstance(one, str)}
    return all(text in strings or any(_says(text, whole) for whole in wholes) for text in texts)


def _says(text: str, value: Any) -> bool:
    try:
        return text == value or _holds(value, json.loads(text))
    except (ValueError, RecursionError):
        return not isinstance(value, dict | list) and text == str(value)


def _holds(value: Any, said: Any) -> bool:
    """The two are equal, but for keys that only `value` has, such as defaults that the server filled in."""
    if value == said:
        return True
    if isinstance(value, dict) and isinstance(said, dict):
        return all(key in value and _holds(value[key], item) for key, item in said.items())
    if isinstance(value, list) and isinstance(said, list):
        return len(value) == len(said) and all(map(_holds, value, said))
    return False


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _flattened(item)
    elif value is not None:
        yield value


def _within(value: Any) -> list[Any]:
    """`value`, and all that it holds at any depth."""
    found = [value]
    for one in found:
        if type(one) is dict:
            found += one.values()
        elif type(one) is list:
            found += one
    return found


def _not_within(blocks: list[dict[str, Any]], structured: Any) -> list[dict[str, Any]]:
    """The blocks of which the structured content has no copy."""
    if not blocks:
        return []
    kinds = list({block["type"] for block in blocks})
    copies = {_hashable(one) for one in _within(structured) if type(one) is dict and one.get("type") in kinds}
    return [block for block in blocks if _hashable(block) not in copies]


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _is_wrapper(schema: dict[str, Any]) -> bool:
    """Servers wrap what is not an object as `{"result": ...}`, since older revisions allow only objects."""
    properties = schema.get("properties")
    return isinstance(properties, dict) and list(properties) == ["result"] == schema.get("required")


def _part(block: "ContentBlock") -> Any:
    if block.type == "text":
        return block.text
    if block.type == "image":
        try:
            return Image.parse(block.data)
        except ValueError:  # a format or size that models do not take, such as SVG: it stays plain data
            pass
    return block.model_dump(mode="json", by_alias=True, exclude_none=True)
