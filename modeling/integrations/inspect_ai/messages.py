"""From inspect-ai's messages and tools to those of a chat template."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any, TypeAlias

from inspect_ai.model import ChatMessage
from inspect_ai.tool import ToolInfo

from modeling.errors import ModelingError

Message: TypeAlias = dict[str, Any]
_TOOLS_PROMPT = """You can call these functions:
<tools>
{}
</tools>
To call one, write <tool_call>{{"name": "the function", "arguments": {{"a parameter": "its value"}}}}</tool_call>
Its result then comes in <tool_response> tags."""


def tool_schema(tool: ToolInfo) -> dict[str, Any]:
    parameters = tool.parameters.model_dump(exclude_none=True, by_alias=True)
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def as_message(message: ChatMessage, reasoning_key: str | None) -> Message:
    """`reasoning_key` is where the template reads an earlier turn's reasoning, if it does."""
    result: Message = {"role": message.role, "content": _content(message)}
    if message.role == "tool":
        result |= {"tool_call_id": message.tool_call_id, "name": message.function}
        if message.error:
            result["content"] = f"Error: {message.error.message}"
    if message.role == "assistant":
        parts = () if isinstance(message.content, str) else message.content
        if reasoning_key and (thoughts := [part.reasoning for part in parts if part.type == "reasoning"]):
            result[reasoning_key] = "\n".join(thoughts)
        if message.tool_calls:
            result["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.function, "arguments": call.arguments}}
                for call in message.tool_calls
            ]
    return result


def _content(message: ChatMessage) -> str | list[dict[str, str]]:
    parts = []
    for part in () if isinstance(message.content, str) else message.content:
        if part.type == "text":
            parts.append({"type": "text", "text": part.text})
        elif part.type == "image":
            parts.append({"type": "image", "image": part.image})
        elif part.type != "reasoning":
            raise ModelingError(f"A message holds {part.type}, but only text and images are implemented.")
    return parts if any(part["type"] == "image" for part in parts) else message.text


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """For a template that knows no tools: they are described to the model, and called, in Hermes' tags."""
    turns = []
    for is_result, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            parts = [part for result in group for part in _tagged(result["content"])]
            turns.append({"role": "user", "content": parts})
        else:
            turns += map(_with_calls_as_text, group)
    if not tools:
        return turns
    prompt = _TOOLS_PROMPT.format("\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    if turns[0]["role"] == "system":
        prompt = f"{turns.pop(0)['content']}\n\n{prompt}"
    return [{"role": "system", "content": prompt}, *turns]


def _tagged(content: Any) -> list[dict[str, str]]:
    opening, closing = ({"type": "text", "text": tag} for tag in ("<tool_response>\n", "\n</tool_response>\n"))
    return [opening, *([{"type": "text", "text": content}] if isinstance(content, str) else content), closing]


def _with_calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
    lines = [message["content"], *(f"<tool_call>{call}</tool_call>" for call in calls)]
    return {"role": "assistant", "content": "\n".join(filter(None, lines))}
