"""The logits processors of transformers that the options of `generate` stand for."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.api.hf.generation_config import GenerateSettings
from modeling.api.text.prompts import checked_ids
from modeling.arrays import Array
from modeling.engine.scheduling.scheduler import not_finite
from modeling.errors import ModelingError
from modeling.kernels.reference.sampling import SETTINGS

_NAMING_TOKENS: tuple[str, ...] = (
    "sequence_bias",
    "bad_words_ids",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
)
_NAMING_TOKENS += ("forced_bos_token_id",)


def logits_processors(
    settings: GenerateSettings, width: int, vocabulary: int, device: torch.device, warp: Any = None
) -> list[Any]:
    """The processors that `settings` ask for, in transformers' order, for a padded prompt of `width`.

    `warp` is a processor to stand for those of temperature, top-k, top-p and min-p.
    """
    from transformers.generation import logits_process as lp

    for name in filter(settings.is_set, _NAMING_TOKENS):
        checked_ids(list(_ids_in(settings[name], with_biases=name == "sequence_bias")), vocabulary, name)
    eos = list(settings.eos)
    length = width + settings.new_tokens(width)
    beams = settings["num_beams"]
    kept = 1 if beams == 1 else max(2, len(eos) + 1)  # Each beam needs a token that does not end it.
    rules: dict[str, Callable[[Any], Any]] = {
        "sequence_bias": lp.SequenceBiasLogitsProcessor,
        "repetition_penalty": lambda value: lp.RepetitionPenaltyLogitsProcessor(float(value)),
        "no_repeat_ngram_size": lp.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda value: lp.NoBadWordsLogitsProcessor(value, eos or None),
        "min_length": lambda value: lp.MinLengthLogitsProcessor(value, eos, device) if eos else None,
        "min_new_tokens": lambda value: (
            lp.MinNewTokensLengthLogitsProcessor(width, value, eos, device) if eos else None
        ),
        "prefix_allowed_tokens_fn": lambda value: lp.PrefixConstrainedLogitsProcessor(
            _checked(value, vocabulary), beams
        ),
        "forced_bos_token_id": lp.ForcedBOSTokenLogitsProcessor,
        "forced_eos_token_id": lambda value: lp.ForcedEOSTokenLogitsProcessor(length, value, device),
        "remove_invalid_values": lambda _: lp.InfNanRemoveLogitsProcessor(),
        "exponential_decay_length_penalty": lambda value: lp.ExponentialDecayLengthPenalty(value, eos, width),
        "suppress_tokens": lambda value: lp.SuppressTokensLogitsProcessor(value, device),
        "begin_suppress_tokens": lambda value: lp.SuppressTokensAtBeginLogitsProcessor(value, width, device),
    }
    warpers: dict[str, Callable[[Any], Any]] = {
        "temperature": lambda value: lp.TemperatureLogitsWarper(float(value)),
        "top_k": lambda value: lp.TopKLogitsWarper(value, min_tokens_to_keep=kept) if value else None,
        "top_p": partial(lp.TopPLogitsWarper, min_tokens_to_keep=kept),
        "min_p": partial(lp.MinPLogitsWarper, min_tokens_to_keep=kept),
        "typical_p": partial(lp.TypicalLogitsWarper, min_tokens_to_keep=kept),
        "epsilon_cutoff": partial(lp.EpsilonLogitsWarper, min_tokens_to_keep=kept),
        "eta_cutoff": partial(lp.EtaLogitsWarper, min_tokens_to_keep=kept, device=device),
    }
    processors = with_custom(make_hooks(settings, rules), settings, "logits_processor")
    if warp:
        processors.append(warp)
        warpers = {name: make for name, make in warpers.items() if name not in SETTINGS}
    processors += make_hooks(settings, warpers) if settings["do_sample"] else []
    return [*processors, lp.LogitNormalization()] if settings["renormalize_logits"] else processors


def apply_processor(processor: Any, ids: Tensor | Array, scores: Tensor) -> Tensor:
    """The new scores of a whole batch. A caller's processor may overwrite the old ones."""
    result = processor(ids, scores)
    if not isinstance(result, Tensor) or result.shape != scores.shape:
        raise ModelingError(f"A logits processor returned {describe(result)}, not {describe(scores)}.")
    return result


def check_peaks(logits: Array, scores: Array) -> None:
    """Takes the largest logit and the largest score of each row."""
    if not np.isfinite(logits).all():
        raise not_finite()
    if not np.isfinite(scores).all():
        raise ModelingError("The logits processors leave no token to choose, or give scores that are not finite.")


def describe(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.60}"


def _ids_in(value: Any, with_biases: bool) -> Iterator[Any]:
    """What should be the token ids of a setting, however it nests them."""
    if isinstance(value, list | tuple | range | set | Mapping):
        for item in value:
            yield from _ids_in(item, with_biases)
    elif not (with_biases and isinstance(value, float)):
        yield value


def _checked(allowed: Any, vocabulary: int) -> Callable[[int, torch.Tensor], list[int]]:
    if not callable(allowed):
        raise ModelingError(f"prefix_allowed_tokens_fn must be callable, not {allowed!r:.60}.")

    def checked(row: int, ids: torch.Tensor) -> list[int]:
        if not len(tokens := checked_ids(allowed(row, ids), vocabulary, "The result of prefix_allowed_tokens_fn")):
            raise ModelingError(f"prefix_allowed_tokens_fn allows no token for row {row}.")
        return tokens.tolist()

    return checked


def make_hooks(settings: GenerateSettings, makers: Mapping[str, Callable[[Any], Any]]) -> list[Any]:
    """The processor or stopping criterion of each option that is set."""
    hooks = []
    for name, make in makers.items():
        if name == "top_k" or settings.is_set(name):  # The one default that has an effect.
            try:
                hooks.append(make(settings[name]))
            except (ValueError, TypeError, RuntimeError, AttributeError) as error:
                raise ModelingError(f"{name}={settings[name]!r:.60} cannot be used: {error}") from error
    return [hook for hook in hooks if hook is not None]


def with_custom(built_in: list[Any], settings: GenerateSettings, name: str) -> list[Any]:
    """As in transformers, a caller's object takes the place of the one of its class that an option made."""
    custom = [] if settings[name] is None else settings[name]
    if not isinstance(custom, list | tuple) or not all(map(callable, custom)):
        raise ModelingError(f"{name} must be a list of callables, not {custom!r:.60}.")
    kept = [next((supplied for supplied in custom if type(supplied) is type(hook)), hook) for hook in built_in]
    return kept + [supplied for supplied in custom if supplied not in kept]
