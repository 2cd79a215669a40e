"""inspect-ai's interface to a model, on the async calls. The samples that it runs at once share their steps."""

import json
import uuid
from typing import Any
from weakref import WeakValueDictionary

from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    ChatMessageAssistant,
    ContentReasoning,
    ContentText,
    GenerateConfig,
    Logprob,
    Logprobs,
    ModelAPI,
    ModelOutput,
    ModelUsage,
    StopReason,
    TopLogprob,
)
from inspect_ai.solver._task_state import sample_state
from inspect_ai.tool import ToolCall, ToolChoice, ToolFunction, ToolInfo

from modeling.api.completion import Completion
from modeling.api.language_model import LanguageModel, internals
from modeling.api.load import from_pretrained
from modeling.api.text.chat_template import unread_variables
from modeling.errors import ModelingError, unknown
from modeling.evaluation.store import digest
from modeling.integrations.inspect_ai.messages import as_message, tool_schema, with_tools_as_text
from modeling.options.sampling import SAMPLING, ToolKeywords

MAX_TOKENS = 2048
"""As inspect-ai's other providers of local models have it."""
_OPTIONS = {"max_tokens": "max_new_tokens", "stop_seqs": "stop", "num_choices": "n"}
_OPTIONS |= {
    name: name for name in (*SAMPLING, "seed", "logprobs", "top_logprobs") if name in GenerateConfig.model_fields
}
"""The options of `chat`, by the fields of inspect-ai's config."""
_NOT_IMPLEMENTED = ("best_of", "logit_bias", "prompt_logprobs", "reasoning_tokens", "effort", "verbosity", "modalities")
_LOADED: WeakValueDictionary[str, LanguageModel] = WeakValueDictionary()
"""inspect-ai makes a provider for each role and config, as for a grader. Those of one model share it."""


