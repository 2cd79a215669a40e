"""The tool calls in an output. transformers' response parser reads them, by a description of each family's markers."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from modeling.api.text.detokenizer import decode
from modeling.api.text.reasoning import reasoning_format
from modeling.options.sampling import Tools

ToolCall: TypeAlias = dict[str, Any]
"""{"name": str, "arguments": dict}"""
_NAMED = {"name": "{name}", "arguments": "{content}"}
_GEMMA_QUOTE = '<|"|>'
_JSON_TYPES = {
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list,
    "object": dict,
    "null": type(None),
}


class CallFormat(NamedTuple):
    """How one family of chat templates writes a call."""

    marker: str
    """In every output that has a call. It is plain text, or one whole token."""
    field: Mapping[str, Any]
    """The field `tool_calls` of a transformers response template."""
    framing: str = "(?!)"
    """A regex for what stands around the calls, and is no content."""
    end: str = ""
    """The token that hands over to the tools, where it is not the one that ends a turn."""
    normalise: Callable[[str], str] = str
    has_text_values: bool = False
    """Whether "3" and 3 are written alike, so that only the tool's schema tells them apart."""


def _json_field(opening: str, closing: str, **more: Any) -> dict[str, Any]:
    transform = {"transform": _NAMED} if "(?P<name>" in opening else {}
    return {"open_pattern": opening, "close_pattern": closing, "content": "json", **transform, **more}


def _tag_field(opening: str, closing: str, argument: str) -> dict[str, Any]:
    """A call that was cut off would look like one with fewer arguments, so only a closed one opens."""
    arguments = {"content": "xml-inline", "content_args": {"tag_pattern": argument}}
    return _json_field(f"{opening}(?=.*?{closing})", closing, **arguments)


def _gemma_as_json(text: str) -> str:
    """Outside its strings, Gemma leaves any key without quotes, and earlier templates print null as Python does."""

    def rewritten(call: re.Match[str]) -> str:
        pieces = call[2].split(_GEMMA_QUOTE)
        pieces[::2] = [re.sub(r'(?<=[{,])([^{}\[\],:"]+):', r'"\1":', piece) for piece in pieces[::2]]
        pieces[::2] = [re.sub(r"(?<=[:,\[])None\b", "null", piece) for piece in pieces[::2]]
        return call[1] + _GEMMA_QUOTE.join(pieces)

    return re.sub(r"(<\|tool_call>call:[^{]+)(.*?)(?=<tool_call\|>)", rewritten, text, flags=re.DOTALL)


def _deepseek_as_json(text: str) -> str:
    """DeepSeek V4 says of each value whether it is a string."""
    string = r'(?<= string="true">).*?(?=</｜DSML｜ ?parameter>)'
    return re.sub(string, lambda value: json.dumps(value[0]), text, flags=re.DOTALL)


