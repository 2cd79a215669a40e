"""Which files in a trainer's folder are the model that was trained."""

import math
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from modeling.errors import ModelingError
from modeling.loading.source import Source
from modeling.loading.tokenizers.tokenizer import has_tokenizer
from modeling.loading.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, FORMATS, find_weight_files, read_weight_file
from modeling.lora.files import MLX_WEIGHTS, open_adapter, read_config
from modeling.lora.provenance import Provenance, sample

_ADAPTER_FILES = (ADAPTER_CONFIG, *ADAPTER_WEIGHTS, MLX_WEIGHTS)
_FULL_FILES = tuple(file for single in FORMATS for file in (single, f"{single}.index.json"))
AS_ADAPTER = object()
"""For a caller that asks for a folder's adapter, whatever lies beside it."""
_VALUE_HEAD = re.compile(r"(^|\.)(v_head|value_head)\.")
_NOT_TRAINED = re.compile(
    r"ref|reference|pissa_init|(last-)?checkpoint(-\d+)?|last|best|(global_step|epoch|step)_\d+|\..*"
)
"""Subfolders whose adapter is not the one that their parent stands for."""


class FilteredSource(Source):
    """A folder without the files `hidden`, and with the adapter of the folder `adapter` in place of its own.

    `base_weights` is set where the folder's own full weights are those that the adapter goes on.
    """

    def __init__(self, folder: Source, hidden: Iterable[str], adapter: Source | None = None) -> None:
        vars(self).update(vars(folder))
        self._whole, self._adapter, self._hidden = folder, adapter, set(hidden)
        self.files = (folder.files - self._hidden) | {file for file in _ADAPTER_FILES if adapter and file in adapter}
        self.base_weights: Source | None = None

    def __contains__(self, file: str) -> bool:
        return file in self.files or (file not in self._hidden and super().__contains__(file))

    def below(self, folder: str) -> Any:
        return self._whole.below(folder)

    def fetch(self, file: str) -> Path:
        return self._adapter.fetch(file) if self._adapter and file in _ADAPTER_FILES else super().fetch(file)


def has_full_weights(source: Source) -> bool:
    return any(file in source for file in _FULL_FILES)


def has_weights(source: Source) -> bool:
    return has_full_weights(source) or any(file in source for file in (*ADAPTER_WEIGHTS, MLX_WEIGHTS))


def trained_files(source: Source, hub: Mapping[str, Any], base: Any = None) -> Source:
    """`source` as one model or one adapter. `base` is the option of that name, or `AS_ADAPTER`."""
    if ADAPTER_CONFIG in source:
        if "pissa_converted" in source.subfolders_with(ADAPTER_CONFIG):  # LLaMA-Factory's plain form of the adapter.
            return _adapter_view(source, source.below("pissa_converted"))
        if others := _named_adapters(source):
            warnings.warn(
                f'{source} stands for its adapter "default", not for {", ".join(others)} below it.', stacklevel=3
            )
        return _one_of_both(source, hub, base) if has_full_weights(source) else source
    if "lora_adapter" in source.subfolders_with(ADAPTER_CONFIG):  # verl, whose full weights are still the base's.
        has_config = "huggingface" in source.subfolders_with("config.json")
        return _adapter_view(source.below("huggingface") if has_config else source, source.below("lora_adapter"))
    if has_weights(source):
        return source
    if source.local and (source.folder / "actor").is_dir():
        return trained_files(source.below("actor"), hub, base)
    if "huggingface" in source.subfolders_with("config.json") and has_weights(inner := source.below("huggingface")):
        return inner
    if any(file.startswith("model_world_size_") for file in source.files):
        raise ModelingError(f"{source} holds verl's shards. Join them first: python -m verl.model_merger merge")
    named = _named_adapters(source)
    if len(named) > 1:
        raise ModelingError(f"{source} holds the adapters {', '.join(named)}. Name the folder of one.")
    if named:  # peft saves an adapter that is not called "default" in a subfolder, and the Trainer its tokenizer above.
        return _adapter_view(source, source.below(named[0])) if has_tokenizer(source) else source.below(named[0])
    return source


def _named_adapters(source: Source) -> list[str]:
    return [name for name in source.subfolders_with(ADAPTER_CONFIG) if not _NOT_TRAINED.fullmatch(name)]


def full_weights(source: Source) -> Source:
    return FilteredSource(source, _ADAPTER_FILES)


def _adapter_view(folder: Source, adapter: Source | None = None, on_own_weights: bool = True) -> FilteredSource:
    view = FilteredSource(folder, _FULL_FILES, adapter)
    view.base_weights = full_weights(folder) if on_own_weights and has_full_weights(folder) else None
    return view


def _one_of_both(source: Source, hub: Mapping[str, Any], named_base: Any) -> Source:
    """Full weights beside an adapter may be a value head alone, the base, or the base with the adapter merged.

    With a named base, the adapter is what is loaded, unless the full weights turn out to be another model.
    """
    adapter_alone = _adapter_view(source, on_own_weights=False)
    if named_base is AS_ADAPTER:
        return adapter_alone
    samples, is_value_head = dict[str, Any](), True
    for stored in (stored for file in find_weight_files(source) for stored in read_weight_file(file)):
        is_value_head &= _VALUE_HEAD.search(stored.name) is not None
        samples |= {stored.name: sample(stored.tensor)} if stored.tensor.dim() == 2 else {}
    # torchtune's are always merged, so its base need not be downloaded to tell.
    is_torchtune = "adapter_model.pt" in source or re.fullmatch(r"(epoch|step)_\d+", source.folder.name)
    if is_value_head or (named_base and is_torchtune):  # TRL's PPO saves the value head so.
        return adapter_alone
    as_base = as_merged = math.inf
    with suppress(ModelingError):
        config, hub = read_config(source), {**hub, "local_files_only": True} if is_torchtune else hub
        base = Source(named_base, **hub) if named_base else Source(config.base or "", config.revision, **hub)
        if named_base and (ADAPTER_CONFIG in base or not has_full_weights(base)):
            return adapter_alone
        if base.folder.resolve() != source.folder.resolve():
            as_base, as_merged = (Provenance(weights=samples).distance(base, a) for a in ([], [open_adapter(source)]))
    if min(as_base, as_merged) < math.inf:
        return adapter_alone if named_base else _adapter_view(source) if as_base <= as_merged else full_weights(source)
    if is_torchtune:
        return full_weights(source)
    advice = (
        "" if named_base else " Name the weights that the adapter goes on with base= (--base): any, or this folder."
    )
    raise ModelingError(
        f"{source} holds both full weights and an adapter, and the weights are not known to be the adapter's base, "
        f"with or without it.{advice} If one of the two is stale, move its files away."
    )
