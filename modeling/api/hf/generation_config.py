"""The options of `generate`: which are known, and how they combine."""

from collections.abc import Mapping
from typing import Any

from modeling import checks
from modeling.api.hf.unimplemented import refuse_unimplemented
from modeling.errors import ModelingError, unknown
from modeling.loading.generation import token_ids
from modeling.options.definition import without_arrays
from modeling.options.sampling import GREEDY, TRUNCATION, SamplingParams

_SAMPLING = {name: getattr(GREEDY, name) for name in TRUNCATION} | {"temperature": 1.0, "top_k": 50}
_HOST_SAMPLING = {"typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0}
_HOST_RULES = {
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("sequence_bias", "bad_words_ids", "forced_eos_token_id", "suppress_tokens")),
    **dict.fromkeys(("exponential_decay_length_penalty", "forced_bos_token_id")),
    **dict.fromkeys(("begin_suppress_tokens", "prefix_allowed_tokens_fn", "logits_processor")),
}
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("max_new_tokens", "max_length", "max_time", "eos_token_id", "pad_token_id")),
    **dict.fromkeys(("stop_strings", "tokenizer", "stopping_criteria", "streamer")),
    **dict.fromkeys(("do_sample", "return_dict_in_generate", "output_scores", "output_logits"), False),
    "repetition_penalty": 1.0,
    **dict.fromkeys(("num_return_sequences", "num_beams"), 1),
    **dict.fromkeys(("early_stopping", "renormalize_logits", "remove_invalid_values"), False),
    "length_penalty": 1.0,
    **(_SAMPLING | _HOST_SAMPLING | _HOST_RULES),
}
_COUNTS = {
    **dict.fromkeys(("max_new_tokens", "max_length", "num_return_sequences", "num_beams"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
}
"""The settings that are counts, with the least value of each."""
# Not implemented, but old config files spell out the value that turns each off.
_OFF: dict[str, Any] = {
    **dict.fromkeys(("num_beam_groups", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("diversity_penalty", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("token_healing", "synced_gpus", "output_hidden_states", "low_memory"), False),
    "guidance_scale": 1,
}
_WITHOUT_EFFECT: tuple[str, ...] = (
    "bos_token_id",
    "use_cache",
    "transformers_version",
    "disable_compile",
    "chat_format",
)
_WITHOUT_EFFECT += ("compile_config", "prefill_chunk_size", "use_model_defaults", "decoder_start_token_id")
_EXACT_CACHES = ("dynamic", "static", "hybrid", "sliding_window", "offloaded", "offloaded_static")


def config_values(config: Any) -> dict[str, Any]:
    if not hasattr(config, "to_dict"):
        raise ModelingError(f"generation_config must be a GenerationConfig, not a {type(config).__name__}.")
    return without_arrays(
        {n: value for n, value in vars(config).items() if value is not None and not n.startswith("_")}
    )


def _refuse_if_effective(name: str, value: Any, in_config: bool, in_call: bool) -> None:
    """Refuse a setting that is not among `DEFAULTS`, unless its value has no effect."""
    if name in _OFF and value not in (None, _OFF[name]):
        raise ModelingError(f"generate does not implement {name}={value!r}. Pass {name}={_OFF[name]!r}.")
    if name in (*_OFF, *_WITHOUT_EFFECT) or (name == "cache_implementation" and value in (None, *_EXACT_CACHES)):
        return
    if in_call and (value is not None or not in_config):
        raise unknown("generation option", name, DEFAULTS)
    if value is not None:
        raise ModelingError(f"The generation config sets {name}, which is not implemented. Pass {name}=None.")


class GenerateSettings(dict[str, Any]):
    """The call's options over its generation_config, over the model's, over the defaults of transformers."""

    def __init__(self, model_config: Any, options: Mapping[str, Any]) -> None:
        super().__init__(DEFAULTS)
        options = without_arrays(refuse_unimplemented(options))
        passed = options.pop("generation_config", None)
        stored = config_values(model_config)
        configured = stored | ({} if passed is None else config_values(passed))
        if options.get("max_length") is not None:
            configured.pop("max_new_tokens", None)
        given = refuse_unimplemented(configured | options)
        for name, value in given.items():
            if name not in DEFAULTS:
                _refuse_if_effective(name, value, name in configured, name in options)
            elif value is not None:
                self[name] = value
        self._asked = {
            n for n, value in given.items() if value is not None and (n in options or value != stored.get(n))
        }
        """What this call says itself. Only that is refused for having no effect, since a user cannot mend the rest."""
        self._check_types()
        self._check_conflicts()
        if given.get("min_new_tokens") is not None:
            self["min_length"] = 0
        self.copies = self["num_return_sequences"]
        random = {name: self[name] for name in _SAMPLING if self["do_sample"]}
        self.sampling = SamplingParams(repetition_penalty=self["repetition_penalty"], **random)
        self.eos, pads = (token_ids(self[name], name) for name in ("eos_token_id", "pad_token_id"))
        self.pad = (*pads, *self.eos, 0)[0]
        self.pad_shows_padding = bool(pads) and self.pad not in self.eos
        """Whether ids that come without a mask are masked where they equal `pad`."""

    def is_set(self, name: str) -> bool:
        return bool(self[name] != DEFAULTS[name] and self[name] != [])

    @property
    def needs_scores(self) -> bool:
        """Whether the host must see the whole batch's scores before each choice."""
        shown = self["return_dict_in_generate"] and (self["output_scores"] or self["output_logits"])
        rules = set(filter(self.is_set, _HOST_RULES | (_HOST_SAMPLING if self["do_sample"] else {})))
        # The engine can hold back an EOS. But with a rule, draws and the penalty on padding are those of transformers.
        if not (self["do_sample"] or self.is_set("repetition_penalty")):
            rules -= {"min_length", "min_new_tokens"}
        return bool(shown or rules)

    def new_tokens(self, width: int) -> int:
        """The most that may follow a padded prompt of `width`."""
        count, length = self["max_new_tokens"], self["max_length"]
        if count is None and length is None:
            count = 20
        elif count is None:
            count = checks.integer("max_length, which counts the prompt,", length, least=width + 1) - width
        elif {"max_length", "max_new_tokens"} <= self._asked and length < width + count:
            raise ModelingError(f"max_length={length} contradicts max_new_tokens={count} after {width} prompt tokens.")
        for name, least in {"min_new_tokens": self["min_new_tokens"], "min_length": self["min_length"] - width}.items():
            if name in self._asked and least > count:
                raise ModelingError(f"{name}={self[name]} asks for more than the {count} new tokens that are allowed.")
        return count

    def _check_types(self) -> None:
        for name in ("do_sample", "return_dict_in_generate", "output_scores", "output_logits"):
            checks.flag(name, self[name])
        for name in ("renormalize_logits", "remove_invalid_values"):
            checks.flag(name, self[name])
        if self["early_stopping"] != "never":
            checks.flag('early_stopping, unless it is "never",', self["early_stopping"])
        checks.number("length_penalty", self["length_penalty"], -30, 30)
        for name in (*_SAMPLING, *_HOST_SAMPLING):
            checks.number(name, self[name])
        for name, least in _COUNTS.items():
            if self[name] is not None:
                checks.integer(name, self[name], least)
        if "pad_token_id" in self._asked:
            checks.integer("pad_token_id", self["pad_token_id"], least=0)
        if (streamer := self["streamer"]) is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise ModelingError(f"streamer must have the methods put and end, and {streamer!r:.60} does not.")

    def _check_conflicts(self) -> None:
        if self["num_beams"] > 1 and (self["streamer"] is not None or self["num_return_sequences"] > self["num_beams"]):
            raise ModelingError("Beam search takes no streamer, and returns at most num_beams sequences a prompt.")
        if self["do_sample"]:
            checks.positive("With do_sample, temperature", self["temperature"])
        elif self["num_return_sequences"] > self["num_beams"]:
            raise ModelingError("num_return_sequences above 1 needs do_sample=True or num_beams.")
        elif self["temperature"] not in (0, 1) and "temperature" in self._asked and "do_sample" not in self._asked:
            raise ModelingError(
                f"temperature={self['temperature']} needs do_sample=True. For greedy output, say do_sample=False."
            )
        for name in ("output_scores", "output_logits"):
            if name in self._asked and self[name] and not self["return_dict_in_generate"]:
                raise ModelingError(f"{name} needs return_dict_in_generate=True.")
