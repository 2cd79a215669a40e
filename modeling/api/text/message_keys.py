"""Nothing in a message that could change the answer is passed over: the template renders it, or it is refused."""

import re
from collections.abc import Mapping
from typing import Any

from modeling.api.text.chat_template import Messages, is_messages, render
from modeling.errors import ModelingError

_REASONING = ("reasoning_content", "reasoning", "thinking")
"""One thing under three names. A template that reads it may still drop it from earlier turns, as in training."""
_FOR_TEMPLATES = ("function_call", "refusal", "prefix", "partial", "tools", "documents", "context", "tool_responses")
_MEDIA = ("image", "image_url", "audio", "audios", "video", "videos", "file", "files", "attachments")
_PROBE = "Probe\ufdd0"


def with_template_keys(tokenizer: Any, messages: Messages, variables: Mapping[str, Any], what: str) -> Messages:
    """`messages` with their reasoning under the key that the template reads. Keys such as `id` or `weight` are free."""
    if not is_messages(messages) or not tokenizer.chat_template or all(map(_is_plain, messages)):
        return messages
    template = str(tokenizer.chat_template)
    read = set(re.findall(r"""(?<=[.'"])\w+""", template))
    result = [dict(message) for message in messages]
    for index, message in enumerate(result):
        where = f"Message {index} of {what}"
        for key in [key for key, value in message.items() if value]:
            if key in _MEDIA:
                raise ModelingError(f'{where} has the key "{key}", which is not read. Only content holds images.')
            if key in _REASONING and key not in read and (name := next(filter(read.__contains__, _REASONING), None)):
                message[name] = message.get(name) or message[key]
            elif key in (*_REASONING, *_FOR_TEMPLATES, "tool_calls") and key not in read:
                raise ModelingError(f'{where} has the key "{key}", which this model\'s chat template never reads.')
    _refuse_unrendered(tokenizer, result, variables, what)
    return result


def _is_plain(message: Mapping[str, Any]) -> bool:
    return len(message) == 2 and message.get("role") in ("user", "assistant") and "content" in message


def _refuse_unrendered(tokenizer: Any, messages: list[dict[str, Any]], variables: Mapping[str, Any], what: str) -> None:
    """Templates skip roles that they do not know, and speakers' names. Each role is tried once."""
    tried = set()
    for index, message in enumerate(messages):
        role = message.get("role")
        speaks = role in ("user", "assistant")
        for key in ("content",) * (not speaks) + ("name",) * (speaks or role == "system"):
            if not message.get(key) or (trial := (str(role), key, index == 0)) in tried:
                continue
            tried.add(trial)
            marked = [*messages[:index], message | {key: _PROBE}, *messages[index + 1 :]]
            if _PROBE[:-1] not in render(tokenizer, marked, **variables):
                part = f"the role {role!r}" if key == "content" else 'the key "name"'
                raise ModelingError(f"Message {index} of {what} has {part}, which this model's chat template drops.")
