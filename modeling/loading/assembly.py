"""From files to a module that is filled and bound to its backends, with no cache or scheduler."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from modeling import registry
from modeling.cache.layout import format_bytes
from modeling.devices import Device
from modeling.devices.queued import fall_back
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.loading.binding import bind
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.config import for_transformers, parse_config
from modeling.loading.quantised.formats import with_modelopt_declaration
from modeling.loading.quantised.packing import pack_weights
from modeling.loading.source import Source, trainer_checkpoints
from modeling.loading.weight_files import find_weight_files, is_adapter
from modeling.loading.weights import allocate, build_empty, randomise, weight_bytes
from modeling.options.loading import PARALLEL, LoadOptions
from modeling.parallel.parallelize import check_backends, parallelize
from modeling.parallel.process_group import ALONE, Ranks

ENGINE_OPTIONS = (
    "max_cache_tokens",
    "memory_fraction",
    "chunk_tokens",
    "prefix_cache",
    "graphs",
    "base",
    *PARALLEL,
    "speculate",
    "draft_tokens",
    "draft_revision",
)


class Placement(NamedTuple):
    device: Device
    dtype: torch.dtype
    resolution: registry.Resolution
    device_reason: str
    dtype_reason: str
    quantize: str | None = None


def empty_model(raw: Mapping[str, Any], origin: str, options: LoadOptions) -> CausalLM:
    """The model of a config.json on the meta device, if it can honour the options."""
    model_class, config = parse_config(raw, origin, options.implementation)
    for name in model_class.refused_options:
        if (value := getattr(options, name)) != getattr(LoadOptions, name):
            code = f"the {model_class.implementation} implementation of {config.model_type}"
            raise ModelingError(f"{name}={value!r} does not work with {code}.")
    model = build_empty(model_class, config, origin)
    if model.vision_class and raw.get("vision_config") is not None:
        model.vision = model.vision_class(for_transformers(raw), origin)
    return model


def open_model(source: Source, options: LoadOptions) -> tuple[CausalLM, Checkpoint]:
    """The model on the meta device, and the checkpoint that is known to fill it."""
    if "config.json" not in source and source.local and (found := trainer_checkpoints(source.folder)):
        raise ModelingError(
            f"{source} holds no model, only {len(found)} Trainer checkpoint(s). "
            f"Load one, such as {found[-1][1]}, or compare them all with `modeling sweep`."
        )
    origin = str(source.fetch("config.json"))
    model = empty_model(with_modelopt_declaration(source.json("config.json"), source), origin, options)
    return model, Checkpoint(model, find_weight_files(source), str(source))


def choose_dtype(
    device: Device, model: CausalLM, asked: torch.dtype | None, stored: torch.dtype
) -> tuple[torch.dtype, str]:
    if asked is None and stored == torch.bfloat16 and model.overflows_float16 and (reason := device.lacks_bfloat16()):
        return fall_back(torch.float32, f"{reason}, and {model.config.model_type} overflows in float16")
    return device.choose_dtype(asked, stored)


def place(model: CausalLM, stored: torch.dtype, options: LoadOptions) -> Placement:
    """Decide what runs where. No memory is taken."""
    device, device_reason = registry.find_device(options.device)
    if not options.triton:
        device.turn_off_triton()
    dtype, dtype_reason = choose_dtype(device, model, options.dtype, stored)
    resolution = registry.resolve(model.specs, device, replace(options, dtype=dtype))
    return Placement(device, dtype, resolution, device_reason, dtype_reason, options.quantize)


@torch.inference_mode(False)
@torch.no_grad()
def materialise(model: CausalLM, placement: Placement, checkpoint: Checkpoint | None) -> None:
    """Allocate the weights, fill them from `checkpoint` or at random, and bind kernels and backends."""
    device, dtype, resolution = placement[:3]
    pack_weights(model, placement.quantize, checkpoint.pieces() if checkpoint else None)
    if (needed := weight_bytes(model, dtype)) > (free := device.free_memory()):
        raise ModelingError(
            f"The weights take {format_bytes(needed)} in {dtype}, but {device.name} has {format_bytes(free)} free."
        )
    with device.active():
        allocate(model, device.torch, dtype)
        model.fill_buffers(device.torch, dtype)
        if checkpoint:
            checkpoint.load()
        else:
            randomise(model)
        bind(model, resolution, device, dtype)


def shard_for_host(model: CausalLM, ranks: Ranks, options: LoadOptions) -> LoadOptions:
    """Leave a model on the meta device with this rank's shard. Returns the options under which it is placed."""
    if ranks.size > 1 and "tensor_parallel" in model.refused_options:
        raise ModelingError(f"Tensor parallelism does not work with the {model.implementation} implementation.")
    options = replace(options, tensor_parallel=ranks.size)
    parallelize(model, options, ranks)
    return options


def load_model(name: str | os.PathLike[str], process_group: Any = None, **options: Any) -> CausalLM:
    """The bare module with its `.specs`, for an engine that owns the KV cache. See docs/embedding.md.

    With a `process_group` of torch.distributed, this rank gets its shard, and the layers all-reduce over that group.
    """
    ranks = ALONE if process_group is None else Ranks.of(process_group)
    if (size := options.pop("tensor_parallel", ranks.size)) != ranks.size:
        raise ModelingError(f"tensor_parallel is an option of our runtime. Pass the host's process_group= of {size}.")
    for option in options.keys() & ENGINE_OPTIONS:
        raise ModelingError(f"{option} is an option of our runtime, which load_model leaves out.")
    settings = LoadOptions.parse(options)
    source = Source(name, settings.revision, settings.subfolder, **settings.hub)
    if is_adapter(source):
        raise ModelingError(f"{source} is an adapter, which needs our runtime. Merge it, or use from_pretrained.")
    model, checkpoint = open_model(source, settings)
    settings = shard_for_host(model, ranks, settings)
    if ranks.size > 1:
        checkpoint.read_shards()
    placement = place(model, checkpoint.dtype, settings)
    check_backends(placement.resolution, settings)
    materialise(model, placement, checkpoint)
    return model
