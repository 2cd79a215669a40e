"""Finds an adapter's config and tensors, in a folder or in memory."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modeling.errors import ModelingError
from modeling.loading.source import Source
from modeling.loading.weight_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Stored,
    from_mapping,
    read_weight_file,
)
from modeling.lora import mlx
from modeling.lora.config import AdapterConfig
from modeling.user_files import read_json

MLX_WEIGHTS = "adapters.safetensors"


class AdapterFiles(NamedTuple):
    config: AdapterConfig
    tensors: list[Stored]
    source: Source | None


def read_config(source: Source) -> AdapterConfig:
    content, path = source.json(ADAPTER_CONFIG), source.fetch(ADAPTER_CONFIG)
    if "lora_parameters" in content:
        content = mlx.peft_config(content, str(path))
    # verl writes an alpha of 0. Its newer releases keep the right one beside the adapter's folder.
    if content.get("lora_alpha") == 0 and (meta := path.parent.parent / "lora_train_meta.json").is_file():
        content["lora_alpha"] = read_json(meta).get("lora_alpha")
    return AdapterConfig(content, str(path))


def open_adapter(adapter: Source | Mapping[str, Any], config: Any = None) -> AdapterFiles:
    """`config` is a mapping, a LoraConfig or a file. It takes the place of a folder's own."""
    if isinstance(config, str | os.PathLike):
        path = Path(config, ADAPTER_CONFIG) if os.path.isdir(config) else Path(config)
        config = AdapterConfig(read_json(path), str(path))
    elif config is not None:
        config = AdapterConfig(config, "The adapter's config")
    if isinstance(adapter, Mapping):
        if config is None:
            raise ModelingError("An adapter given as tensors needs config=, since alpha cannot be read off them.")
        return AdapterFiles(config, from_mapping(adapter, "The adapter"), None)
    if config is None and ADAPTER_CONFIG not in adapter and "config.json" in adapter:
        raise ModelingError(
            f"{adapter} has no {ADAPTER_CONFIG}. For full weights, call update_weights or from_pretrained."
        )
    config = config or read_config(adapter)
    if MLX_WEIGHTS in adapter and not any(file in adapter for file in ADAPTER_WEIGHTS):
        return AdapterFiles(config, mlx.peft_tensors(read_weight_file(adapter.fetch(MLX_WEIGHTS))), adapter)
    if (weights := next((file for file in ADAPTER_WEIGHTS if file in adapter), None)) is None:
        raise ModelingError(f"{adapter} holds neither {' nor '.join(ADAPTER_WEIGHTS)}.")
    return AdapterFiles(config, list(read_weight_file(adapter.fetch(weights))), adapter)


def names_same_model(trained_on: str, loaded: str) -> bool:
    """Compares names alone, since nothing in an adapter identifies its base's weights. Copies keep their last part."""
    a, b = (name.replace("\\", "/").rstrip("/").lower() for name in (trained_on, loaded))
    same_place = os.path.realpath(trained_on) == os.path.realpath(loaded)
    in_hub_cache = f"--{a.replace('/', '--')}/" in b or f"--{b.replace('/', '--')}/" in a
    return same_place or in_hub_cache or a.rpartition("/")[2] == b.rpartition("/")[2]
