"""Which files in a trainer's folder are the model that was trained."""

import math
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from modeling.errors import ModelingError
from modeling.loading.source import Source, trainer_checkpoints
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
    r"ref|reference|pissa_(init|backup)|initial_model|(last-)?checkpoint(-\d+)?|last|best|(global_step|epoch|step)_\d+|\..*"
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


class _EarlierMlxAdapter(FilteredSource):
    """mlx-lm's folder, with one of its numbered files in place of the last adapter."""

    def __init__(self, folder: Source, file: str) -> None:
        super().__init__(folder, (name for name in folder.files if name.endswith(f"_{MLX_WEIGHTS}")))
        self._file = file

    def fetch(self, file: str) -> Path:
        return self._whole.fetch(self._file if file == MLX_WEIGHTS else file)


def run_checkpoints(folder: Path) -> list[tuple[str, int, Source]]:
    """The names, steps and files of the checkpoints in a trainer's output folder, in order."""
    if folders := trainer_checkpoints(folder):
        return [(path.name, step, Source(path)) for step, path in folders]
    run = Source(folder)
    matches = filter(None, (re.fullmatch(rf"(\d+)_{MLX_WEIGHTS}", file) for file in sorted(run.files)))
    return [(f"iter-{int(match[1])}", int(match[1]), _EarlierMlxAdapter(run, match[0])) for match in matches]


def has_full_weights(source: Source) -> bool:
    return any(file in source for file in _FULL_FILES)


def has_weights(source: Source) -> bool:
    return has_full_weights(source) or _has_adapter_weights(source)


def _has_adapter_weights(source: Source) -> bool:
    return any(file in source for file in (*ADAPTER_WEIGHTS, MLX_WEIGHTS))


def trained_files(source: Source, hub: Mapping[str, Any], base: Any = None) -> Source:
    """`source` as one model or one adapter. `base` is the option of that name, or `AS_ADAPTER`."""
    if ADAPTER_CONFIG in source:
        if has_full_weights(source) and not _has_adapter_weights(source):  # axolotl's ReLoRA ends so.
            return full_weights(source)
        _refuse_relora(source)
        if below := _plain_lora(source) or (base is not AS_ADAPTER and _trained_instead_of_default(source)):
            return _adapter_view(source, below)
        return _one_of_both(source, hub, base) if has_full_weights(source) else source
    if "lora_adapter" in source.subfolders_with(ADAPTER_CONFIG):  # verl, whose full weights are still the base's.
        has_config = "huggingface" in source.subfolders_with("config.json")
        return _adapter_view(source.below("huggingface") if has_config else source, source.below("lora_adapter"))
    if has_weights(source):
        return source
    if source.local and (source.folder / "actor").is_dir():
        return trained_files(source.below("actor"), hub, base)
    if "huggingface" in source.subfolders_with("config.json") and has_weights(inner := source.below("huggingface")):
        # Under LoRA, verl itself writes peft's whole state there. Only its merger makes a model of that.
        is_peft_state = "lora_train_meta.json" in source and not inner.subfolders_with(ADAPTER_CONFIG)
        if not is_peft_state:
            return trained_files(inner, hub, base)
    if any(file.startswith("model_world_size_") for file in source.files):
        raise ModelingError(
            f"{source} holds verl's shards. Join them first: python -m verl.model_merger merge --backend fsdp "
            f"--local_dir {source} --target_dir {source}/huggingface"
        )
    named = _named_adapters(source)
    if len(named) > 1:
        raise ModelingError(f"{source} holds the adapters {', '.join(named)}. Name the folder of one.")
    if named:  # peft saves an adapter that is not called "default" in a subfolder, and the Trainer its tokenizer above.
        return _adapter_view(source, source.below(named[0])) if has_tokenizer(source) else source.below(named[0])
    return source


def _refuse_relora(source: Source) -> None:
    """At each restart axolotl merges the adapter into the base. Only two subfolders of checkpoints show it."""
    checkpoints = [path for _, path in _checkpoints_beside(source)]
    for path in checkpoints[: checkpoints.index(source.folder) + 1] if checkpoints else ():
        if (path / "relora").is_dir() or (path / "adapter" / ADAPTER_CONFIG).is_file():
            raise ModelingError(
                f"{source} is from ReLoRA, which merges earlier adapters into the base, so its adapter alone may not "
                f"be the trained model. Load the final model, in {source.folder.parent}."
            )


def _checkpoints_beside(source: Source) -> list[tuple[int, Path]]:
    """If `source` is a checkpoint of a Trainer, all those of its run."""
    is_checkpoint = source.local and re.fullmatch(r"checkpoint-\d+", source.folder.name)
    return trainer_checkpoints(source.folder.parent) if is_checkpoint else []


def _plain_lora(source: Source) -> Source | None:
    """The copy of a PiSSA or OLoRA adapter that LLaMA-Factory or ms-swift has converted, to fit the unchanged base."""
    if "pissa_converted" in source.subfolders_with(ADAPTER_CONFIG):
        return source.below("pissa_converted")
    return (
        source.below("converted/default") if (source.folder / "converted/default" / ADAPTER_CONFIG).is_file() else None
    )


def _trained_instead_of_default(source: Source) -> Source | None:
    """A Trainer saves all adapters, each but "default" in a subfolder. The trained one is that which changes."""
    if not (names := _named_adapters(source)):
        return None
    run = _checkpoints_beside(source) or (trainer_checkpoints(source.folder) if source.local else [])
    names_in_run = [name for name in names if all((path / name / ADAPTER_CONFIG).is_file() for _, path in run)]
    if not run or not names_in_run:  # These were put there by hand. peft, too, loads the folder's own.
        warnings.warn(f'{source} stands for its adapter "default", not for {", ".join(names)} below it.', stacklevel=4)
        return None
    others = [Source(path) for _, path in (run[0], run[-1]) if path != source.folder]
    changed = [name for name in (".", *names_in_run) if any(_differ(source.below(name), o.below(name)) for o in others)]
    if len(changed) != 1:
        raise ModelingError(
            f'{source} holds the adapters "default" and {", ".join(names_in_run)}, and its run does not show that just '
            'one was trained. Name the subfolder of one, or for "default", pass this folder to load_adapter.'
        )
    return None if changed == ["."] else source.below(changed[0])


def _differ(first: Source, second: Source) -> bool:
    before = {stored.name: stored.tensor for stored in open_adapter(first).tensors}
    return not all(s.name in before and torch.equal(before[s.name], s.tensor) for s in open_adapter(second).tensors)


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
