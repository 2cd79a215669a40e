"""Gives a model's layers the rounding of activations and of the KV cache that its checkpoint declares."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from modeling.attention.layer import stateful_layers
from modeling.attention.specs.variants import SharedKVAttention
from modeling.errors import ModelingError
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.rounding import Rounding
from modeling.layers import CausalLM, Embedding, Router
from modeling.layers.linear import NEVER_CALLED
from modeling.layers.quantiser import Quantiser
from modeling.loading.quantised.declared import Format
from modeling.loading.quantised.formats import format_of
from modeling.loading.quantised.kv_cache import kv_quantiser
from modeling.loading.quantised.packing import declared_formats
from modeling.loading.quantised.reader import QuantisedFiles
from modeling.loading.targets import Target, Targets

_OTHER_CACHES = ("kv_lora_rank", "num_kv_shared_layers")
Pieces = dict[str, Rounding]
"""The rounding of the inputs of a weight, or of some of its pieces, by their names in `Targets`."""


def add_quantisers(model: CausalLM, files: QuantisedFiles | None, kv_cache_dtype: str) -> None:
    """Call it once `model` is sharded and packed. Without `files`, weights are random and calibrated scales are 1."""
    if not (quant_format := format_of(model.config)) or not (quant_format.input_roundings or quant_format.kv_cache):
        return
    targets = Targets(model)
    if quant_format.kv_cache:
        _round_kv_caches(targets, quant_format.kv_cache, files, kv_cache_dtype == "fp8_e4m3")
    if not quant_format.input_roundings:
        return
    weights: dict[str, Pieces] = defaultdict(dict)
    for name, rounding in files.input_roundings() if files else _declared_roundings(model, quant_format):
        target = targets.by_name[name]
        if not (target.shard and target.shard.empty):
            weights[target.parameter][name] = rounding
    for name, pieces in weights.items():
        _round_inputs(targets, name, pieces)


def _declared_roundings(model: CausalLM, quant_format: Format) -> Iterator[tuple[str, Rounding]]:
    for name, own in declared_formats(model, quant_format).items():
        if own.inputs and isinstance(model.get_parameter(name), PackedWeight):
            yield name, own.inputs


def _round_inputs(targets: Targets, weight: str, pieces: Pieces) -> None:
    path, _, attribute = weight.rpartition(".")
    module: Any = targets.model.get_submodule(path)
    rounding = next(iter(pieces.values()))
    names = [weight] if weight in pieces else targets.pieces[weight]
    by_target = [(targets.by_name[name], pieces.get(name)) for name in names]
    if (product := targets.model.product_of(path, module)) == "experts":
        module.roundings[attribute] = _for_experts(weight, by_target)
    elif product:
        module.roundings = tuple(_for_segments(by_target))
    elif path.endswith(NEVER_CALLED):
        (layer,) = stateful_layers(targets.model.get_submodule(path.rpartition(".")[0]))
        layer.kv_quantiser = layer.kv_quantiser or kv_quantiser(layer.spec, None, None, False)
        layer.kv_quantiser.expansion = Quantiser(rounding)
    elif getattr(module, attribute).dim() > 2 and targets.model.implementation != "native":
        raise ModelingError(f"The checkpoint rounds the inputs of {weight}, which this type's own experts cannot do.")
    elif not isinstance(module, Embedding | nn.Embedding):
        module.quantiser = Quantiser(rounding)
        if not isinstance(module, Router):
            module.register_forward_pre_hook(_round_first_argument)


def _round_first_argument(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (module.get_submodule("quantiser")(arguments[0]), *arguments[1:])


def _for_segments(segments: list[tuple[Target, Rounding | None]]) -> Iterator[tuple[slice, Rounding | None]]:
    """Neighbouring segments that round alike share a product."""
    for rounding, run in groupby(segments, key=lambda segment: segment[1]):
        rows = [target.where[0] for target, _ in run if target.where and isinstance(target.where[0], slice)]
        yield slice(rows[0].start, rows[-1].stop) if rows else slice(None), rounding


def _for_experts(weight: str, pieces: list[tuple[Target, Rounding | None]]) -> Rounding:
    """One rounding for stacked experts. An expert's gate and up take the larger of their scales, as in vLLM."""
    if len({rounding._replace(calibrated=()) for _, rounding in pieces if rounding}) > 1:
        raise ModelingError(f"The experts of {weight} round their inputs in different ways, which is not implemented.")
    by_expert: dict[object, tuple[float, float]] = {}
    for target, rounding in pieces:
        if rounding is None:
            raise ModelingError(f"Only some experts of {weight} are quantised, so their inputs cannot all be rounded.")
        if target.where:
            by_expert[target.where[0]] = max(rounding.calibrated[0], by_expert.get(target.where[0], (0.0, 0.0)))
        else:
            local = target.shard.runs[0] if target.shard and target.shard.axis == 0 else None
            by_expert = {e: pair for e, pair in enumerate(rounding.calibrated) if local is None or e in local}
    assert rounding
    calibrated = tuple(by_expert.values()) or rounding.calibrated
    return rounding._replace(calibrated=calibrated if len(set(calibrated)) > 1 else calibrated[:1])


def _round_kv_caches(targets: Targets, rounding: Rounding, files: QuantisedFiles | None, fp8_cache: bool) -> None:
    """A layer for which the checkpoint has no scales takes 1: ModelOpt leaves them out if all are."""
    text = targets.model.config.get_text_config()
    if targets.model.implementation != "native" and any(getattr(text, key, None) for key in _OTHER_CACHES):
        raise ModelingError(
            "This checkpoint declares a quantised KV cache, but the fallback caches latent or shared keys and values "
            "in another form than the one that its scales are for."
        )
    scales: dict[nn.Module, dict[str, Tensor]] = defaultdict(dict)
    for weight, kind, scale in files.kv_scales() if files else ():
        target = targets.by_name[weight]
        for layer in stateful_layers(targets.model.get_submodule(target.parameter.rsplit(".", 2)[0])):
            scales[layer][kind] = _local_heads(scale.flatten(), target)
    for layer in stateful_layers(targets.model):
        if isinstance(layer, SharedKVAttention):
            layer.kv_quantiser = layer.source.kv_quantiser
        elif not all(part.recurrent for part in layer.spec.state()):
            key_scales = scales[layer].get("k", torch.ones(1))
            keys, values = (
                rounding._replace(calibrated=tuple((scale, 0.0) for scale in by_head.tolist()))
                for by_head in (key_scales, scales[layer].get("v", key_scales))
            )
            layer.kv_quantiser = kv_quantiser(layer.spec, keys, values, fp8_cache)


def _local_heads(scales: Tensor, projection: Target) -> Tensor:
    """Of the scales of all KV heads, those of the heads that this rank holds."""
    if len(scales) == 1 or projection.shard is None:
        return scales
    ranks = projection.shard.ranks
    first = ranks.rank * len(scales) // ranks.size
    return scales[first : first + max(len(scales) // ranks.size, 1)]
