"""A model for lm-evaluation-harness. Importing this module registers it under the name "modeling"."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

import lm_eval.models  # noqa: F401  The built-in models load only into an empty registry, so they must come first.
import numpy as np
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm.auto import tqdm

from modeling import checks
from modeling.api import calls, scoring
from modeling.api.completion import Completion
from modeling.api.hf.generation_config import DEFAULTS, GenerateSettings
from modeling.api.language_model import LanguageModel, internals
from modeling.api.load import from_pretrained
from modeling.api.perplexity import windows
from modeling.api.scoring import Score, Scored
from modeling.api.text.boundary import encode_pair
from modeling.api.text.chat_template import render, take_template_variables
from modeling.api.text.detokenizer import checked_stops, decode
from modeling.api.text.prompts import PromptEncoder
from modeling.engine.sampling.sampler import fresh_seeds
from modeling.errors import ModelingError
from modeling.evaluation.data.examples import Example
from modeling.evaluation.splitting import share_out
from modeling.evaluation.store import digest
from modeling.loading.generation import token_ids
from modeling.loading.source import Source
from modeling.loading.tokenizers.tokenizer import load_tokenizer
from modeling.options.loading import LoadOptions
from modeling.options.sampling import CONSTRAINTS, SAMPLING, StopKeywords
from modeling.parallel.world import with_spare_ranks

T = TypeVar("T")
REQUESTS_A_CALL = 2048
_SHARES_A_COPY = 4
"""Requests are cut in sorted order, so with one share each a copy could get all of the slowest task."""
_HOLD_ANYWAY = {
    "backend": ("default", "causal"),
    "use_fast_tokenizer": (True,),
    "truncation": (False,),
    "logits_cache": (True, False),
    "parallelize": (False,),
    "softmax_dtype": ("float32",),
}
"""Arguments of the harness's `hf` model, with the values that ask for what is done here in any case."""
_BEYOND_GENERATE = {*SAMPLING, *CONSTRAINTS, *StopKeywords.__annotations__} - DEFAULTS.keys()
"""The options of `complete` that transformers' `generate` lacks. A task's generation_kwargs may set them too."""
_log = logging.getLogger("lm_eval.modeling")


class _HarnessPrompts(PromptEncoder):
    """Encodes with the special tokens that the harness asks for."""

    def __init__(self, base: PromptEncoder, add_bos_token: bool | None, prefix_token_id: int | None) -> None:
        super().__init__(base.tokenizer, base.vocabulary, base.context, base.adapter)
        self._special = add_bos_token is not False
        self._prefix = (
            base.opening("a request") if prefix_token_id is None else base.ids([prefix_token_id], "the prefix")
        )
        self._prefix_text = base.tokenizer.decode(self._prefix.tolist())

    def opening(self, what: str) -> Any:
        return self._prefix

    def encode(self, prompt: Any, what: str, special_tokens: bool = True) -> Any:
        opened = isinstance(prompt, str) and prompt.startswith(self._prefix_text)
        return super().encode(prompt, what, special_tokens and self._special and not opened)


