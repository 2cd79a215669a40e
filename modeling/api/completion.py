"""The requests behind `complete`, `chat` and `stream`, and the `Completion` of each."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from modeling.api.calls import Call
from modeling.api.text.detokenizer import Continuation, Detokenizer
from modeling.api.text.grammar_mask import GrammarMask
from modeling.api.text.prompts import PromptEncoder, checked_ids
from modeling.api.text.reasoning import reasoning_format
from modeling.api.text.stop_filter import StopStringFilter
from modeling.api.text.structured_output import constraints
from modeling.api.text.tool_calls import ToolCall, tool_call_parser
from modeling.arrays import Array
from modeling.engine.engine import Engine
from modeling.engine.limits import check_free_memory
from modeling.engine.multimodal.prompt import find_images
from modeling.engine.request import Job, Request
from modeling.engine.sampling.sampler import fresh_seeds
from modeling.errors import ModelingError
from modeling.options.sampling import CompletionOptions, Tools

_REQUEST_BYTES = 1024
"""The least that a request and its completion take on the host."""


@dataclass(frozen=True)
class Completion:
    """The output of one request.

    `text` has no special tokens and ends before a stop string; it is empty if the model has no tokenizer. `token_ids`
    ends with the EOS id if one came. `finish_reason` is "eos", "stop" or "length"; or "error" if the request's
    constraint could not be kept, and then `error` says why.

    `reasoning` and `content` are `text` parted at the end of the model's reasoning, without the markers. Where there is
    no reasoning, `reasoning` is None. Output that ends inside its reasoning has an empty `content`.

    `tool_calls` has a {"name", "arguments"} for each call, which `content` leaves out. If one is malformed, the list is
    empty and `content` keeps their text.

    `top_logprobs` has the likeliest ids at each token of the output, in falling order. `prompt_tokens` and
    `output_tokens` count the tokens of each, with those of images and the EOS.
    """

    text: str
    token_ids: list[int]
    finish_reason: str
    logprobs: list[float] | None = None
    reasoning: str | None = field(default=None, compare=False)
    content: str = field(default="", compare=False)
    top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    error: str | None = field(default=None, repr=False)
    prompt_tokens: int = field(default=0, compare=False, repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list, compare=False)
    output_tokens: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        vars(self)["output_tokens"] = len(self.token_ids)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"content": state["text"], "tool_calls": [], **state})  # Earlier pickles have neither.
        self.__post_init__()


def _per_prompt(name: str, value: int | Sequence[int], count: int) -> Sequence[int]:
    if isinstance(value, int):
        return [value] * count
    if len(value) != count:
        raise ModelingError(f"{name} has {len(value)} values for {count} prompts.")
    return value


def _stop_ids(encoder: PromptEncoder, stop_token_ids: Any, stop: Sequence[str]) -> list[int]:
    """`stop_token_ids`, plus the special tokens among the stop strings, which the text would never show."""
    listed = [stop_token_ids] if isinstance(stop_token_ids, int) else list(stop_token_ids)
    ids = checked_ids(listed, encoder.vocabulary, "stop_token_ids").tolist()
    added = encoder.need_tokenizer("A stop string").added_tokens_decoder if stop else {}
    special = {token.content: i for i, token in added.items() if token.special}
    for text in stop:
        if text in special:
            ids.append(special[text])
        elif inner := next((token for token in special if token in text), None):
            raise ModelingError(
                f"The stop string {text!r} holds the special token {inner!r}, which output text leaves out. "
                "Pass that token as a stop string of its own."
            )
    return ids


def _sample_seed(seed: int, sample: int) -> int:
    """The seed of one of `n` samples. The first is that of n=1, and the others are not those of neighbouring seeds."""
    return int.from_bytes(hashlib.blake2b(f"{seed},{sample}".encode(), digest_size=8).digest()) if sample else seed


def make_requests(
    engine: Engine,
    encoders: Sequence[PromptEncoder],
    encoded: Sequence[Array],
    eos: Sequence[int],
    options: Mapping[str, Any],
    stream: bool = False,
) -> list[Request]:
    """The engine's requests: `n` for each prompt. They also end, as "length", where the model's context does."""
    checked = CompletionOptions(**options)
    count = len(encoded)
    sampling, samples = checked.sampling, checked.n
    limits = _per_prompt("max_new_tokens", checked.max_new_tokens, count)
    if checked.seed is None:
        seeds = fresh_seeds(count) if sampling.temperature else [0] * count
    else:
        seeds = list(_per_prompt("seed", checked.seed, count))
    stop = [checked.stop] if isinstance(checked.stop, str) else list(checked.stop)
    ends = {
        encoder: (
            *(() if checked.ignore_eos else (*eos, *encoder.eos_ids, *encoder.tool_call_end_ids)),
            *_stop_ids(encoder, checked.stop_token_ids, stop),
        )
        for encoder in dict.fromkeys(encoders)
    }
    purpose = "Streaming" if stream else "A stop string"
    if stream and samples > 1:
        raise ModelingError("stream yields only text, of one sample. For n, use complete or chat.")
    total = count * samples
    check_free_memory(engine.device, total * _REQUEST_BYTES, f"{total:,} requests", "Ask for fewer at a time.")
    images = [find_images(tokens, encoder.images) for encoder, tokens in zip(encoders, encoded, strict=True)]
    encoded = [
        prompt_images.token_ids if prompt_images else tokens
        for prompt_images, tokens in zip(images, encoded, strict=True)
    ]
    new_constraints = constraints(encoders, encoded, ends, checked.given())
    salt = None if samples == 1 or engine.prefix_cache else object()
    filters = {
        encoder: StopStringFilter(encoder.need_tokenizer(purpose), stop, encoder.vocabulary)
        for encoder in (ends if stop and not stream else ())
    }
    requests = []
    for index, sample in product(range(count), range(samples)):
        encoder, tokens = encoders[index], encoded[index]
        constraint = new_constraint() if (new_constraint := new_constraints[index]) else None
        detokenizer = None
        if stop or stream:
            switch = constraint.spelling if constraint else None
            detokenizer = Detokenizer(encoder.need_tokenizer(purpose), stop, tokens, switch)
        request = Request(
            tokens,
            max_new_tokens=min(limits[index], encoder.context + 1 - len(tokens)),
            sampling=sampling,
            seed=_sample_seed(seeds[index], sample),
            eos=ends[encoder],
            stop_condition=detokenizer,
            stop_filter=None if constraint else filters.get(encoder),
            constraint=constraint,
            cache_salt=salt,
            has_siblings=samples > 1,
            adapter=encoder.adapter,
            images=images[index],
        )
        requests.append(request)
    return requests


def complete(
    encoders: Sequence[PromptEncoder], requests: Sequence[Request], tools: Tools | None = None
) -> Call[list[Completion]]:
    yield Job(requests)
    return completions_of(encoders, requests, tools)


def completions_of(
    encoders: Sequence[PromptEncoder], requests: Sequence[Request], tools: Tools | None = None
) -> list[Completion]:
    """The completions of finished requests, with a warning if any has an error."""
    tokenizers = (encoders[i * len(encoders) // len(requests)].tokenizer for i in range(len(requests)))
    completions = [completion_of(*pair, tools) for pair in zip(tokenizers, requests, strict=True)]
    if errors := [completion.error for completion in completions if completion.error]:
        warnings.warn(f'{len(errors)} of {len(completions)} outputs ended with "error". {errors[0]}', stacklevel=6)
    return completions


def _outcome(request: Request) -> tuple[str, str | None]:
    """The finish reason and the error."""
    assert request.finish_reason
    if request.finish_reason == "eos" and isinstance(request.constraint, GrammarMask):
        return request.constraint.outcome(request.output)
    return request.finish_reason, None


def _texts(tokenizer: Any, request: Request) -> tuple[str, str | None, str]:
    """The text, and its reasoning and content."""
    prompt, constraint = request.tokens[: request.prompt_length], request.constraint
    shown = request.output[: -1 if request.finish_reason == "eos" else None]
    start = constraint.answer_start(request.output) if isinstance(constraint, GrammarMask) else None
    free = shown[:start]  # No marker of reasoning counts inside constrained text.
    detokenizer = request.stop_condition if isinstance(request.stop_condition, Detokenizer) else None
    if request.stop_filter and request.finish_reason != "stop":  # It has not seen the last tokens.
        detokenizer = None
    if detokenizer and start is None:
        text = free_text = detokenizer.text
    else:
        text = free_text = Continuation(tokenizer, prompt).text(free)
    if start is not None and isinstance(constraint, GrammarMask):
        text = detokenizer.text if detokenizer else free_text + constraint.grammar.tokens.text(shown[start:])
    reasoning, content = reasoning_format(tokenizer).split(tokenizer, prompt, free, text[: len(free_text)])
    return text, reasoning, content if start is None else text[len(free_text) :]


def completion_of(tokenizer: Any, request: Request, tools: Tools | None = None) -> Completion:
    """`tools` are those of the prompt. Their schemas type the arguments of calls."""
    text, reasoning, content = ("", None, "") if tokenizer is None else _texts(tokenizer, request)
    finish_reason, error = _outcome(request)
    logprobs = request.logprobs.tolist() if request.sampling.logprobs else None
    top = request.top_logprobs if request.sampling.top_logprobs else None
    token_ids, prompt_tokens = request.output.tolist(), request.prompt_length
    calls = list[ToolCall]()
    if tokenizer is not None and request.constraint is None:
        shown = token_ids[: -1 if request.finish_reason == "eos" else None]
        calls, content = tool_call_parser(tokenizer).split(tokenizer, shown, text, content, tools)
    return Completion(text, token_ids, finish_reason, logprobs, reasoning, content, top, error, prompt_tokens, calls)
