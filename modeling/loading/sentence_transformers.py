"""The files in which sentence-transformers says how a model's hidden states become a text's embedding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import torch.nn.functional as F
from torch import Tensor, nn

from modeling.errors import ModelingError
from modeling.loading.source import Source
from modeling.loading.weight_files import find_weight_files, read_weight_file
from modeling.user_files import read_json_value

MODULES = "modules.json"
Step: TypeAlias = Callable[[Tensor], Tensor]

_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
"""Each mode of pooling by its `pooling_mode_*` flag, in the order in which their vectors are joined."""
_IMPLEMENTED: dict[str, Any] = {
    "transformer_task": "feature-extraction",
    "module_input_name": "sentence_embedding",
    "processing_kwargs": {},
    "query_expansion": None,
    "model_args": {},
    "config_args": {},
    "tokenizer_args": {},
}
"""Settings of a module for which only one value is implemented."""


@dataclass(frozen=True)
class EmbeddingRecipe:
    """The defaults are for a folder with no modules.json."""

    pooling: Sequence[str] = ("lasttoken",)
    include_prompt: bool = True
    steps: Sequence[Step] = (F.normalize,)
    """What is applied to the pooled vectors, in order."""
    dimensions: int | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    """A name among `prompts`."""
    truncates: bool = False
    max_tokens: int | None = None
    """Where texts are truncated, if not at the tokenizer's `model_max_length`."""
    lower_case: bool = False
    message_format: str | None = None
    """"flat" or "structured" if a text goes through the chat template, as a user's message."""


def read_recipe(source: Source) -> EmbeddingRecipe | ModelingError:
    """The error is for `embed` to raise, as other calls do not depend on these files."""
    try:
        return _recipe(source)
    except ModelingError as error:
        return error.with_traceback(None)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        return ModelingError(f"{MODULES} of {source}, or a file that it names, is malformed ({error!r}).")


def _recipe(source: Source) -> EmbeddingRecipe:
    modules = read_json_value(source.fetch(MODULES))
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    for idx, (module, kind) in enumerate(zip(modules, kinds, strict=True)):
        allowed = ("Transformer", "Pooling")[idx : idx + 1] or ("Dense", "LayerNorm", "Normalize", "Dropout")
        if kind not in allowed or not module["type"].startswith("sentence_transformers."):
            raise ModelingError(
                f"{MODULES} of {source} has {module['type']} as module {idx}, where embed implements only "
                f"sentence-transformers' {' or '.join(allowed)}."
            )
    if len(modules) < 2 or modules[0]["path"]:
        raise ModelingError(f"{MODULES} of {source} must list the model in that folder, and then a Pooling module.")
    model, text = (
        _settings(source, f"{name}.json") for name in ("config_sentence_transformers", "sentence_bert_config")
    )
    pooling = _settings(source.below(modules[1]["path"]), "config.json")
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else list(modes)
    if unknown := set(modes) - set(_POOLING_FLAGS.values()):
        raise ModelingError(f"{source} pools by {unknown.pop()!r}, which embed does not implement.")
    message = text.get("modality_config", {}).get("message")
    later = zip(modules[2:], kinds[2:], strict=True)
    return EmbeddingRecipe(
        pooling=modes,
        include_prompt=pooling.get("include_prompt", True),
        steps=[_step(source, module["path"], kind) for module, kind in later if kind != "Dropout"],
        dimensions=model.get("truncate_dim"),
        prompts={name: prompt or "" for name, prompt in (model.get("prompts") or {}).items()},
        default_prompt=model.get("default_prompt_name"),
        truncates=True,
        max_tokens=text.get("max_seq_length"),
        lower_case=bool(text.get("do_lower_case")),
        message_format=message and message.get("format", "flat"),
    )


def _settings(source: Source, file: str) -> dict[str, Any]:
    settings = source.json(file) if file in source else {}
    for key, value in _IMPLEMENTED.items():
        if settings.get(key) not in (None, value):
            raise ModelingError(f"{file} of {source} sets {key} to {settings[key]!r:.80}, which embed does not follow.")
    return settings


def _step(source: Source, path: str, kind: str) -> Step:
    if kind == "Normalize":
        return F.normalize
    folder = source.below(path)
    settings = _settings(folder, "config.json")
    weights = {s.name: s.tensor.float().clone() for file in find_weight_files(folder) for s in read_weight_file(file)}
    if kind == "LayerNorm":
        return partial(_layer_norm, weights["norm.weight"], weights["norm.bias"])
    name = settings.get("activation_function") or "torch.nn.Tanh"
    if not name.startswith("torch.nn.") or not hasattr(nn, name.rpartition(".")[2]):
        raise ModelingError(f"{folder} has the activation {name}, where embed implements only those of torch.nn.")
    activation = getattr(nn, name.rpartition(".")[2])().eval()
    activation.load_state_dict({key: weights[f"activation_function.{key}"] for key in activation.state_dict()})
    return partial(_dense, weights["linear.weight"], weights, activation, bool(settings.get("use_residual")))


def _layer_norm(weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight.to(x), bias.to(x))


def _dense(weight: Tensor, weights: Mapping[str, Tensor], activation: nn.Module, residual: bool, x: Tensor) -> Tensor:
    bias, projection = (weights[name].to(x) if name in weights else None for name in ("linear.bias", "residual.weight"))
    output = activation.to(x.device)(F.linear(x, weight.to(x), bias))
    return output + (x if projection is None else F.linear(x, projection)) if residual else output
