"""Decides, on the meta device, which of a model's weights are held packed or narrow."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from modeling.errors import ModelingError
from modeling.kernels.reference.narrow import INPUT_MULTIPLE, NarrowWeight
from modeling.kernels.reference.packed import PackedWeight, alike
from modeling.kernels.reference.quantisation import Scheme
from modeling.layers import CausalLM, Embedding, Experts, Linear, Rename
from modeling.layers.linear import NEVER_CALLED
from modeling.layers.model import Product
from modeling.layers.ngram import HostTable
from modeling.loading.quantised.declared import NF4, Format
from modeling.loading.quantised.formats import format_of
from modeling.loading.targets import Target, Targets
from modeling.loading.weight_files import Stored

_INT8, _FP8 = Scheme("uint8"), Scheme("e4m3", rounds_inputs=True)
_INT4 = Scheme("uint4", 128, torch.bfloat16, zeros=True)
SCHEMES = {"int8": (_INT8, _INT8), "fp8": (_FP8, _FP8), "int4": (_INT4, _INT4), "nf4": (NF4, None)}
SCHEMES["nf4_double"] = (NF4._replace(double_quantised=True), None)
"""For `quantize=`: how linears and experts are held. bitsandbytes leaves experts plain."""


def _packable(model: CausalLM) -> Iterator[tuple[str, nn.Module, str, Product]]:
    """The weights that only a product reads: their full names, modules and attributes, and the kinds of product."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for path, module in model.named_modules():
        if (product := model.product_of(path, module)) == "experts":
            yield from ((f"{path}.{name}", module, name, product) for name in ("gate_up_proj", "down_proj"))
        elif product and uses[id(module.weight)] == 1:
            yield f"{path}.weight", module, "weight", product


def _hold(module: nn.Module, attribute: str, scheme: Scheme | None, ordered: bool = False) -> None:
    if scheme and scheme.group % 8 == 0:  # Kernels read a word of codes at a time.
        blank = PackedWeight.blank(getattr(module, attribute).shape, scheme, ordered, torch.float32, "meta")
        setattr(module, attribute, nn.Parameter(blank, requires_grad=False))


def _hold_as_stored(model: CausalLM, stored: Iterable[tuple[Target, Tensor]]) -> None:
    """A weight whose pieces cannot share a product, as when only some are quantised, is unpacked as it loads."""
    matrices: dict[str, dict[object, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for target, tensor in stored:
        expert = target.where[0] if target.where and isinstance(target.where[0], int) else None
        matrices[target.parameter][expert].append(tensor)
    for name, module, attribute, _ in _packable(model):
        if all(map(alike, groups := matrices[name].values())):
            kinds = {(t.scheme, t.order is not None) for group in groups for t in group if isinstance(t, PackedWeight)}
            if len(kinds) == 1:
                _hold(module, attribute, *kinds.pop())


def declared_formats(model: CausalLM, quant_format: Format) -> dict[str, Format]:
    """The format of each weight that the config alone shows to stay packed."""
    if quant_format.by_module is None:
        return {name: quant_format for name, _, _, product in _packable(model) if product != "head"}
    targets, renames = Targets(model), tuple(rule for rule in model.weight_rules if isinstance(rule, Rename))
    renamed = Format.mixed(
        {
            name.removesuffix(".weight"): own
            for path, own in quant_format.by_module.items()
            for name in targets.translate(Stored("", ".".join(path) + ".weight", torch.empty(0)), renames)
        }
    )
    found = {name: {*map(renamed.of_weight, targets.pieces.get(name, [name]))} for name, *_ in _packable(model)}
    return {name: own for name, formats in found.items() if len(formats) == 1 and (own := formats.pop())}


def hold_declared_tables(model: CausalLM) -> None:
    """Without a checkpoint to tell: the n-gram tables that the config lists in `modules_to_convert` are in FP8."""
    listed = model.config.quantization_config.get("modules_to_convert") if format_of(model.config) else None
    for path, module in model.named_modules():
        if isinstance(module, HostTable) and isinstance(listed, list) and path.endswith(tuple(map(str, listed))):
            module.hold_in_fp8()


def pack_weights(model: CausalLM, quantize: str | None, stored: Iterable[tuple[Target, Tensor]] | None = None) -> None:
    """Follow `quantize`, or the `stored` tensors of a quantised checkpoint, or lacking those, its config."""
    quant_format = format_of(model.config)
    if quant_format and quantize:
        raise ModelingError(
            f"quantize={quantize!r} is for plain checkpoints, but this one is {quant_format.layout} already."
        )
    if quant_format and stored is not None:
        _hold_as_stored(model, stored)
    elif quant_format:
        declared = declared_formats(model, quant_format)
        for name, module, attribute, product in _packable(model):
            if own := declared.get(name):
                _hold(module, attribute, own.experts if product == "experts" else own.linears)
    elif quantize:
        linears, experts = SCHEMES[quantize]
        for _, module, attribute, product in _packable(model):
            if product != "head":
                _hold(module, attribute, experts if product == "experts" else linears)


def hold_narrow(model: CausalLM, pieces: Iterable[tuple[Target, Tensor]] | None, config_dtype: torch.dtype) -> None:
    """For a float32 model on the CPU's kernels: a weight that is stored in 16 bits stays in them.

    Without the `pieces` of a checkpoint, weights are random, and count as stored in `config_dtype`.
    """
    dtypes: dict[Tensor, set[torch.dtype | None]] = defaultdict(set)
    for target, tensor in pieces or ():
        dtypes[model.get_parameter(target.parameter)].add(None if isinstance(tensor, PackedWeight) else tensor.dtype)
    narrowed: dict[Tensor, NarrowWeight] = {}
    for path, module in model.named_modules():
        read = isinstance(module, Linear | Embedding) and not path.endswith(NEVER_CALLED)
        for attribute in ("gate_up_proj", "down_proj") if isinstance(module, Experts) else ("weight",) * read:
            weight = getattr(module, attribute)
            dtype, *others = dtypes[weight] or {config_dtype}
            plain = type(weight) is nn.Parameter and weight.shape[-1] % INPUT_MULTIPLE == 0
            if plain and not others and dtype in (torch.bfloat16, torch.float16):
                empty = torch.empty(weight.shape, dtype=dtype, device="meta")
                setattr(module, attribute, narrowed.setdefault(weight, NarrowWeight.of(empty)))


def describe_packing(model: CausalLM) -> str | None:
    values: Counter[str] = Counter()
    for parameter in model.parameters():
        if isinstance(parameter, PackedWeight):
            values[str(parameter.scheme)] += parameter.numel()
    if not (quant_format := format_of(model.config)) and not values:
        return None
    local_count = model.parameter_count - model.parameters_on_other_ranks
    shares = [f"{count / local_count:.0%} of the parameters as {kind}" for kind, count in values.items()]
    inputs = " or ".join(map(str, quant_format.input_roundings)) if quant_format else None
    roundings = {"activations": inputs, "keys and values": quant_format and quant_format.kv_cache}
    rounded = [f"{what} rounded to {rounding}" for what, rounding in roundings.items() if rounding]
    return "; ".join([*(shares or ["no weight can stay packed, so all are unpacked"]), *rounded])
