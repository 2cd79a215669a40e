"""Messages and tools as trainers keep them, brought into the form that chat templates read.

What is wrong with them is raised as a ValueError, for the caller to name the row.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from modeling.api.images.files import is_image_part
from modeling.api.text.chat_template import is_messages, join_text_parts
from modeling.api.text.prompts import SURROGATE
from modeling.errors import ModelingError

Turns: TypeAlias = tuple[Mapping[str, Any], ...]
_ROLES = {role: role for role in ("system", "user", "assistant", "tool", "function_call")}
_ROLES |= {"human": "user", "gpt": "assistant", "observation": "tool"}


def are_turns(value: Any) -> bool:
    """Whether a cell holds a message or a list of them, in OpenAI's form or in ShareGPT's."""
    messages = [value] if isinstance(value, Mapping) else value
    return is_messages(messages) and all("role" in m or {"from", "value"} <= m.keys() for m in messages)


def read_turns(value: Any) -> Turns:
    if not are_turns(value):
        raise ValueError("messages must be a list of objects with a role and a content, or with from and value")
    messages = [value] if isinstance(value, Mapping) else value
    return tuple(_message(f"message {number}", message) for number, message in enumerate(messages, 1))


def _message(what: str, written: Mapping[str, Any]) -> Mapping[str, Any]:
    """A template would skip a role that is spelled another way, and write any content as Python prints it."""
    names = {} if "role" in written else {"from": "role", "value": "content"}
    message = {names.get(key, key): value for key, value in written.items() if value is not None}
    role, content = message.get("role"), join_text_parts(_with_text_keys(message.get("content")))
    if not isinstance(role, str) or not re.fullmatch(r"\s*[\w-]+\s*", role, re.ASCII):
        raise ValueError(f"the role of {what} must be a word such as user, not {role!r:.60}")
    role = _ROLES.get(role.strip().lower(), role)
    structured = "tool_calls" in message if content is None else role == "tool" or _shows_images(content)
    if not isinstance(content, str) and not structured:
        if is_messages(parts := written.get("content", ())) and any(part.get("type") == "image" for part in parts):
            bad_part = next(part for part in parts if not _shows_images(_with_text_keys([part])))
            raise ValueError(f"each part of {what} must be a text or an image, not {bad_part!r:.60}")
        raise ValueError(f"the content of {what} must be text, not {content!r:.60}")
    if isinstance(content, str) and SURROGATE.search(content):
        raise ValueError(f"{what} holds half of a surrogate pair")
    if role == "function_call":
        reasoning, end, calls = (
            content.rpartition("</think>") if content.lstrip().startswith("<think>") else ("", "", content)
        )
        functions = _functions(f"the function call of {what}", calls)
        return {"role": "assistant", "content": reasoning + end, "tool_calls": functions}
    return message | {"role": role} | ({"content": content} if "content" in written or names else {})


def _shows_images(content: Any) -> bool:
    try:
        return is_messages(content) and all(is_image_part(p) or isinstance(join_text_parts([p]), str) for p in content)
    except ModelingError as error:
        raise ValueError(str(error).removesuffix(".")) from error


def _with_text_keys(content: Any) -> Any:
    """LLaMA-Factory keeps the text of a part, or the path of its image, under `value`."""
    if not is_messages(content):
        return content
    return [{"image" if part.get("type") == "image" else "text": part.get("value"), **part} for part in content]


def _parsed(what: str, value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON ({error})") from error


def _functions(what: str, value: Any, wrap: bool = True) -> list[Any]:
    parsed = _parsed(what, value)
    functions = [parsed] if isinstance(parsed, Mapping) else parsed
    if not isinstance(functions, list) or not all(isinstance(function, Mapping) for function in functions):
        raise ValueError(f"{what} must be a list of objects, not {value!r:.60}")
    return [
        {"type": "function", "function": function} if wrap and "function" not in function else function
        for function in functions
    ]


def read_variables(tools: Any, template_kwargs: Any, sharegpt: bool) -> dict[str, Any]:
    """A row's variables for the template. ShareGPT lists bare functions, which LLaMA-Factory wraps as OpenAI does."""
    variables = _parsed("chat_template_kwargs", template_kwargs or {})
    if not isinstance(variables, Mapping):
        raise ValueError(f"chat_template_kwargs must be an object, not {template_kwargs!r:.60}")
    listed = _functions("tools", tools or [], wrap=sharegpt)
    return ({"tools": listed} if listed else {}) | {
        name: value for name, value in variables.items() if value is not None
    }


def read_history(history: Any) -> Turns:
    """Alpaca's earlier rounds."""
    if are_turns(history):
        return read_turns(history)
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise ValueError(f"history must be a list of [prompt, response] pairs, not {history!r:.60}")
    roles = ("user", "assistant")
    return read_turns([{"role": r, "content": text} for pair in history for r, text in zip(roles, pair, strict=True)])


def as_text(content: Any) -> Any:
    """With a tag for each image."""
    return (
        "".join(part.get("text") or "<image>" * is_image_part(part) for part in content)
        if _shows_images(content)
        else content
    )


def shown(turns: Turns) -> str:
    """The assistant's part of a record: what it says, and the tools that it calls."""
    parts = (part for m in turns for part in (as_text(m.get("content")), m.get("tool_calls")) if part)
    return "\n".join(p if isinstance(p, str) else json.dumps(p, ensure_ascii=False, default=str) for p in parts)
