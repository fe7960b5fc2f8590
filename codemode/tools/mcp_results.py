"""The one rule by which an MCP tool's result becomes a script's value, and the type that this gives it."""

from typing import TYPE_CHECKING, Any

from codemode.tools.images import Image

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock


def value_schema(output_schema: dict[str, Any] | None) -> dict[str, Any] | None:
    if output_schema is None or not _is_wrapper(output_schema):
        return output_schema
    inner = output_schema["properties"]["result"]
    definitions = {key: value for key, value in output_schema.items() if key in ("$defs", "definitions")}
    return dict(definitions, **inner) if isinstance(inner, dict) else None


def value_of(result: "CallToolResult", output_schema: dict[str, Any] | None) -> Any:
    """Structured content where there is some, and otherwise the content blocks.

    Text is never parsed: a value's type must not depend on what a file happens to hold.
    """
    parts = [_part(block) for block in result.content]
    if result.is_error:
        raise RuntimeError("\n".join(part for part in parts if isinstance(part, str)) or "the tool failed")
    value = result.structured_content
    # Only a schema tells a structured null from a server that writes null for what it leaves out.
    if value is None and not (output_schema and "structured_content" in result.model_fields_set):
        return parts if len(parts) > 1 else next(iter(parts), None)
    if output_schema and _is_wrapper(output_schema) and isinstance(value, dict) and "result" in value:
        value = value["result"]
    if images := [part for part in parts if isinstance(part, Image)]:
        return {**value, "_images": images} if isinstance(value, dict) else [value, *images]
    return value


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