class ModelingAPI(ModelAPI):
    """The model's arguments are those of `from_pretrained` and of the chat template; or `lm`, a loaded model."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        lm: LanguageModel | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model_name, base_url, api_key, [], config or GenerateConfig())
        self._template_options = {name: options.pop(name) for name in options.keys() & ToolKeywords.__annotations__}
        if lm is not None and options:
            raise ModelingError(f"{', '.join(options)} cannot be applied to a model that is loaded already.")
        key = digest(model_name, sorted(options.items()))
        self.lm = lm or _LOADED.get(key) or _LOADED.setdefault(key, from_pretrained(model_name, **options))
        self._tokenizer = tokenizer = internals(self.lm).adapters.one().need_tokenizer("inspect-ai")
        self._knows_tools = not unread_variables(tokenizer, {"tools": None})
        keys = ("reasoning_content", "reasoning", "thinking")
        template = str(tokenizer.chat_template)
        self._reasoning_key = next((key for key in keys if any(mark + key in template for mark in ".'\"")), None)

    def close(self) -> None:
        del self.lm

    def max_tokens(self) -> int:
        return MAX_TOKENS

    def max_connections(self) -> int:
        return internals(self.lm).engine.layout.requests

    def connection_key(self) -> str:
        return self.model_name

    def collapse_system_messages(self) -> bool:
        return True

    def tool_result_images(self) -> bool:
        return not self._knows_tools

    async def tokenize(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    async def count_text_tokens(self, text: str) -> int:
        return len(await self.tokenize(text))

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        options, schemas = self._options(config), [tool_schema(tool) for tool in tools if tool_choice != "none"]
        messages = [as_message(message, self._reasoning_key) for message in input]
        if self._knows_tools:
            options["tools"] = schemas or None
        else:
            messages = with_tools_as_text(messages, schemas)
        if is_forced := bool(schemas) and tool_choice != "auto":
            options["json_schema"] = _call_schema(schemas, tool_choice)
        try:
            outputs: list[Completion] = await self.lm.achat([messages], **options)
        except ModelingError as error:
            if "the model's context length" not in str(error):
                raise
            return ModelOutput.from_content(self.model_name, str(error), "model_length")
        read, written = outputs[0].prompt_tokens, sum(output.output_tokens for output in outputs)
        return ModelOutput(
            model=self.model_name,
            choices=[self._choice(output, config, bool(schemas), is_forced) for output in outputs],
            usage=ModelUsage(input_tokens=read, output_tokens=written, total_tokens=read + written),
        )

    def _options(self, config: GenerateConfig) -> dict[str, Any]:
        """What the config leaves open follows the generation config, and is sampled, as with inspect-ai's `hf`."""
        for name in _NOT_IMPLEMENTED:
            if getattr(config, name) is not None:
                raise ModelingError(f"{name} is not implemented for the model modeling/{self.model_name}.")
        stored = {name: getattr(self.lm.generation_config, name, None) for name in SAMPLING}
        given = {option: getattr(config, name) for name, option in _OPTIONS.items()}
        options: dict[str, Any] = {"temperature": 1.0, **self._template_options}
        options |= {name: value for name, value in (*stored.items(), *given.items()) if value is not None}
        if config.seed is not None and (state := sample_state()):  # Or else all epochs would be the same.
            options["seed"] = int(digest(config.seed, state.sample_id, state.epoch)[:14], 16)
        if config.top_logprobs:
            options["logprobs"] = True
        if config.response_schema:
            options["json_schema"] = config.response_schema.json_schema.model_dump(exclude_none=True, by_alias=True)
        if config.reasoning_effort == "none":
            options["enable_thinking"] = False
        elif config.reasoning_effort:
            variables = options.get("chat_template_kwargs") or {}
            options["chat_template_kwargs"] = {**variables, "reasoning_effort": config.reasoning_effort}
        return options | (config.extra_body or {})

    def _choice(
        self, output: Completion, config: GenerateConfig, has_tools: bool, is_forced: bool
    ) -> ChatCompletionChoice:
        if output.error:
            raise ModelingError(output.error)
        text, calls = output.content, output.tool_calls
        if is_forced and output.finish_reason == "eos":
            text, calls = "", [json.loads(text)]
        elif calls and not has_tools:
            text, calls = output.text, []
        calls = calls[: 1 if config.parallel_tool_calls is False else None]
        # Mistral's templates take only ids of nine characters.
        tool_calls = [ToolCall(uuid.uuid4().hex[:9], call["name"], call["arguments"]) for call in calls]
        content: Any = (
            [ContentReasoning(reasoning=output.reasoning), ContentText(text=text)] if output.reasoning else text
        )
        reason: StopReason = "tool_calls" if calls else "stop"
        if output.finish_reason == "length":
            is_full = output.prompt_tokens + output.output_tokens > internals(self.lm).engine.context
            reason = "model_length" if is_full else "max_tokens"
        message = ChatMessageAssistant(
            content=content, tool_calls=tool_calls or None, model=self.model_name, source="generate"
        )
        return ChatCompletionChoice(message=message, stop_reason=reason, logprobs=self._logprobs(output))

    def _logprobs(self, output: Completion) -> Logprobs | None:
        if output.logprobs is None:
            return None
        decode, content = self._tokenizer.decode, []
        for idx, (token, logprob) in enumerate(zip(output.token_ids, output.logprobs, strict=True)):
            rivals = output.top_logprobs[idx].items() if output.top_logprobs else ()
            top = [TopLogprob(token=decode([rival]), logprob=value) for rival, value in rivals]
            content.append(Logprob(token=decode([token]), logprob=logprob, top_logprobs=top or None))
        return Logprobs(content=content)


def _call_schema(tools: list[dict[str, Any]], choice: ToolChoice) -> dict[str, Any]:
    """A call that the model must make is generated as JSON, under a constraint."""
    functions = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    if isinstance(choice, ToolFunction):
        if choice.name not in functions:
            raise unknown("tool", choice.name, functions)
        functions = {choice.name: functions[choice.name]}
    closed = {"type": "object", "required": ["name", "arguments"], "additionalProperties": False}
    calls = ({"name": {"const": name}, "arguments": parameters} for name, parameters in functions.items())
    return {"anyOf": [{**closed, "properties": properties} for properties in calls]}
