"""`from_pretrained` and `from_config`: every check that needs no memory comes before any is taken."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from modeling.api.adapters import NamedAdapters
from modeling.api.language_model import LanguageModel, Parts
from modeling.api.speculation import open_speculation
from modeling.attention import Capture
from modeling.cache.layout import format_bytes, plan_layout
from modeling.engine.distributed.expert_parallel import ExpertParallelEngine
from modeling.engine.distributed.tensor_parallel import TensorParallelEngine
from modeling.engine.engine import Engine
from modeling.engine.multimodal.encoder import ImageEncoder
from modeling.engine.warmup import warm_up
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.loading.assembly import Placement, empty_model, materialise, open_model, place
from modeling.loading.binding import attach_storage
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.config import declared_dtype
from modeling.loading.generation import load_generation_settings
from modeling.loading.heads import NoHead
from modeling.loading.quantised.packing import describe_packing
from modeling.loading.source import Source
from modeling.loading.targets import describe_unused
from modeling.loading.tokenizers.tokenizer import load_tokenizer
from modeling.loading.vision.tower import Tower
from modeling.loading.weight_files import is_adapter
from modeling.loading.weights import weight_bytes
from modeling.lora.files import find_base, open_adapter
from modeling.options.loading import LoadOptions
from modeling.parallel.parallelize import check_backends, parallelize
from modeling.parallel.world import check_alike, check_balance, join, least_free_memory, with_local_device
from modeling.registry import Resolution
from modeling.user_files import read_json


def from_pretrained(name: str | os.PathLike[str], **options: Any) -> LanguageModel:
    """Load a model, or an adapter with its base, from a hub id or a folder. docs/usage.md lists the options."""
    settings = LoadOptions.parse(options)
    source = Source(name, settings.revision, settings.subfolder, **settings.hub)
    if not is_adapter(source):
        if settings.base is not None:
            raise ModelingError(f"base= is for adapters, but {source} has no adapter_config.json.")
        return load_source(source, settings)
    files = open_adapter(source)
    parts = _start_checkpoint(find_base(source, files.config, settings), settings)
    lm = LanguageModel(parts, str(source))
    try:
        parts.adapters.add(files, "default")
    except BaseException:
        lm.close()
        raise
    return lm


def load_source(source: Source, settings: LoadOptions) -> LanguageModel:
    """A whole model."""
    return LanguageModel(_start_checkpoint(source, settings), str(source))


def _start_checkpoint(source: Source, settings: LoadOptions) -> Parts:
    model, checkpoint = open_model(source, settings)
    return _start(model, checkpoint.dtype, settings, source, checkpoint)


def from_config(config: str | os.PathLike[str] | Mapping[str, Any], **options: Any) -> LanguageModel:
    """A model with random weights, for timing and tests, from a config's content, file, folder or hub id."""
    settings, source = LoadOptions.parse(options), None
    if isinstance(config, Mapping) or hasattr(config, "to_dict"):
        raw, origin = config.to_dict() if hasattr(config, "to_dict") else dict(config), "The config"
    elif isinstance(config, str | os.PathLike) and os.path.isfile(config):
        raw, origin = read_json(Path(config)), str(config)
    else:
        source = Source(config, settings.revision, settings.subfolder, **settings.hub)
        raw, origin = source.json("config.json"), str(source.fetch("config.json"))
    if settings.base is not None:
        raise ModelingError("base= is for adapters, which from_config does not load.")
    if source is None and (settings.revision or settings.subfolder):
        raise ModelingError("revision and subfolder apply only to a hub id or a folder.")
    model = empty_model(raw, origin, settings)
    return LanguageModel(_start(model, declared_dtype(raw) or torch.float32, settings, source, None), "")