HERMES = CallFormat("<tool_call>", _json_field(r"<tool_call>", r"(?<=\})\s*</tool_call>"))
FORMATS = {
    "<arg_key>": CallFormat(
        "<tool_call>",
        _tag_field(
            r"<tool_call>\s*(?P<name>[^<\s]+)",
            "</tool_call>",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        end="<|observation|>",
        has_text_values=True,
    ),
    "<parameter=": CallFormat(
        "<tool_call>",
        _tag_field(
            r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            r"</function>\s*</tool_call>",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
        has_text_values=True,
    ),
    "<|tool_call>": CallFormat(
        "<|tool_call>",
        _json_field(
            r"<\|tool_call>call:(?P<name>[^{\s]+)",
            r"<tool_call\|>",
            content_args={"string_delims": [[_GEMMA_QUOTE, _GEMMA_QUOTE]]},
        ),
        end="<|tool_response>",
        normalise=_gemma_as_json,
    ),
    "<|call|>": CallFormat(
        "to=functions.",
        # The recipient stands before the channel in the template, and after it in the model's own output.
        _json_field(r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^\s<]+).*?<\|message\|>", r"<\|call\|>|\Z"),
        framing=r"<\|start\|>assistant|<\|channel\|>\w+<\|message\|>|<\|end\|>",
        end="<|call|>",
    ),
    "[ARGS]": CallFormat(
        "[TOOL_CALLS]",
        _json_field(r"\[TOOL_CALLS\]\s*(?P<name>[^\[\s]+)\s*(?:\[CALL_ID\]\s*\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])|\Z"),
    ),
    "[TOOL_CALLS]": CallFormat("[TOOL_CALLS]", _json_field(r"\[TOOL_CALLS\]", r"\Z")),
    "｜DSML｜": CallFormat(
        "｜DSML｜",
        _tag_field(
            r'<｜DSML｜ ?invoke name="(?P<name>[^"]+)">',
            "</｜DSML｜ ?invoke>",
            r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="\w+">(?P<value>.*?)</｜DSML｜ ?parameter>',
        ),
        framing=r"</?｜DSML｜ ?\w*calls>",
        normalise=_deepseek_as_json,
    ),
    "<｜tool▁call▁begin｜>": CallFormat(
        "<｜tool▁call▁begin｜>",
        _json_field(
            r"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>(?=[^\n{]+\n```))?(?P<name>[^\n<]+)(?:\n```json|<｜tool▁sep｜>)",
            r"(?:```)?<｜tool▁call▁end｜>",
        ),
        framing="<｜tool▁calls▁(?:begin|end)｜>",
    ),
    "<tool_call>": HERMES,
    '"parameters": ': CallFormat(
        '"parameters"',
        _json_field(
            r"\A\s*(?:<\|python_tag\|>)?(?=\{)",
            r"<\|eom_id\|>|\Z",
            transform={"name": "{content.name}", "arguments": "{content.parameters}"},
        ),
        end="<|eom_id|>",
    ),
}
"""By the text that gives each away in a chat template: GLM, Qwen3-Coder and 3.5, Gemma, gpt-oss, Mistral's two,
DeepSeek's two, the other Qwens, and Llama."""


class ToolCallParser:
    """For one tokenizer. Fine-tunes learn Hermes' tags under templates that know no tools, so they are the default."""

    def __init__(self, tokenizer: Any) -> None:
        self.made_from = _templates(tokenizer)
        template = str(tokenizer.chat_template)
        known = next((found for sign, found in FORMATS.items() if sign in template), None)
        shipped = (getattr(tokenizer, "response_template", None) or {}).get("fields", {}).get("tool_calls")
        self._format = known or (CallFormat("", shipped, has_text_values=True) if shipped else HERMES)
        self.knows_format = bool(known or shipped or "tool_calls" not in template)
        added = {token.content: i for i, token in tokenizer.added_tokens_decoder.items()}
        self._marker_id = added.get(self._format.marker)
        self.end_ids = [added[self._format.end]] if self._format.end in added else []
        """The ids after which the model waits for the tools' results."""
        special = [re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._no_content = "|".join([self._format.framing, *special])
        self._response_template: Any = None

    def split(
        self, tokenizer: Any, output: list[int], text: str, content: str, tools: Tools | None = None
    ) -> tuple[list[ToolCall], str]:
        """The calls in the ids `output`, and `content` without them. `content` is `text` after any reasoning.

        If a call is malformed there are none, and `content` keeps all their text.
        """
        if self._format.marker not in text and (self._marker_id is None or self._marker_id not in output):
            return [], content
        marked = decode(tokenizer, np.array(output), special_tokens=True)
        answer = marked if content == text else marked.partition(reasoning_format(tokenizer).end)[2]
        calls, rest = self.parse(answer, tools)
        return (calls, rest) if calls else ([], content)

    def parse(self, answer: str, tools: Tools | None = None) -> tuple[list[ToolCall], str]:
        """The calls in a text that has its special tokens, and the rest of it."""
        from transformers.utils.chat_parsing.response_parser import parse_response
        from transformers.utils.chat_parsing.response_templates import load_response_template

        if self._response_template is None:
            rest = {"repeats": True, "join": "", "content_args": {"strip": False}}
            fields = {"tool_calls": {**self._format.field, "repeats": True}, "content": rest}
            self._response_template = load_response_template({"start_anchor_pattern": r"\A", "fields": fields})
        try:
            message = parse_response(self._format.normalise(answer), self._response_template, prefix="")
            found = (call for part in message.get("tool_calls", ()) for call in _listed(part))
            calls = list(map(as_tool_call, found))
        except (ValueError, KeyError, RecursionError):
            return [], answer
        if self._format.field.get("content") == "xml-inline":
            calls = [_with_typed_arguments(call, tools if self._format.has_text_values else None) for call in calls]
        return calls, re.sub(self._no_content, "", message.get("content", "")).strip()


_PARSERS: WeakKeyDictionary[Any, ToolCallParser] = WeakKeyDictionary()


def _templates(tokenizer: Any) -> tuple[Any, Any]:
    return tokenizer.chat_template, vars(tokenizer).get("response_template")


def tool_call_parser(tokenizer: Any) -> ToolCallParser:
    parser = _PARSERS.get(tokenizer)
    if parser is None or parser.made_from != _templates(tokenizer):
        parser = _PARSERS[tokenizer] = ToolCallParser(tokenizer)
    return parser


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list) else [value]


def as_tool_call(call: Any) -> ToolCall:
    """A call in OpenAI's form or a bare one, whose arguments may be JSON text. Anything else is a ValueError."""
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call must have a name and arguments, not {call!r:.60}")
    arguments = function.get("arguments", function.get("parameters")) or {}
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of a tool call must be a JSON object, not {arguments!r:.60}")
    return {"name": function["name"], "arguments": dict(arguments)}


def _with_typed_arguments(call: ToolCall, tools: Tools | None) -> ToolCall:
    from transformers.utils import get_json_schema

    schemas = (tool if isinstance(tool, Mapping) else get_json_schema(tool) for tool in tools or ())
    functions = (schema.get("function") or schema for schema in schemas)
    parameters = next((f.get("parameters") for f in functions if f.get("name") == call["name"]), None) or {}
    properties = parameters.get("properties") or {}
    return call | {"arguments": {key: _typed(text, properties.get(key)) for key, text in call["arguments"].items()}}


def _declared_types(schema: Any) -> list[str]:
    if not isinstance(schema, Mapping):
        return []
    alternatives = (name for other in schema.get("anyOf") or () for name in _declared_types(other))
    return [*_listed(schema.get("type") or []), *alternatives, *["null"] * bool(schema.get("nullable"))]


def _typed(text: str, schema: Any) -> Any:
    """The value that `text` spells in JSON or in Python, unless the parameter takes a string and no such value."""
    types = _declared_types(schema)
    for read in (json.loads, ast.literal_eval) if types != ["string"] else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(read(text), allow_nan=False))
            fits = "string" not in types or any(isinstance(value, _JSON_TYPES.get(name, ())) for name in types)
            return value if fits else text
    return text
