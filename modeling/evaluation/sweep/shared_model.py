"""The one loaded model of a sweep, which takes each checkpoint in turn."""

from contextlib import suppress
from typing import Any

from modeling.api.language_model import LanguageModel, internals
from modeling.api.load import load_base
from modeling.errors import ModelingError
from modeling.evaluation.sweep.checkpoints import Checkpoint
from modeling.evaluation.sweep.tokenizers import config_of
from modeling.evaluation.tasks.drift import LoadedModel
from modeling.loading.generation import config_eos, load_generation_settings
from modeling.lora.base import Base
from modeling.lora.files import open_adapter
from modeling.options.loading import LoadOptions


class SharedModel:
    """Loads nothing until a result is missing."""

    def __init__(self, options: LoadOptions) -> None:
        self.options = options
        self._lm: LanguageModel | None = None
        self._weights: Base | None = None
        self._loaded: Checkpoint | None = None
        self._second: SharedModel | None = None

    def close(self) -> None:
        for model in (self._lm, self._second):
            if model:
                model.close()
        self._lm = self._weights = self._loaded = self._second = None

    def load_checkpoint(self, checkpoint: Checkpoint, tokenizer: Any) -> LanguageModel:
        if checkpoint is not self._loaded:
            self._loaded = None
            if (weights := checkpoint.base) is None:
                raise ModelingError(f"The base of {checkpoint.source} is not known. Name it with base= (--base).")
            if self._lm:
                for name in self._lm.adapters:
                    self._lm.unload_adapter(name)
            lm = (
                self._lm
                if self._lm and weights is self._weights
                else self._with_weights(weights, tokenizer, checkpoint.options)
            )
            if checkpoint.is_adapter:
                internals(lm).adapters.add(open_adapter(checkpoint.source), checkpoint.name, own_tokenizer=False)
            self._loaded = checkpoint
        assert self._lm
        self._lm.tokenizer = tokenizer
        return self._lm

    def load_reference(self, reference: Checkpoint, tokenizer: Any) -> LoadedModel:
        """`reference`, to run in turns with what was last taken. With other base weights, it is a second model."""
        assert self._lm
        model, name = internals(self._lm), reference.name if reference.is_adapter else None
        prompts = model.adapters.one()
        other_vocabulary = ModelingError(f"Its vocabulary is not that of {reference.source}.")
        if None not in (tokenizer, prompts.tokenizer) and tokenizer.get_vocab() != prompts.tokenizer.get_vocab():
            raise other_vocabulary
        if reference.base is self._weights:
            reference_model = model
            if name and name not in model.adapters.names:
                active = model.adapters.active
                model.adapters.add(open_adapter(reference.source), name, own_tokenizer=False)
                model.adapters.activate(active)
        elif self.options.expert_parallel > 1:
            raise ModelingError("It needs a second model, which is not implemented under expert_parallel.")
        else:
            self._second = self._second or SharedModel(self.options)
            reference_model = internals(self._second.load_checkpoint(reference, tokenizer))
        if prompts.vocabulary != (reference_prompts := reference_model.adapters.one(name)).vocabulary:
            raise other_vocabulary
        return LoadedModel(reference_model.engine, reference_prompts.adapter)

    def _with_weights(self, base: Base, tokenizer: Any, options: LoadOptions | None) -> LanguageModel:
        """The models of a comparison have `options` of their own. Their configs may differ though the shapes fit."""
        previous, self._weights = self._weights, None
        if (
            self._lm
            and previous
            and options is None
            and not (base.merged or previous.merged or base.rounding or previous.rounding)
            and base.quantize == previous.quantize
        ):
            # This fails for another shape, such as a grown vocabulary. For a damaged file, loading says so again.
            with suppress(ModelingError):
                config = config_of(base.weights)
                self._lm.update_weights(base.weights.folder)
                self._lm.generation_config = load_generation_settings(base.weights, config)
                internals(self._lm).adapters.set_base_eos(config_eos(config, tokenizer))
                self._weights = base
                return self._lm
        self.close()
        self._lm, self._weights = load_base(base, options or self.options), base
        return self._lm
