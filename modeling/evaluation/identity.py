"""What a model's records depend on, as parts of the key under which they are stored."""

import hashlib
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modeling.api.language_model import Internals, LanguageModel, LockedModel
from modeling.engine.multimodal.inputs import vision_tower
from modeling.errors import ModelingError
from modeling.evaluation.function_key import function_key
from modeling.evaluation.store import digest
from modeling.kernels.reference.packed import PackedWeight, plain
from modeling.layers.user_hooks import has_user_hooks
from modeling.options.loading import PARALLEL, LoadOptions
from modeling.parallel.world import with_local_device
from modeling.plugins import imported
from modeling.registry import find_device, policies
from modeling.user_files import user_path

CACHE_OPTIONS = ("max_cache_tokens", "memory_fraction")
_WITHOUT_EFFECT = (
    *("token", "cache_dir", "local_files_only", "trust_remote_code", "low_cpu_mem_usage", "attn_implementation"),
    *("prefix_cache", "graphs", "speculate", "draft_tokens", "draft_revision", *PARALLEL, *CACHE_OPTIONS),
    *("device", "base", "revision", "subfolder"),
)
"""Load options that change no result beyond rounding, or that count by the device and files which they lead to."""


def file_fingerprints(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """What changes when one of the files does. Whatever is not a file, or is gone by now, has no stamp."""
    stamps = []
    for path in paths:
        with suppress(OSError, ValueError):
            if path.is_file():
                status = path.stat()
                stamps.append((path.name, status.st_size, status.st_mtime_ns))
    return sorted(stamps)


def option_files(options: LoadOptions) -> list[tuple[str, int, int]]:
    """The stamps of the files that the backend's options name, such as a channel file."""
    values = options.attention_options.values()
    return file_fingerprints(user_path(value) for value in values if isinstance(value, str | PathLike))


def drafter_key(options: LoadOptions) -> list[object]:
    """What changes with the drafter, or with a file in its folder."""
    files = file_fingerprints(user_path(str(options.speculate)).glob("*"))
    return [str(options.speculate), options.draft_tokens, options.draft_revision, files]


def machine(options: LoadOptions) -> list[str]:
    device, _ = find_device(with_local_device(options).device)
    return [device.name, *map(metadata.version, ("torch", "transformers"))]


def _functions(value: Any) -> Iterator[Callable[..., Any]]:
    """The functions in a backend's options: given, listed by layer, or named as a policy or as "module:function"."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _functions(item)
    elif isinstance(value, str) and value in policies.entries:
        yield policies[value]
    elif isinstance(value, str) and re.fullmatch(r"[\w.]+:\w+", value):
        with suppress(ModelingError):  # Its backend says what is wrong with it.
            yield from _functions(imported(value, "An option"))
    elif callable(value):
        yield value


def load_key(options: LoadOptions, any_machine: bool = False) -> str:
    """Equal for load options that give equal records. So a run that ran out of memory can go on with less."""
    exact = options.attention == "auto"  # What a sparse backend computes depends on the chunks.
    ignored, defaults = (*_WITHOUT_EFFECT, *["chunk_tokens"] * exact), LoadOptions()
    chosen = {name: value for name, value in options if name not in ignored and value != getattr(defaults, name)}
    if options.attention == "eviction":  # A small pool shortens the chunks after which a prompt is compacted.
        chosen["max_cache_tokens"] = options.max_cache_tokens
    functions = map(function_key, _functions(options.attention_options))
    return digest(chosen, option_files(options), None if any_machine else machine(options), *functions)


def cache_key(options: LoadOptions) -> str:
    return digest([getattr(options, name) for name in CACHE_OPTIONS])


def model_key(lm: LanguageModel, locked: LockedModel, with_images: bool, any_machine: bool = False) -> str:
    """Goes by the weights as they are in memory, since they may have been updated or come from no file.

    Nothing tells what a user's hook does, so with one the key is new each time.
    """
    engine, adapters = Internals(lm).engine, Internals(lm).adapters
    tokenizer, adapter = locked.prompts.tokenizer, engine.runner.adapters.loaded.get(locked.prompts.adapter)
    weights: list[Any] = [engine.model.state_dict(keep_vars=True), adapter and [adapter.tensors, adapter.merge]]
    if with_images and (tower := vision_tower(engine)):
        weights += [sorted(tower.weights().items()), repr(getattr(lm.processor, "image_processor", None))]
    checksums = hashlib.blake2b()
    for part in _contents(weights):
        checksums.update(_block_sums(part) if isinstance(part, Tensor) else repr(part).encode())
    tokenizer_state = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    )
    config = {name: value for name, value in lm.config.to_dict().items() if name != "_name_or_path"}
    return digest(
        engine.world.all_ranks.gather("evaluate", checksums.hexdigest())[: adapters.options.ranks_per_copy],
        [config, str(lm.dtype), load_key(adapters.options, any_machine)],
        [tokenizer_state, tokenizer.chat_template, tokenizer.special_tokens_map],
        [locked.prompts.eos_ids, lm.generation_config.eos_token_id],
        uuid.uuid4().hex if has_user_hooks(engine.model) else None,
    )


def _contents(value: Any) -> Iterator[Any]:
    """The tensors and plain values within nested containers."""
    if isinstance(value, PackedWeight):
        value = [*value.parts, value.order]
    elif isinstance(value, dict) or is_dataclass(value):
        value = list((value if isinstance(value, dict) else vars(value)).items())
    if isinstance(value, Tensor | str | int | float | slice):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _contents(item)


def _block_sums(tensor: Tensor) -> bytes:
    """The sums of a tensor's bits in blocks. Any change that is not made to deceive them shows."""
    content = plain(tensor).detach().reshape(-1).view(torch.uint8)
    whole = len(content) // 4096 * 4096 * (content.storage_offset() % 4 == 0)
    sums = content[:whole].view(torch.int32).view(-1, 1024).sum(1, dtype=torch.int32) if whole else content[:0]
    return sums.cpu().numpy().tobytes() + content[whole:].cpu().numpy().tobytes()
