"""The options of `complete`, `chat` and `stream`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field
from typing_extensions import TypedDict

from modeling.errors import ModelingError
from modeling.options.definition import Bool, Count, Float, Int, Str, model_of, option

StopString: TypeAlias = Annotated[Str, Field(min_length=1, max_length=1024)]
Tools: TypeAlias = Sequence[Mapping[str, Any] | Callable[..., Any]]


class TruncationKeywords(TypedDict, total=False):
    """Applied after temperature, in this order."""

    top_k: Annotated[Int | None, option(0, "Sample among so many likeliest tokens. 0 is off", ge=0)]
    top_p: Annotated[Float | None, option(1.0, "Sample among the likeliest tokens that sum to this", gt=0, le=1)]
    min_p: Annotated[Float | None, option(0.0, "Drop tokens below this share of the likeliest one", ge=0, le=1)]


class PenaltyKeywords(TypedDict, total=False):
    """Applied before temperature."""

    repetition_penalty: Annotated[
        Float | None, option(1.0, "As in transformers, over prompt and output", ge=1e-6, le=1e6)
    ]
    presence_penalty: Annotated[
        Float | None, option(0.0, "Subtracted once from the logit of each token in the output", ge=-1e6, le=1e6)
    ]
    frequency_penalty: Annotated[
        Float | None, option(0.0, "Subtracted for each occurrence of a token in the output", ge=-1e6, le=1e6)
    ]


class SamplingKeywords(TruncationKeywords, PenaltyKeywords, total=False):
    """All that shapes the distribution of the next token."""

    temperature: Annotated[Float | None, option(0.0, "0 is greedy, whatever truncation and seed are", ge=0, le=1e6)]


class LogprobKeywords(TypedDict, total=False):
    logprobs: Annotated[Bool, option(False, "Return the log-probability of each output token")]
    top_logprobs: Annotated[
        Int | None, option(0, "Return {id: logprob} of so many likeliest possible tokens at each step", ge=0, le=1024)
    ]
    logprobs_mode: Annotated[
        Literal["raw", "processed"] | None,
        option("raw", "The model's distribution, or the one after constraint, penalties, temperature and truncation"),
    ]


class StopKeywords(TypedDict, total=False):
    stop: Annotated[
        StopString | Sequence[StopString] | None,
        option((), "End the output before these strings. One that is a special token counts as EOS"),
    ]
    stop_token_ids: Annotated[Int | Sequence[Int] | None, option((), "More ids that count as EOS, despite ignore_eos")]
    ignore_eos: Annotated[Bool, option(False, "Go on past the model's EOS ids")]


class ConstraintKeywords(TypedDict, total=False):
    """Structured output. A request takes one of them. In Python each may be a list with one value for each prompt."""

    json_schema: Annotated[Any, option(None, "Generate JSON of this schema: a dict, JSON text or a pydantic class")]
    regex: Annotated[Any, option(None, "Generate a whole match, in the syntax of Rust's regex crate")]
    choices: Annotated[Any, option(None, "Generate one of these strings")]
    grammar: Annotated[Any, option(None, "Generate a sentence of this Lark or GBNF grammar")]


class TemplateKeywords(TypedDict, total=False):
    """Variables of the chat template. One that the template never reads is refused."""

    enable_thinking: Annotated[Bool | None, option(None, "Let a reasoning model think. Left out, the template decides")]
    chat_template_kwargs: Annotated[
        Mapping[Str, Any] | None, option(None, "Other variables of the template, such as reasoning_effort")
    ]


class ToolKeywords(TemplateKeywords, total=False):
    tools: Annotated[Tools | None, option(None, "JSON schemas or functions for the template, as in transformers")]


class CompletionKeywords(SamplingKeywords, LogprobKeywords, StopKeywords, ConstraintKeywords, total=False):
    max_new_tokens: Annotated[
        Count | Sequence[Count] | None, option(256, "For all prompts, or one for each. The context's end also stops")
    ]
    seed: Annotated[
        Int | Sequence[Int] | None, option(None, "For all prompts, or one for each. Left out, torch's generator draws")
    ]
    n: Annotated[Count | None, option(1, "Samples of each prompt. They share one prefill")]


class ChatKeywords(CompletionKeywords, ToolKeywords, total=False):
    pass


class _PerTokenKeywords(SamplingKeywords, LogprobKeywords, total=False):
    pass


class SamplingParams(model_of(_PerTokenKeywords)):  # type: ignore[misc]
    """What the sampler knows of a request."""

    def model_post_init(self, _: Any) -> None:
        if self.logprobs_mode != "raw" and not (self.logprobs or self.top_logprobs):
            raise ModelingError(f"logprobs_mode={self.logprobs_mode!r} needs logprobs=True or top_logprobs.")


class CompletionOptions(model_of(CompletionKeywords)):  # type: ignore[misc]
    @property
    def sampling(self) -> SamplingParams:
        return SamplingParams(**self.given(SamplingParams.model_fields))


TemplateOptions = model_of(ToolKeywords)

GREEDY = SamplingParams.model_construct()
SAMPLING, TRUNCATION, PENALTIES, CONSTRAINTS = (
    tuple(keywords.__annotations__)
    for keywords in (SamplingKeywords, TruncationKeywords, PenaltyKeywords, ConstraintKeywords)
)
