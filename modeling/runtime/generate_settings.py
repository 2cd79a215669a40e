"""The options of `generate`: which are known, and the transformers processors and criteria that they stand for."""

from collections.abc import Mapping
from typing import Any

import torch

from modeling import checks
from modeling.errors import ModelingError, unknown
from modeling.loading.generation import token_ids
from modeling.runtime.padded import refuse_unimplemented
from modeling.runtime.request import Sampling

_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_HOST_SAMPLING = {"typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0}
_HOST_RULES = {
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("sequence_bias", "bad_words_ids", "forced_eos_token_id", "suppress_tokens")),
    **dict.fromkeys(("begin_suppress_tokens", "prefix_allowed_tokens_fn", "logits_processor")),
}
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("max_new_tokens", "max_length", "max_time", "eos_token_id", "pad_token_id")),
    **dict.fromkeys(("stop_strings", "tokenizer", "stopping_criteria", "streamer")),
    **dict.fromkeys(("do_sample", "return_dict_in_generate", "output_scores", "output_logits"), False),
    "repetition_penalty": 1.0,
    "num_return_sequences": 1,
    **(_SAMPLING | _HOST_SAMPLING | _HOST_RULES),
}
# Not implemented, but old config files spell out the value that turns each off.
_OFF: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "length_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("early_stopping", "diversity_penalty", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("remove_invalid_values", "renormalize_logits", "token_healing", "synced_gpus"), False),
    "output_hidden_states": False,
    "guidance_scale": 1,
}
_WITHOUT_EFFECT = ("bos_token_id", "use_cache", "transformers_version", "disable_compile", "chat_format")
_EXACT_CACHES = ("dynamic", "static", "hybrid", "sliding_window")


def config_values(config: Any) -> dict[str, Any]:
    if not hasattr(config, "to_dict"):
        raise ModelingError(f"generation_config must be a GenerationConfig, not a {type(config).__name__}.")
    return {name: value for name, value in vars(config).items() if value is not None and not name.startswith("_")}


