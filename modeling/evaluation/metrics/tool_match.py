"""Whether an output makes the tool calls that its answer does."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from modeling.api.text.tool_calls import ToolCall


def canonical(calls: Sequence[ToolCall]) -> str:
    """Equal for the same calls in any order, with their keys in any order."""
    return "\n".join(
        sorted(json.dumps(_plain(call), sort_keys=True, ensure_ascii=False, default=str) for call in calls)
    )


def _plain(value: Any) -> Any:
    """2.0 is 2. A key that is null counts as left out, since Arrow fills in the keys of all other rows that way."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def match(expected: Sequence[ToolCall], calls: Sequence[ToolCall]) -> dict[str, Any]:
    """The fields of a record that compare an output's `calls` with those of the answer."""
    answer, prediction = canonical(expected), canonical(calls)
    return {"answer": answer, "prediction": prediction, "tool_match": prediction == answer}


def implied_tools(expected: Sequence[ToolCall]) -> list[dict[str, Any]]:
    """Schemas that say which arguments of the answer are strings, for templates that write "3" as they write 3."""
    tools: dict[str, dict[str, Any]] = {}
    for call in expected:
        strings = {key: {"type": "string"} for key, value in call["arguments"].items() if isinstance(value, str)}
        tools.setdefault(call["name"], {}).update(strings)
    return [{"name": name, "parameters": {"properties": properties}} for name, properties in tools.items()]
