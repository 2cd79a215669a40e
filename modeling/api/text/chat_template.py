"""Rendering messages through a tokenizer's chat template."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from modeling.api.images.files import is_image_part
from modeling.api.text.reasoning import declared_format, reasoning_format
from modeling.arrays import Array, cumsum_from_zero
from modeling.errors import ModelingError
from modeling.options.sampling import TemplateOptions

Messages: TypeAlias = Sequence[Mapping[str, Any]]
_SET_BY_THE_CALL = {"messages", "conversation", "add_generation_prompt", "continue_final_message", "chat_template"}
_SET_BY_THE_CALL |= {"tokenizer", "tokenize", "return_dict", "return_assistant_tokens_mask"}
_PLAIN_ROLES = ("user", "assistant", "system")
_MARK = "\ufdd0"
"""A Unicode noncharacter, which no real text holds."""
_PROBE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Probe answer"}]
_TURN_TOKENS: WeakKeyDictionary[Any, tuple[str, tuple[int | None, int | None]]] = WeakKeyDictionary()


def is_messages(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, Mapping) for item in value)


def join_text_parts(content: Any) -> Any:
    """A message's content as one text if it is a list of text parts, and otherwise as it is."""
    if is_messages(content) and all(p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    return content


def _with_text_content(message: Mapping[str, Any], index: int) -> Mapping[str, Any]:
    """`message` with its content as one text. A template would print other content as Python does, or drop it."""
    if isinstance(content := join_text_parts(message.get("content")), str):
        return {**message, "content": content}
    if not ("tool_calls" in message or message["role"] in ("tool", "ipython")):
        raise ModelingError(f"The content of message {index} must be text, not {content!r:.60}.")
    return message


def _with_parts(message: Mapping[str, Any], index: int, takes_text: bool) -> Mapping[str, Any]:
    """A message for a template that knows images. Images keep only their type, since some templates print the rest."""
    content: Any = message.get("content")
    if isinstance(content, str) and not takes_text:
        return {**message, "content": [{"type": "text", "text": content}]}
    if is_messages(content) and all(
        is_image_part(part) or isinstance(join_text_parts([part]), str) for part in content
    ):
        return {**message, "content": [{"type": "image"} if is_image_part(part) else part for part in content]}
    return _with_text_content(message, index)


def _trial(template: str, messages: Messages) -> str:
    """What a template makes of `messages`, or "" if it rejects them."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        return render_jinja_template([messages], chat_template=template, bos_token="", eos_token="")[0][0]
    except Exception:  # a template raises what it likes
        return ""


@functools.lru_cache(8)
def _accepted_content(template: str) -> tuple[bool, bool]:
    """Whether a template takes a message's content as a list with images, and whether it takes it as one text."""

    def rendered(content: Any) -> str:
        return _trial(template, [{"role": "user", "content": content}])

    text = {"type": "text", "text": "Probe"}
    with_image, without_image = rendered([{"type": "image"}, text]), rendered([text])
    return with_image not in (
        "",
        without_image,
    ) and "Probe" in with_image and "'type'" not in with_image, "Probe" in rendered("Probe")


def take_template_variables(options: Any) -> dict[str, Any]:
    """Remove the chat template's options from the dict `options`, and return the variables that a template gets."""
    given = TemplateOptions(**{name: options.pop(name, None) for name in TemplateOptions.model_fields})
    variables = dict(given.chat_template_kwargs or {})
    for name in variables.keys() & _SET_BY_THE_CALL:
        raise ModelingError(f"chat_template_kwargs cannot set {name}.")
    for name, value in {"tools": list(given.tools or ()) or None, "enable_thinking": given.enable_thinking}.items():
        if value is not None and variables.setdefault(name, value) != value:
            raise ModelingError(f"{name} is given twice, with different values: also in chat_template_kwargs.")
    return variables


def unread_variables(tokenizer: Any, variables: Mapping[str, Any]) -> list[str]:
    """The variables that the template ignores. One that knows no reasoning has its thinking off already."""
    template = str(tokenizer.chat_template)
    idle = {"enable_thinking"} if variables.get("enable_thinking") is False and not declared_format(tokenizer) else ()
    words = set(re.findall(r"\w+", template.replace("\\n", " "))) if variables else ()
    return [name for name in variables if name not in words and name not in idle]


def refuse_unread(tokenizer: Any, variables: Mapping[str, Any]) -> None:
    if getattr(tokenizer, "chat_template", None) and (unread := unread_variables(tokenizer, variables)):
        raise ModelingError(f"This model's chat template never reads {unread[0]}, so it would have no effect.")


def at_next_token(messages: Messages) -> tuple[Messages, dict[str, bool]]:
    """Messages and arguments for `render`, to end where the assistant goes on: in its last message, or in a new one."""
    last = messages[-1] if is_messages(messages) and len(messages) > 1 else {}
    if last.get("role") != "assistant" or last.get("tool_calls"):
        return messages, {"add_generation_prompt": True}
    if last.keys() == {"role", "content"} and last["content"] == "":
        return messages[:-1], {"add_generation_prompt": True}
    return messages, {"continue_final_message": True}


def render(tokenizer: Any, messages: Messages, **arguments: Any) -> str:
    """`arguments` are those of transformers' `apply_chat_template`, the template's variables among them."""
    return _apply(tokenizer, messages, tokenize=False, **arguments)


def plain_roles(messages: Any) -> tuple[str, ...] | None:
    """The roles of a conversation in the commonest form: nothing but roles and texts, and the user's turn last."""
    if type(messages) not in (list, tuple) or not messages:
        return None
    for message in messages:
        if not (type(message) is dict and len(message) == 2 and message.get("role") in _PLAIN_ROLES):
            return None
        if type(content := message.get("content")) is not str or not content:
            return None
    return tuple([message["role"] for message in messages]) if messages[-1]["role"] == "user" else None


def render_plain(tokenizer: Any, conversations: Sequence[Messages], **arguments: Any) -> list[str] | None:
    """As `render` for each of some plain conversations, in half the time. None where `render` has more to do."""
    if not isinstance(template := tokenizer.chat_template, str) or "image" in template:
        return None
    try:
        return tokenizer.apply_chat_template(conversations, tokenize=False, **arguments)
    except Exception:  # `render` says which one the template rejects.
        return None


def assistant_tokens(tokenizer: Any, messages: Messages, **arguments: Any) -> tuple[list[int], list[int]]:
    """The ids of a conversation, and a 1 for each that lies within the template's generation markers."""
    found = _apply(tokenizer, messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True, **arguments)
    return found["input_ids"], found["assistant_masks"]


def render_marked(tokenizer: Any, messages: Messages, **arguments: Any) -> str:
    """Render with `_MARK` at each of the template's generation markers, for a text that changes before tokenising."""
    from transformers.utils.chat_template_utils import render_jinja_template

    def with_spans(conversation: Messages, chat_template: str | None = None, **variables: Any) -> Any:
        template = tokenizer.get_chat_template(chat_template, variables.get("tools"))
        variables = {**tokenizer.special_tokens_map, "return_assistant_tokens_mask": True, **variables}
        return render_jinja_template([conversation], chat_template=template, **variables)

    (text,), (spans,) = _apply(tokenizer, messages, with_spans, **arguments)
    return _MARK.join(text[start:end] for start, end in pairwise([0, *chain(*spans), len(text)]))


def marked_tokens(tokenizer: Any, text: str) -> tuple[Array, Array]:
    """The ids of a text from `render_marked`, and a mask of the tokens that reach between a pair of marks."""
    pieces = text.split(_MARK)
    found = tokenizer("".join(pieces), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    inside = cumsum_from_zero((np.arange(len(pieces)) % 2).repeat([len(piece) for piece in pieces]))
    starts, ends = np.array(found["offset_mapping"]).T
    return np.array(found["input_ids"]), inside[ends] > inside[starts]


def _apply(tokenizer: Any, messages: Messages, function: Callable[..., Any] | None = None, /, **arguments: Any) -> Any:
    if not is_messages(messages) or not all("role" in m and ("content" in m or "tool_calls" in m) for m in messages):
        raise ModelingError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
    if not tokenizer.chat_template:
        raise ModelingError("This model's tokenizer has no chat template. Pass plain text to complete or stream.")
    has_images = any(is_image_part(part) for m in messages if is_messages(m.get("content")) for part in m["content"])
    if has_images and not arguments.get("chat_template"):
        arguments["chat_template"] = getattr(tokenizer, "image_chat_template", None)
    template = arguments.get("chat_template") or tokenizer.chat_template
    takes_parts, takes_text = (
        _accepted_content(template) if isinstance(template, str) and "image" in template else (False, True)
    )
    if has_images and isinstance(template, str) and not takes_parts:
        raise ModelingError("This model's chat template has no place for images.")
    messages = [
        _with_parts(message, index, takes_text) if takes_parts or has_images else _with_text_content(message, index)
        for index, message in enumerate(messages)
    ]
    try:
        if any(map(_calls, messages)):
            types = _argument_types(template if isinstance(template, str) else template.get("tool_use"))
            messages = [_with_readable_calls(message, index, types) for index, message in enumerate(messages)]
        return (function or tokenizer.apply_chat_template)(messages, **arguments)
    except ModelingError:
        raise
    except Exception as error:  # a template raises what it likes
        raise ModelingError(f"The chat template rejects these messages: {error}") from error


def _calls(message: Mapping[str, Any]) -> Messages:
    calls = message.get("tool_calls")
    return calls if calls and is_messages(calls) else []


@functools.lru_cache(8)
def _argument_types(template: str | None) -> tuple[type, ...]:
    """What a template takes as a call's arguments. Most would encode JSON text a second time; DeepSeek's needs it."""

    def rendered(arguments: Any) -> str:
        call = {"id": "probe1234", "type": "function", "function": {"name": "call", "arguments": arguments}}
        return _trial(template or "", [_PROBE[0], {"role": "assistant", "content": "", "tool_calls": [call]}])

    from_text, from_dict = rendered('{"probe": 1}'), rendered({"probe": 1})
    if '{"probe": 1}' in from_text and from_dict in ("", from_text):
        return (str, Mapping) if from_dict else (str,)
    return (Mapping,)


def _with_readable_calls(message: Mapping[str, Any], index: int, types: tuple[type, ...]) -> Mapping[str, Any]:
    """A call may be in OpenAI's form, or bare as a `Completion` has it. Its arguments may be JSON text or a dict."""
    calls = []
    for call in _calls(message):
        function = dict(call.get("function") or call)
        if not isinstance(arguments := function.get("arguments"), (*types, type(None))):
            try:
                if isinstance(arguments, str):
                    function["arguments"] = json.loads(arguments or "{}")
                elif str in types:
                    function["arguments"] = json.dumps(arguments, ensure_ascii=False)
            except (ValueError, RecursionError) as error:
                raise ModelingError(f"The arguments of a tool call in message {index} are not JSON: {error}") from error
        calls.append({**(call if call.get("function") else {"type": "function", **function}), "function": function})
    return {**message, "tool_calls": calls} if calls else message


def start_of_user_turn(tokenizer: Any) -> int | None:
    """The added token that opens the user's next turn, for a template such as ChatGLM3's that closes no answer."""
    return _turn_tokens(tokenizer)[1]


def end_of_turn(tokenizer: Any) -> int | None:
    """The added token with which the template closes the assistant's answer, if there is one."""
    return _turn_tokens(tokenizer)[0]


def _turn_tokens(tokenizer: Any) -> tuple[int | None, int | None]:
    if not (template := getattr(tokenizer, "chat_template", None)):
        return None, None
    if _TURN_TOKENS.get(tokenizer, ("",))[0] != str(template):
        closing = _token_after_answer(tokenizer, _PROBE)
        opening = _token_after_answer(tokenizer, [*_PROBE, _PROBE[0]]) if closing is None else None
        _TURN_TOKENS[tokenizer] = str(template), (closing, opening)
    return _TURN_TOKENS[tokenizer][1]


def _token_after_answer(tokenizer: Any, messages: Messages) -> int | None:
    try:
        _, answered, after = render(tokenizer, messages).rpartition(_PROBE[-1]["content"])
    except ModelingError:
        return None
    added = tokenizer.added_tokens_decoder
    passed = ("", tokenizer.unk_token, reasoning_format(tokenizer).end)
    ids = tokenizer(after.partition(_PROBE[0]["content"])[0], add_special_tokens=False)["input_ids"] if answered else []
    return next((i for i in ids if i in added and added[i].content.strip() not in passed), None)
