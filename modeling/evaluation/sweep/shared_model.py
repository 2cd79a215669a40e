"""The one loaded model of a sweep, which takes each checkpoint in turn."""

from contextlib import suppress
from typing import Any

from modeling.api.language_model import LanguageModel, internals
from modeling.api.load import load
from modeling.errors import ModelingError
from modeling.evaluation.sweep.checkpoints import Saved
from modeling.evaluation.sweep.tokenizers import config_of
from modeling.evaluation.tasks.drift import Policy
from modeling.loading.generation import config_eos, load_generation_settings
from modeling.loading.model_config import ModelConfig
from modeling.loading.source import Source
from modeling.lora.files import open_adapter
from modeling.options.loading import LoadOptions


class SharedModel:
    """Loads nothing until a result is missing."""

    def __init__(self, base: Source | None, settings: LoadOptions) -> None:
        self._base, self._settings = base, settings
        self._lm: LanguageModel | None = None
        self._weights: Source | None = None
        self._taken: Saved | None = None
        self._second: SharedModel | None = None

    def close(self) -> None:
        for model in (self._lm, self._second):
            if model:
                model.close()
        self._lm = self._weights = self._taken = self._second = None

    def take(self, saved: Saved, tokenizer: Any) -> LanguageModel:
        if saved is not self._taken:
            self._taken = None
            if (weights := self._weights_of(saved)) is None:
                raise ModelingError(f"The base of {saved.source} is not known. Name it with base= (--base).")
            if self._lm:
                for name in self._lm.adapters:
                    self._lm.unload_adapter(name)
            lm = self._lm if self._lm and weights is self._weights else self._with_weights(weights, tokenizer)
            if saved.is_adapter:
                internals(lm).adapters.add(open_adapter(saved.source), saved.name, own_tokenizer=False)
            self._taken = saved
        assert self._lm
        self._lm.tokenizer = tokenizer
        return self._lm

    def beside(self, reference: Saved, tokenizer: Any) -> Policy:
        """`reference`, to run in turns with what was last taken. With other base weights, it is a second model."""
        assert self._lm
        model, name = internals(self._lm), reference.name if reference.is_adapter else None
        if self._weights_of(reference) is self._weights:
            reference_model = model
            if name and name not in model.adapters.names:
                active = model.adapters.active
                model.adapters.add(open_adapter(reference.source), name, own_tokenizer=False)
                model.adapters.activate(active)
        elif self._settings.expert_parallel > 1:
            raise ModelingError("It needs a second model, which is not implemented under expert_parallel.")
        else:
            self._second = self._second or SharedModel(self._base, self._settings)
            reference_model = internals(self._second.take(reference, tokenizer))
        prompts, reference_prompts = model.adapters.one(), reference_model.adapters.one(name)
        same_tokens = (
            tokenizer is None or prompts.tokenizer is None or tokenizer.get_vocab() == prompts.tokenizer.get_vocab()
        )
        if prompts.vocabulary != reference_prompts.vocabulary or not same_tokens:
            raise ModelingError(f"Its vocabulary is not that of {reference.source}.")
        return Policy(reference_model.engine, reference_prompts.adapter)

    def _weights_of(self, saved: Saved) -> Source | None:
        return (saved.base or self._base) if saved.is_adapter else saved.source

    def _with_weights(self, source: Source, tokenizer: Any) -> LanguageModel:
        self._weights = None
        if self._lm:
            # This fails for another shape, such as a grown vocabulary. For a damaged file, loading says so again.
            with suppress(ModelingError):
                config = config_of(source)
                self._lm.update_weights(source.folder)
                self._lm.generation_config = load_generation_settings(source, config)
                internals(self._lm).adapters.set_base_eos(config_eos(config, tokenizer))
                self._weights = source
                return self._lm
        self.close()
        self._lm, self._weights = load(ModelConfig.of_checkpoint(source), self._settings), source
        return self._lm
