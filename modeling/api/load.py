"""`from_pretrained`, `from_config` and `load_model`. Every check that needs no memory comes before any is taken."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from modeling.api.adapters import NamedAdapters
from modeling.api.explain import explain
from modeling.api.language_model import LanguageModel
from modeling.engine.build import build_engine
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.loading.binding import materialise
from modeling.loading.generation import load_generation_settings
from modeling.loading.model_config import ModelConfig
from modeling.loading.plan import plan_load
from modeling.loading.source import Source
from modeling.loading.tokenizers.tokenizer import load_tokenizer
from modeling.loading.weight_files import is_adapter
from modeling.lora.base import Base, find_base, model_or_adapter
from modeling.lora.files import AdapterFiles, open_adapter
from modeling.lora.folders import trained_files
from modeling.lora.rounding import rounded_weights
from modeling.options.loading import EngineKeywords, LoadKeywords, LoadOptions, PretrainedKeywords
from modeling.parallel.process_group import ALONE, Ranks
from modeling.parallel.world import join, with_local_device


def from_pretrained(name: str | os.PathLike[str], **options: Unpack[PretrainedKeywords]) -> LanguageModel:
    """Load a model, or an adapter with its base, from a hub id or a folder."""
    return load_pretrained(name, LoadOptions(**options))


def load_pretrained(name: str | os.PathLike[str], checked: LoadOptions) -> LanguageModel:
    source = model_or_adapter(name, checked)
    if is_adapter(source):
        adapter = open_adapter(source)
        return load_base(find_base(source, checked), checked, adapter)
    return load(ModelConfig.of_checkpoint(source), checked)


def from_config(config: str | os.PathLike[str] | Mapping[str, Any], **options: Unpack[LoadKeywords]) -> LanguageModel:
    """A model with random weights, for timing and tests, from a config's content, file, folder or hub id."""
    checked = LoadOptions(**options)
    return load(ModelConfig.without_weights(config, checked), checked)


def load_base(base: Base, options: LoadOptions, adapter: AdapterFiles | None = None) -> LanguageModel:
    merged = [open_adapter(stage) for stage in base.merged]
    lm = load(ModelConfig.of_checkpoint(base.weights), base.options(options), adapter, merged)
    try:
        for weight in rounded_weights(base.weights, base.rounding, lm.device) if base.rounding else ():
            lm.update_weights(weight)
    except BaseException:
        lm.close()
        raise
    return lm


def load(
    config: ModelConfig, options: LoadOptions, adapter: AdapterFiles | None = None, merged: Sequence[AdapterFiles] = ()
) -> LanguageModel:
    """The model of `config` with the adapters `merged` into it, and with `adapter` active if there is one."""
    if options.processes > 1:
        config.build(options)  # What the model cannot do is refused before any rank waits for another.
    world = join(options)
    plan = plan_load(config, with_local_device(options), world.model)
    model, source = plan.model, config.source
    generation_config = load_generation_settings(source, model.config)
    tokenizer = load_tokenizer(source, model.config) if source else None
    if config.weights and tokenizer is None:
        config.weights.warn_if_uncached("tokenizer")
    engine = build_engine(plan, world)
    name = model.config._name_or_path = str(config.weights or "")
    adapters = NamedAdapters(engine, tokenizer, source, name, options)
    report = explain(plan, engine, name) + "".join(f"\nmerged into the base: {stage.source}" for stage in merged)
    lm = LanguageModel(engine, adapters, generation_config, report, str(adapter.source) if adapter else name)
    try:
        for stage in merged:
            adapters.merge_into_base(stage)
        if adapter:
            adapters.add(adapter, "default")
    except BaseException:
        lm.close()
        raise
    return lm


def load_model(
    name: str | os.PathLike[str], process_group: Any = None, **options: Unpack[PretrainedKeywords]
) -> CausalLM:
    """The bare module with its `.specs`, for an engine that owns the KV cache. It takes no option of our engine.

    With a `process_group` of torch.distributed, this rank gets its shard, and the layers all-reduce over that group.
    """
    ranks = ALONE if process_group is None else Ranks.of(process_group)
    if (size := options.pop("tensor_parallel", ranks.size)) != ranks.size:
        raise ModelingError(f"tensor_parallel is an option of our runtime. Pass the host's process_group= of {size}.")
    for option in options.keys() & EngineKeywords.__annotations__:
        raise ModelingError(f"{option} is an option of our runtime, which load_model leaves out.")
    checked = LoadOptions(**options, tensor_parallel=ranks.size)
    source = trained_files(Source.with_options(name, checked), checked.hub)
    if is_adapter(source):
        raise ModelingError(f"{source} is an adapter, which needs our runtime. Merge it, or use from_pretrained.")
    return materialise(plan_load(ModelConfig.of_checkpoint(source), checked, ranks))
