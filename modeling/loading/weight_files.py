"""A checkpoint's weight files, read one at a time."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from modeling.errors import ModelingError
from modeling.loading.source import Source
from modeling.user_files import refuse_lfs_pointer

FORMATS = ("model.safetensors", "pytorch_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
"""An adapter's weight files, in order of preference. Each may also be sharded, with an index."""


class Stored(NamedTuple):
    """A tensor, and where it came from."""

    origin: str
    name: str
    tensor: torch.Tensor
    stored_out_in: bool = False
    """The tensor's format stores it as [out, in], so a family's `Transpose` rules do not apply."""


def from_mapping(tensors: Mapping[str, Any], origin: str) -> list[Stored]:
    """Tensors that are already in memory, such as a `state_dict`."""
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise ModelingError(f"{origin} must map names to tensors, but has a {type(tensor).__name__} at {name!r}.")
        if tensor.is_meta or hasattr(tensor, "full_tensor"):
            raise ModelingError(f"{origin}: {name} is offloaded or sharded. Gather the full tensors first.")
    return [Stored(origin, name, tensor.detach()) for name, tensor in tensors.items()]


def find_weight_files(source: Source) -> list[Path]:
    for single in FORMATS:
        index, (stem, suffix) = f"{single}.index.json", single.split(".")
        shards = sorted(file for file in source.files if re.fullmatch(rf"{stem}-\d+-of-\d+\.{suffix}", file))
        if index in source:
            listed = _listed_shards(source, index, optional=single in source)
            if listed and single in source and single not in listed and not _same_weights(source, single, listed):
                raise ModelingError(
                    f"{source} holds two sets of weights that differ, {single} and the shards of {index}. "
                    "Remove the stale one from its folder."
                )
            return source.fetch_all(listed or [single])
        if shards:
            raise ModelingError(f"{source} holds shards such as {shards[0]}, but not their index, {index}.")
        if single in source:
            return [source.fetch(single)]
    raise source.lacks(f"{source} holds no weights: neither {' nor '.join(FORMATS)}, nor an index of their shards.")


def _same_weights(source: Source, single: str, shards: list[str]) -> bool:
    whole = {stored.name: stored.tensor for stored in read_weight_file(source.fetch(single))}
    for _, name, tensor, _ in (stored for file in source.fetch_all(shards) for stored in read_weight_file(file)):
        if name not in whole or whole[name].dtype != tensor.dtype or not torch.equal(whole.pop(name), tensor):
            return False
    return not whole


def _listed_shards(source: Source, index: str, optional: bool) -> list[str]:
    """An `optional` index is left over from an earlier save if all its shards are gone."""
    weight_map = source.json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(f, str) for f in weight_map.values()):
        raise ModelingError(f"{index} of {source} has no weight_map from tensor names to file names.")
    shards = sorted(set(weight_map.values()))
    if optional and not any(shard in source for shard in shards):
        return []
    for shard in shards:
        if Path(shard).name != shard:
            raise ModelingError(f"{index} of {source} names the shard {shard!r}, which is not directly in its folder.")
        if shard not in source:
            raise source.lacks(f"The shard {shard}, which {index} lists, is missing from {source}.")
    return shards


def read_weight_file(path: Path) -> Iterator[Stored]:
    """The file's tensors. They are mapped, so their bytes are read only when they are used."""
    try:
        refuse_lfs_pointer(path)
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    yield Stored(str(path), name, file.get_tensor(name))
        else:
            yield from _read_pickle(path)
    except (SafetensorError, OSError) as error:
        raise ModelingError(f"{path} cannot be read; it may be truncated or damaged ({error}).") from error


def _read_pickle(path: Path) -> list[Stored]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ModelingError(
            f"{path} is damaged, or holds Python objects whose loading would run code. It was not loaded."
        ) from error
    except Exception as error:  # a damaged pickle fails in many ways
        raise ModelingError(f"{path} cannot be read; it may be truncated or damaged ({error}).") from error
    if not isinstance(content, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in content.items()):
        raise ModelingError(f"{path} is not a mapping from names to tensors.")
    return [Stored(str(path), name, tensor) for name, tensor in content.items()]


def is_adapter(source: Source) -> bool:
    """Whether `source` holds an adapter rather than a whole model."""
    if ADAPTER_CONFIG not in source and (weights := next((file for file in ADAPTER_WEIGHTS if file in source), None)):
        raise ModelingError(f"{source} holds {weights}, but no {ADAPTER_CONFIG}.")
    full = [file for single in FORMATS for file in (single, f"{single}.index.json") if file in source]
    if ADAPTER_CONFIG in source and full:
        raise ModelingError(
            f"{source} holds both full weights ({full[0]}) and an adapter, which may or may not be merged into them "
            "already. Move one of the two to a folder of its own."
        )
    return ADAPTER_CONFIG in source
