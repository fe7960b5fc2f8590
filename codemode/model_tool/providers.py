"""A tool and its results, in the shapes of the Anthropic and OpenAI APIs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from codemode.model_tool.content import content_of
from codemode.runtime.result import Result
from codemode.tools.images import Image


class ProviderShapes(ABC):
    """The part of `ModelTool` that writes it, and its results, as each provider's API takes them."""

    name: str

    @property
    @abstractmethod
    def description(self) -> str: ...

    @property
    @abstractmethod
    def input_schema(self) -> dict[str, Any]: ...

    def anthropic(self) -> dict[str, Any]:
        """For `tools` in the Messages API."""
        return {"name": self.name, "description": self.description, "input_schema": self.input_schema}

    def openai(self) -> dict[str, Any]:
        """For `tools` in the Chat Completions API."""
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return {"type": "function", "function": function}

    def openai_responses(self) -> dict[str, Any]:
        """For `tools` in the Responses API. Strict mode has no optional parameters."""
        schema = self.input_schema
        is_strict = schema["required"] == list(schema["properties"])
        return {"type": "function", **self.openai()["function"], "strict": is_strict}

    @staticmethod
    def content(result: Result) -> tuple[str, list[Image]]:
        """The text and the images of `result` that any API accepts. The text says what is left out."""
        return content_of(result)

    @staticmethod
    def anthropic_result(tool_use_id: str, result: Result) -> dict[str, Any]:
        """A block for the next user message, which answers the call `tool_use_id` with `result`."""
        text, shown = content_of(result)
        images = [
            {
                "type": "image",
                "source": {"type": "base64", "media_type": image.mime_type, "data": image.base64},
            }
            for image in shown
        ]
        content = [{"type": "text", "text": text}, *images]
        return {
            "type": "tool_result",
            "tool_use_id": tool_use_id,
            "content": content,
            "is_error": not result.ok,
        }

    @staticmethod
    def openai_messages(results: Mapping[str, Result]) -> list[dict[str, Any]]:
        """The replies to one turn's calls, from `results` by call id. Images follow, in a user message."""
        contents = {call_id: content_of(result, is_flagged=False) for call_id, result in results.items()}
        messages: list[dict[str, Any]] = [
            {"role": "tool", "tool_call_id": call_id, "content": text}
            for call_id, (text, _) in contents.items()
        ]
        images = [image for _, shown in contents.values() for image in shown]
        parts = [{"type": "image_url", "image_url": {"url": _data_url(image)}} for image in images]
        return [*messages, {"role": "user", "content": parts}] if parts else messages

    @staticmethod
    def openai_responses_result(call_id: str, result: Result) -> dict[str, Any]:
        """An item for the next request's `input`, which answers the call `call_id` with `result`."""
        text, shown = content_of(result, is_flagged=False)
        images = [{"type": "input_image", "image_url": _data_url(image)} for image in shown]
        output = [{"type": "input_text", "text": text}, *images]
        return {"type": "function_call_output", "call_id": call_id, "output": output}


def _data_url(image: Image) -> str:
    return f"data:{image.mime_type};base64,{image.base64}"
