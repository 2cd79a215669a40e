"""Our copy of a model that a trainer is training."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from modeling.api.language_model import LanguageModel
from modeling.api.load import from_pretrained
from modeling.errors import ModelingError
from modeling.loading.quantised.formats import format_of
from modeling.options.loading import LoadOptions

_ADAPTER_NAME = re.compile(r"\.(?:lora_\w+|modules_to_save|trainable_tokens_\w+)\.([^.]+)")
_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|original_module|token_adapter)\.")


class LiveModel:
    """Loads the copy at its first use, from `base` or else from where the trainer's model came."""

    def __init__(self, base: str | None, load_options: Mapping[str, Any], sleeps: bool) -> None:
        for name in LoadOptions(**load_options).parallel:
            raise ModelingError(f"Beside a trainer, each rank holds a whole model, so load_options cannot have {name}.")
        self._base, self._load_options, self._sleeps = base, load_options, sleeps
        self._lm: LanguageModel | None = None

    @contextmanager
    def synced(self, model: Any, tokenizer: Any) -> Iterator[LanguageModel]:
        """The copy, awake, with the weights or the active adapter that `model` has now."""
        lm = self._lm = self._lm or self._load(model, tokenizer)
        has_adapter = hasattr(model, "peft_config")
        lm.wake()
        try:
            if has_adapter:
                name = _active_adapter(model)
                lm.load_adapter(_adapter_tensors(model, name, lm), config=model.peft_config[name])
            else:
                lm.update_weights(model.state_dict())
            yield lm
        finally:
            if self._sleeps:
                lm.sleep(keep_weights=has_adapter)

    def close(self) -> None:
        if self._lm:
            self._lm.close()
        self._lm = None

    def _load(self, model: Any, tokenizer: Any) -> LanguageModel:
        if not (base := self._base or model.config._name_or_path):
            raise ModelingError("The trainer's model does not say where it came from. Name it with base=.")
        lm = from_pretrained(base, **{"device": str(model.device), **self._load_options})
        if hasattr(tokenizer, "tokenizer"):  # A processor, whose template is the one that is trained with.
            lm.tokenizer = text_tokenizer = copy.copy(tokenizer.tokenizer)
            text_tokenizer.chat_template = tokenizer.chat_template or text_tokenizer.chat_template
            if "image" in lm.input_modalities:
                lm.processor = tokenizer
        elif tokenizer is not None:
            lm.tokenizer = tokenizer
        if hasattr(model, "peft_config") and not (getattr(model, "is_quantized", False) or format_of(lm.config)):
            lm.update_weights(_frozen_weights(model, lm))  # An earlier stage may have been merged into them.
        return lm


def _active_adapter(model: Any) -> str:
    names = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(names) != 1:
        raise ModelingError(f"The trainer's model must have one active adapter, but has {', '.join(names) or 'none'}.")
    return str(names[0])


def _is_resized(parameter: nn.Parameter, model: Any, lm: LanguageModel) -> bool:
    return parameter.shape[:1] == (model.config.get_text_config().vocab_size,) != (lm.model.vocab_size,)


def _adapter_tensors(model: Any, adapter: str, lm: LanguageModel) -> dict[str, Tensor]:
    """The adapter's tensors, whatever else trains, and resized embeddings. Other weights may be quantised."""
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if (
            owner[1] == adapter
            if (owner := _ADAPTER_NAME.search(name))
            else parameter.requires_grad or _is_resized(parameter, model, lm)
        )
    }


def _frozen_weights(model: Any, lm: LanguageModel) -> dict[str, Tensor]:
    return {
        _PEFT_WRAPPERS.sub("", name): parameter
        for name, parameter in model.named_parameters()
        if not (_ADAPTER_NAME.search(name) or _is_resized(parameter, model, lm))
    }
