"""Our copy of a model that a trainer is training."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from modeling import registry
from modeling.api.language_model import LanguageModel
from modeling.api.load import load_base
from modeling.errors import ModelingError
from modeling.loading.quantised.formats import declaration_in, format_of
from modeling.loading.source import Source
from modeling.lora.base import as_base
from modeling.lora.provenance import Provenance, sample, update_norm
from modeling.lora.qlora import quantisation_name
from modeling.options.loading import LoadOptions

_ADAPTER_NAME = re.compile(r"\.(?:lora_\w+|modules_to_save|trainable_tokens_\w+)\.([^.]+)")
_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|original_module|token_adapter)\.")
_NF4_BLOCK = 64


class LiveModel:
    """Loads the copy at its first use, from `base` or else from where the trainer's model came."""

    def __init__(self, base: str | None, load_options: Mapping[str, Any], sleeps: bool) -> None:
        self.options = LoadOptions(**load_options)
        for name in self.options.parallel:
            raise ModelingError(f"Beside a trainer, each rank holds a whole model, so load_options cannot have {name}.")
        self._base, self._sleeps = base or self.options.base, sleeps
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

    def provenance(self, model: Any) -> Provenance:
        """What a later sweep needs to know of the base that `model` is being trained on."""
        base = str(self._base or model.config._name_or_path) or None
        if not hasattr(model, "peft_config"):
            return Provenance(base)
        quantize, adapter = _quantisation(model), _active_adapter(model)
        frozen = () if quantize else _frozen_parameters(model)
        samples = {name: sample(weight) for name, _, weight in frozen if weight.dim() == 2 and not weight.requires_grad}
        owners = ((_ADAPTER_NAME.search(name), name, weight) for name, weight in model.named_parameters())
        norm = update_norm((name, weight) for owner, name, weight in owners if owner and owner[1] == adapter)
        return Provenance(base, quantize, samples, norm, None if _packs_like_ours(model) else _rounding(model))

    def close(self) -> None:
        if self._lm:
            self._lm.close()
        self._lm = None

    def _load(self, model: Any, tokenizer: Any) -> LanguageModel:
        if not (name := self._base or model.config._name_or_path):
            raise ModelingError("The trainer's model does not say where it came from. Name it with base=.")
        options, base = self.options, as_base(Source.with_options(name, self.options), self.options.hub)
        if "device" not in options.given():
            options = options.replace(
                device=str(model.device) if model.device.type in registry.devices.entries else "cpu"
            )
        is_plain = not declaration_in(base.weights.json("config.json"))
        lm = load_base(base._replace(quantize="nf4" if is_plain and _packs_like_ours(model) else None), options)
        if hasattr(tokenizer, "tokenizer"):  # A processor, whose template is the one that is trained with.
            lm.tokenizer = text_tokenizer = copy.copy(tokenizer.tokenizer)
            text_tokenizer.chat_template = tokenizer.chat_template or text_tokenizer.chat_template
            if "image" in lm.input_modalities:
                lm.processor = tokenizer
        elif tokenizer is not None:
            lm.tokenizer = tokenizer
        if hasattr(model, "peft_config") and not format_of(lm.config):
            _take_frozen_weights(model, lm)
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


def _frozen_parameters(model: Any) -> Iterator[tuple[str, nn.Module, nn.Parameter]]:
    """The base's parameters, each with its name in a checkpoint and its module."""
    for name, parameter in model.named_parameters():
        if not _ADAPTER_NAME.search(name):
            yield _PEFT_WRAPPERS.sub("", name), model.get_submodule(name.rpartition(".")[0]), parameter


def _take_frozen_weights(model: Any, lm: LanguageModel) -> None:
    """Frozen weights may differ from the files: an earlier stage may be merged into them, and they may be quantised."""
    from peft.utils.integrations import dequantize_module_weight

    plain = {}
    for name, module, parameter in _frozen_parameters(model):
        if type(parameter) is not nn.Parameter and parameter is getattr(module, "weight", None):
            lm.update_weights({name: dequantize_module_weight(module)})  # One at a time, since all would not fit.
        elif not _is_resized(parameter, model, lm):
            plain[name] = parameter
    lm.update_weights(plain)


def _quantisation(model: Any) -> str | None:
    return quantisation_name(getattr(model.config, "quantization_config", None))


def _rounding(model: Any) -> dict[str, Any] | None:
    """How bitsandbytes rounded the base to 4 bits, if it did."""
    states = {
        name: state for name, _, weight in _frozen_parameters(model) if (state := getattr(weight, "quant_state", None))
    }
    first = next(iter(states.values()), None)
    return first and {"quant_type": first.quant_type, "nested": bool(first.nested), "weights": list(states)}


def _packs_like_ours(model: Any) -> bool:
    """Whether `quantize="nf4"` can hold the trainer's weights exactly. Otherwise the copy holds them unpacked."""
    if _quantisation(model) not in ("nf4", "nf4_double") or model.config.model_type not in registry.models.entries:
        return False
    head = model.get_output_embeddings()
    weights = [(module, weight) for _, module, weight in _frozen_parameters(model) if isinstance(module, nn.Linear)]
    return all(
        getattr(weight, "blocksize", None) == _NF4_BLOCK and module.in_features % _NF4_BLOCK == 0
        for module, weight in weights
        if weight is module.weight and weight is not head.weight
    )