class RankLM(TemplateLM):
    """Computes all the requests that it is given. `pretrained` is what `from_pretrained` takes, or a loaded model.

    `peft` is an adapter to load on top. Batches are formed by the engine, so `batch_size` and `max_batch_size`, which
    the harness always passes, have no say. `options` go to `from_pretrained`.
    """

    def __init__(
        self,
        pretrained: str | LanguageModel | None = None,
        peft: str | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        tokenizer: Any = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if pretrained is None:
            raise ModelingError("Name the model, as in --model_args pretrained=FOLDER_OR_HUB_ID.")
        for name, values in _HOLD_ANYWAY.items():
            if (value := options.pop(name, None)) not in (None, *values):
                raise ModelingError(f"{name}={value!r} is not implemented, only {' or '.join(map(repr, values))}.")
        if options.get("revision") is not None:  # The harness parses one that is all digits as a number.
            options["revision"] = str(options["revision"])
        self._variables = take_template_variables(
            {"enable_thinking": enable_thinking, "chat_template_kwargs": chat_template_args}
        )
        self._thinks = bool(enable_thinking)
        self._think_end = int(think_end_token) if str(think_end_token).isdecimal() else think_end_token  # type: ignore[arg-type]
        if enable_thinking and think_end_token is None:
            raise ModelingError("enable_thinking=True needs think_end_token, such as </think>, to find the answer.")
        if isinstance(pretrained, LanguageModel):
            if options:
                raise ModelingError(f"{', '.join(options)} cannot be applied to a model that is loaded already.")
            self.lm = pretrained.to(device) if device else pretrained
        else:
            # The harness's command line says cuda:0 unless it is told otherwise, even with no GPU or under torchrun.
            options = with_spare_ranks(options)
            has_choice = torch.cuda.is_available() and LoadOptions(**options).processes == 1
            device_is_default = device is None or (device == "cuda:0" and not has_choice)
            self.lm = from_pretrained(pretrained, device="auto" if device_is_default else str(device), **options)
        if peft:
            self.lm.load_adapter(peft)
        if isinstance(tokenizer, str | os.PathLike):
            hub = {name: options[name] for name in ("token", "cache_dir", "local_files_only") if name in options}
            source = Source(tokenizer, **hub)
            if (tokenizer := load_tokenizer(source, None if "config.json" in source else self.lm.config)) is None:
                raise ModelingError(f"{source} holds no tokenizer.")
        if tokenizer is not None:
            self.lm.tokenizer = tokenizer
        prompts = internals(self.lm).adapters.one()
        self.tokenizer, context = prompts.need_tokenizer("lm-eval"), prompts.context
        self.max_length = context if max_length is None else checks.integer("max_length", max_length, least=2)
        if self.max_length > context:
            raise ModelingError(f"max_length={max_length} is more than the model's context length of {context}.")
        self._device, self._special_tokens = self.lm.device, (add_bos_token, prefix_token_id)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        return {"model_num_parameters": self.lm.num_parameters(), "model_dtype": str(self.lm.dtype)}

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return render(
            self._prompts().need_tokenizer("Chat"),
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._variables,
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._prompts().encode(string, "a request", add_special_tokens is not False).tolist()

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if self._thinks:
            raise ModelingError("enable_thinking=True suits only generative tasks: here no reasoning would be written.")
        results: dict[int, tuple[float, bool]] = {}
        # Sorted, so that requests with one context fall into one call.
        for batch in _batches(sorted(range(len(requests)), key=lambda i: requests[i].args), disable_tqdm):
            prompts, pairs = self._prompts(), [requests[i].args for i in batch]
            prompts.prepare(text for context, ending in pairs for text in (context.rstrip(), context + ending))
            sequences = [
                encode_pair(prompts, context, ending, _name(requests[i]), "lm-eval")
                for i, (context, ending) in zip(batch, pairs, strict=True)
            ]
            for index, score in zip(batch, self._score(sequences), strict=True):
                results[index] = (score.logprob, score.is_greedy)
                self.cache_hook.add_partial("loglikelihood", requests[index].args, results[index])
        return [results[index] for index in range(len(requests))]

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        prompts = self._prompts()
        sequences = [encode_pair(prompts, context, ending, "a request") for _, context, ending in requests]
        return [(score.logprob, score.is_greedy) for score in self._score(sequences)]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        results = []
        for batch in _batches(requests, disable_tqdm):
            prompts, text_windows = self._prompts(), []
            prompts.prepare(request.args[0] for request in batch)
            for request in batch:
                tokens = np.concatenate([prompts.opening(""), prompts.encode(request.args[0], _name(request))])
                text_windows.append(list(windows(Scored(tokens, 1, prompts.adapter), self.max_length, self.max_length)))
            scores = iter(self._score([window for part in text_windows for window in part]))
            for request, part in zip(batch, text_windows, strict=True):
                results.append(float(sum(next(scores).logprob for _ in part)))
                self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
        return results

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        groups: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(json.dumps(request.args[1], sort_keys=True, default=str), []).append(index)
        results = [""] * len(requests)
        for group in groups.values():
            options = self._completion_options(requests[group[0]].args[1])
            until = options["stop"]
            if self._think_end is not None:  # Stop strings are for the answer, not for the reasoning before it.
                options["stop"] = [text for text in until if text in self.tokenizer.all_special_tokens]
            if (tokens_left := self.max_length - options["max_new_tokens"]) < 1:
                raise ModelingError(
                    f"max_gen_toks={options['max_new_tokens']} leaves no room in {self.max_length} tokens."
                )
            for batch in _batches(group, disable_tqdm):
                prompts = self._prompts()
                prompts.prepare(requests[index].args[0] for index in batch)
                encoded = [prompts.encode(requests[index].args[0], _name(requests[index])) for index in batch]
                _warn_if_cut(sum(len(ids) > tokens_left for ids in encoded), tokens_left)
                outputs = self.lm.complete(
                    [ids[-tokens_left:] if len(ids) else prompts.opening("") for ids in encoded], **options
                )
                for index, output in zip(batch, outputs, strict=True):
                    results[index] = self._answer(output, until)
                    self.cache_hook.add_partial("generate_until", requests[index].args, results[index])
        return results

    def _answer(self, output: Completion, until: list[str]) -> str:
        """As the `hf` model makes it: the output is decoded apart from its prompt, and cut after its reasoning."""
        ids, end = output.token_ids[: -1 if output.finish_reason == "eos" else None], self._think_end
        if isinstance(end, int):
            last = max((idx for idx, token in enumerate(ids) if token == end), default=-1)
            return postprocess_generated_text(decode(self.tokenizer, np.array(ids[last + 1 :])).lstrip(), until, None)
        return postprocess_generated_text(decode(self.tokenizer, np.array(ids)), until, end)

    def _prompts(self) -> PromptEncoder:
        return _HarnessPrompts(internals(self.lm).adapters.one(), *self._special_tokens)

    def _score(self, sequences: Sequence[Scored]) -> list[Score]:
        """Like the harness, this keeps the end of a sequence that is too long."""
        cuts = [max(len(sequence.tokens) - 1 - self.max_length, 0) for sequence in sequences]
        if any(cut >= sequence.start for cut, sequence in zip(cuts, sequences, strict=True)):
            raise ModelingError(f"A continuation is longer than max_length={self.max_length}.")
        _warn_if_cut(sum(map(bool, cuts)), self.max_length)
        kept = [Scored(s.tokens[cut:], s.start - cut, s.adapter) for cut, s in zip(cuts, sequences, strict=True)]
        engine = internals(self.lm).engine
        return calls.run(engine, scoring.score(engine, kept))

    def _completion_options(self, gen_kwargs: dict[str, Any]) -> dict[str, Any]:
        """A task's options over the model's generation config, as the harness's `hf` model has it."""
        options = dict(normalize_gen_kwargs(gen_kwargs, 256))
        until, count = [text for text in options.pop("until") if text], options.pop("max_gen_toks")
        beyond_generate = {name: options.pop(name) for name in _BEYOND_GENERATE & options.keys()}
        until += checked_stops("stop", beyond_generate.get("stop", []))
        settings = GenerateSettings(self.lm.generation_config, options)
        if settings.needs_scores or settings.copies > 1 or options.keys() & {"max_length", "stop_strings", "max_time"}:
            raise ModelingError(f"The generation options {options} go beyond sampling, which is not implemented.")
        vocabulary = self._prompts().vocabulary
        ends = [i for i in (self.eot_token_id, *settings.eos) if i is not None and i < vocabulary]
        ends = [] if beyond_generate.get("ignore_eos") else ends
        ends += token_ids(beyond_generate.get("stop_token_ids"), "stop_token_ids")
        ending = {"max_new_tokens": count, "stop": until, "stop_token_ids": ends}
        return settings.sampling.given() | beyond_generate | ending


@register_model("modeling")
class ModelingLM(RankLM):
    """Under torchrun, each copy of the model computes a share of the requests, and every rank gets all the results.

    The harness's own way, a share of the documents for each rank, would draw other shots than one process does.
    """

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        return self._shared_out(super().loglikelihood, requests, disable_tqdm)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        return self._shared_out(super().loglikelihood_rolling, requests, disable_tqdm)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        return self._shared_out(super().generate_until, requests, disable_tqdm)

    def _shared_out(self, compute: Callable[..., list[T]], requests: Sequence[Any], quiet: bool) -> list[T]:
        engine = internals(self.lm).engine
        ranks, (copy, copies) = engine.world.all_ranks, engine.world.dp_rank_and_size
        if copies == 1:
            return compute(requests, quiet or ranks.rank > 0)
        # After a crash, the harness's cache of each rank leaves it other requests.
        is_alike = len(set(ranks.gather("lm-eval", digest([request.args for request in requests])))) == 1
        contexts = [Example("", ("",), request.args[0]) for request in requests]
        shares = share_out(contexts, copies * _SHARES_A_COPY)[copy::copies] if is_alike else [range(len(requests))]
        indices, seed = list(chain(*shares)), fresh_seeds(copies)[copy]
        with ranks.fail_together("lm-eval"), torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(seed)  # The harness gives every rank the same.
            try:
                computed = compute([requests[index] for index in indices], quiet or ranks.rank > 0)
            finally:
                engine.barrier("lm-eval")
        results = dict(zip(indices, computed, strict=True))
        for of_rank in ranks.gather("lm-eval", results) if is_alike else ():
            results |= of_rank
        return [results[index] for index in range(len(requests))]


def _name(request: Any) -> str:
    return f"document {request.doc_id} of {request.task_name}"


def _warn_if_cut(count: int, tokens_left: int) -> None:
    if count:
        _log.warning("%d request(s) are longer than %d tokens, and lose their start.", count, tokens_left)


def _batches(items: Sequence[Any], quiet: bool) -> Iterator[Sequence[Any]]:
    with tqdm(total=len(items), desc="Running requests", disable=quiet) as bar:
        for start in range(0, len(items), REQUESTS_A_CALL):
            yield (batch := items[start : start + REQUESTS_A_CALL])
            bar.update(len(batch))