@torch.inference_mode(False)
@torch.no_grad()
def _start(
    model: CausalLM, stored: torch.dtype, options: LoadOptions, source: Source | None, checkpoint: Checkpoint | None
) -> Parts:
    world, options = join(options), with_local_device(options)
    sharding = parallelize(model, options, world.model)
    if checkpoint and world.model.size > 1:
        checkpoint.read_shards()
    placement = place(model, stored, options)
    check_backends(placement.resolution, options)
    device, dtype, resolution = placement[:3]
    context = resolution.context_length(model.context_length)
    generation = load_generation_settings(source, model.config)
    tokenizer = load_tokenizer(source, model.config) if source else None
    if source and checkpoint and tokenizer is None:
        source.warn_if_uncached("tokenizer")
    speculation = open_speculation(options, model, checkpoint, placement, world, tokenizer)

    check_alike(world.model, f"{model.parameter_count:,} parameters in {dtype} with graphs={options.graphs}")
    check_balance(world.tp_group, device)
    with world.model.together("loading"):
        materialise(model, placement, checkpoint)
        speculation.materialise()
    with device.active():
        budget = int(least_free_memory(world.tp_group, device) * options.memory_fraction)
        parts, own = [*resolution.parts, *speculation.target_parts], int(budget * (1 - speculation.share))
        sizes = (resolution.page_size, context, own, options.max_cache_tokens, options.memory_fraction)
        bidirectional = any(getattr(spec, "bidirectional", False) for spec in model.specs)
        layout = replace(
            plan_layout(parts, dtype, *sizes), approximate=resolution.approximate, bidirectional=bidirectional
        )
        recurrent = attach_storage(model, resolution, layout, device)
        capturable = options.graphs and device.graphs and world.model.capturable(device.torch) and model.capturable
        capture = resolution.capture if capturable else Capture.NEVER
        capture = min(capture, Capture.DECODE) if options.expert_parallel > 1 else capture
        kind: type[Engine] = ExpertParallelEngine if options.expert_parallel > 1 else Engine
        if world.tensor_parallel:
            kind = TensorParallelEngine
        engine = kind(model, device, layout, recurrent, capture, context, options, world)
        if model.vision:
            tower = Tower(model.vision, checkpoint.files if checkpoint else None, device, dtype)
            engine.image_encoder = ImageEncoder(tower, engine.runner.adapters, model.invariant, _no_images(resolution))
        drafting = speculation.attach(engine, budget, capture)
    if device.asynchronous and device.kernels != "reference" and not isinstance(model.lm_head, NoHead):
        warm_up(engine, engine.chunk_tokens)

    name = model.config._name_or_path = str(source) if checkpoint else ""
    weights = f"{len(checkpoint.files)} weight file(s) of {source}" if checkpoint else "random weights"
    unused = [own for own in checkpoint.unused if not (model.vision and tower.name_of(own))] if checkpoint else []
    lines = [_report(engine, placement, capture, weights), *_implementation(model, options), *_images(engine)]
    report = "\n".join([*lines, *([describe_unused(unused)] if unused else []), *sharding, *drafting])
    adapters = NamedAdapters(engine, tokenizer, name, options.hub)
    adapters.set_processor(adapters.stored_processor(source))
    return Parts(engine, adapters, generation, report)


def _no_images(resolution: Resolution) -> list[str]:
    reasons = ((group.backend_name, group.backend.unsupported_images(group.spec)) for group in resolution.groups)
    return list(dict.fromkeys(f"the backend {name} refuses: {', and '.join(own)}" for name, own in reasons if own))


def _images(engine: Engine) -> list[str]:
    if (encoder := engine.image_encoder) is None:
        return []
    tower = f"transformers' vision tower for {encoder.vision.raw['model_type']}, which is loaded with the first image"
    return [f"images: {'; '.join(encoder.refusals) or tower}"]


def _implementation(model: CausalLM, options: LoadOptions) -> list[str]:
    reason = (
        f"{model.config.model_type} has no native file" if model.implementation != "native" else "it has a model file"
    )
    return [f"implementation: {model.implementation} ({reason if options.implementation == 'auto' else 'as asked'})"]


def _report(engine: Engine, placement: Placement, capture: Capture, weights: str) -> str:
    model, (device, dtype, resolution) = engine.model, placement[:3]
    graphs = {Capture.NEVER: "none", Capture.DECODE: "decode", Capture.ALWAYS: "decode and short prefill"}[capture]
    precision = f"quantised: {packing}\n" if (packing := describe_packing(model)) else ""
    precision += "deterministic: results do not depend on the batch\n" * model.invariant
    return (
        f"model: {model.config.model_type}, {model.parameter_count:,} parameters, "
        f"context of {engine.context:,} tokens, from {weights}\n"
        f"device: {device.name} ({placement.device_reason}); layer kernels: {device.kernels}; graphs: {graphs}\n"
        f"dtype: {str(dtype).removeprefix('torch.')} ({placement.dtype_reason})\n"
        f"{precision}{resolution}\n"
        f"memory: weights {format_bytes(weight_bytes(model, dtype))}; cache {engine.layout.describe()}"
    )