class Settings(dict[str, Any]):
    """The call's options over its generation_config, over the model's, over the defaults of transformers."""

    def __init__(self, stored: Any, options: Mapping[str, Any]) -> None:
        super().__init__(DEFAULTS)
        options = refuse_unimplemented(options)
        passed = options.pop("generation_config", None)
        given = config_values(stored) | ({} if passed is None else config_values(passed))
        if options.get("max_length") is not None:
            given.pop("max_new_tokens", None)
        for name, value in refuse_unimplemented(given | options).items():
            if name in DEFAULTS:
                self[name] = DEFAULTS[name] if value is None else value
            elif name in _OFF and value not in (None, _OFF[name]):
                raise ModelingError(f"generate does not implement {name}={value!r}. Pass {name}={_OFF[name]!r}.")
            elif name not in (*_OFF, *_WITHOUT_EFFECT) and (
                name != "cache_implementation" or value not in (None, *_EXACT_CACHES)
            ):
                if name in options and (value is not None or name not in given):
                    raise unknown("generation option", name, DEFAULTS)
                if value is not None:
                    raise ModelingError(
                        f"The generation config sets {name}, which is not implemented. Pass {name}=None."
                    )
        for name in ("do_sample", "return_dict_in_generate", "output_scores", "output_logits"):
            checks.flag(name, self[name])
        self.copies = checks.integer("num_return_sequences", self["num_return_sequences"], least=1)
        if self.copies > 1 and not self["do_sample"]:
            raise ModelingError("num_return_sequences above 1 needs do_sample=True.")
        if self["do_sample"]:
            checks.positive("With do_sample, temperature", self["temperature"])
        random = {name: self[name] for name in _SAMPLING if self["do_sample"]}
        self.sampling = Sampling(repetition_penalty=self["repetition_penalty"], **random)
        self.eos = token_ids(self["eos_token_id"], "eos_token_id")
        self.pad = (*token_ids(self["pad_token_id"], "pad_token_id"), *self.eos, 0)[0]

    def is_set(self, name: str) -> bool:
        return bool(self[name] != DEFAULTS[name] and self[name] != [])

    @property
    def needs_scores(self) -> bool:
        """Whether the host must see the whole batch's scores before each choice."""
        shown = self["return_dict_in_generate"] and (self["output_scores"] or self["output_logits"])
        return shown or any(map(self.is_set, _HOST_RULES | (_HOST_SAMPLING if self["do_sample"] else {})))

    def new_tokens(self, width: int) -> int:
        if self["max_new_tokens"] is not None:
            return checks.integer("max_new_tokens", self["max_new_tokens"], least=1)
        if self["max_length"] is not None:
            return checks.integer("max_length, which counts the prompt,", self["max_length"], least=width + 1) - width
        return 20

    def processors(self, width: int, device: torch.device) -> list[Any]:
        """In the order of transformers."""
        from transformers.generation import logits_process as lp

        eos = list(self.eos)
        makers: dict[str, Any] = {
            "sequence_bias": lp.SequenceBiasLogitsProcessor,
            "repetition_penalty": lambda value: lp.RepetitionPenaltyLogitsProcessor(float(value)),
            "no_repeat_ngram_size": lp.NoRepeatNGramLogitsProcessor,
            "bad_words_ids": lambda value: lp.NoBadWordsLogitsProcessor(value, eos or None),
            "min_length": lambda value: lp.MinLengthLogitsProcessor(value, eos, device) if eos else [],
            "min_new_tokens": lambda n: lp.MinNewTokensLengthLogitsProcessor(width, n, eos, device) if eos else [],
            "prefix_allowed_tokens_fn": lambda value: lp.PrefixConstrainedLogitsProcessor(value, 1),
            "forced_eos_token_id": lambda i: lp.ForcedEOSTokenLogitsProcessor(
                width + self.new_tokens(width), i, device
            ),
            "suppress_tokens": lambda value: lp.SuppressTokensLogitsProcessor(value, device),
            "begin_suppress_tokens": lambda value: lp.SuppressTokensAtBeginLogitsProcessor(value, width, device),
            "logits_processor": list,
        }
        names = [name for name in makers if self.is_set(name)]
        if self["do_sample"]:
            warpers: dict[str, Any] = {
                "temperature": lambda value: lp.TemperatureLogitsWarper(float(value)),
                "top_k": lambda value: lp.TopKLogitsWarper(value) if value else [],
                "top_p": lp.TopPLogitsWarper,
                "min_p": lp.MinPLogitsWarper,
                "typical_p": lp.TypicalLogitsWarper,
                "epsilon_cutoff": lp.EpsilonLogitsWarper,
                "eta_cutoff": lambda value: lp.EtaLogitsWarper(value, device=device),
            }
            makers, names = makers | warpers, names + [name for name in warpers if name == "top_k" or self.is_set(name)]
        return self._make(makers, names)

    def criteria(self, own_tokenizer: Any) -> list[Any]:
        tokenizer = own_tokenizer if self["tokenizer"] is None else self["tokenizer"]
        if not (names := [name for name in ("max_time", "stop_strings", "stopping_criteria") if self.is_set(name)]):
            return []
        if "stop_strings" in names and tokenizer is None:
            raise ModelingError("stop_strings need a tokenizer, and this model has none. Pass tokenizer=.")
        from transformers.generation.stopping_criteria import MaxTimeCriteria, StopStringCriteria

        makers = {
            "max_time": lambda value: MaxTimeCriteria(checks.positive("max_time", value)),
            "stop_strings": lambda value: StopStringCriteria(tokenizer, value),
            "stopping_criteria": list,
        }
        return self._make(makers, names)

    def _make(self, makers: Mapping[str, Any], names: list[str]) -> list[Any]:
        made: list[Any] = []
        for name in names:
            try:
                own = makers[name](self[name])
            except (ValueError, TypeError, RuntimeError, AttributeError) as error:
                raise ModelingError(f"{name}={self[name]!r:.60} cannot be used: {error}") from error
            made += own if isinstance(own, list) else [own]
        return made
