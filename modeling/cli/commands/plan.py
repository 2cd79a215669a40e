"""Show what a model needs, and what would run it, from its config alone."""

import argparse
import os
import re
from dataclasses import replace
from typing import Any

import torch

from modeling import ModelingError, registry
from modeling.attention import EveryToken, LastTokens, OnePer, PerRequest
from modeling.cache.layout import Layout, format_bytes
from modeling.cli.flags import add_load_flags, load_options
from modeling.cli.printing import print_json
from modeling.devices import Device
from modeling.loading.model_config import ModelConfig
from modeling.loading.plan import choose_dtype, plan_load
from modeling.loading.quantised.formats import format_of
from modeling.loading.quantised.packing import describe_packing
from modeling.loading.weight_files import is_adapter
from modeling.loading.weights import weight_bytes
from modeling.lora.base import find_base, model_or_adapter
from modeling.options.loading import LoadOptions
from modeling.parallel.process_group import Ranks

_UNITS = {"B": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("KMGT", 1)
    for suffix, base in (("B", 1000), ("IB", 1024))
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL_OR_CONFIG", help="a hub id, a folder or a config.json")
    parser.add_argument("--memory", help="such as 80GB or 24GiB (default: what the device has free)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_load_flags(parser)


def parse_memory(text: str) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([A-Z]+)", text.strip().upper())
    if not found or found[2] not in _UNITS or float(found[1]) * _UNITS[found[2]] < 1:
        raise ModelingError(f"--memory must be a positive number with a unit, such as 80GB or 24GiB, not {text!r}.")
    return int(float(found[1]) * _UNITS[found[2]])


def _device(name: str) -> Device:
    """The device that `name` stands for. One that this machine lacks is known by its type and its backends."""
    if name == "auto" or not registry.why_missing(wanted := registry.devices[name.partition(":")[0]]):
        return registry.find_device(name)[0]
    registry.device_index(name)

    class Absent(Device):
        type, backends = wanted.type, wanted.backends

        @classmethod
        def missing(cls) -> str | None:
            return wanted.missing()

        def free_memory(self) -> int:
            raise ModelingError(f"This machine has no {name} device, so say how much memory it has with --memory.")

    return Absent()


def _config(name: str, options: LoadOptions) -> tuple[ModelConfig, LoadOptions]:
    """The config that loading `name` would use, and with which options. For an adapter those are of its base."""
    if os.path.isfile(name):
        return ModelConfig.without_weights(name, options), options
    source = model_or_adapter(name, options)
    if is_adapter(source):
        base = find_base(source, options)
        source, options = base.weights, base.options(options)
    return replace(ModelConfig.of_checkpoint(source), weights=None), options


def plan(name: str, memory: int | None, options: LoadOptions) -> dict[str, Any]:
    config, options = _config(name, options)
    device = _device(options.device)
    as_stored = options.device == "auto" and options.dtype is None
    options = options.replace(dtype=config.dtype) if as_stored else options
    planned = plan_load(config, options, Ranks(0, options.ranks_per_copy), device)
    model, dtype, resolution = planned.model, planned.dtype, planned.resolution
    notes = ["The weights and the KV cache are those of one rank.", *planned.sharding] if planned.sharding else []
    if format_of(model.config):
        notes.append("The checkpoint is quantised. Any layers that it leaves plain take more than is counted here.")
    if as_stored and (computed := choose_dtype(device, model, None, dtype)[0]) != dtype:
        notes.append(f"The sizes are for the stored dtype, but {device.name} would compute in {_dtype_name(computed)}.")
    memory = memory or device.free_memory()
    weights = planned.weight_bytes + (planned.drafter.weight_bytes if planned.drafter else 0)
    if on_host := weight_bytes(model, dtype, on_host=True):
        notes.append(f"N-gram tables stay in host memory, and take {format_bytes(on_host)} of it.")

    # With no pages or rows, a layout holds just the one of each that is kept for padding.
    unit = layout = Layout(tuple(resolution.parts), dtype, resolution.page_size)
    if weights >= memory:
        notes.append("The weights do not fit.")
    else:
        try:
            layout = planned.cache_layout(memory - weights)
        except ModelingError as error:
            notes.append(str(error))
        if layout.pages and layout.host_bytes:
            notes.append(f"The cache also takes {format_bytes(layout.host_bytes)} of this host's memory.")
    return {
        "model_type": model.config.model_type,
        "parameters": model.parameter_count,
        "dtype": _dtype_name(dtype),
        "quantised": describe_packing(model),
        "kv_cache_dtype": options.kv_cache_dtype,
        "device": device.name,
        "context_length": planned.context,
        "weight_bytes": weights,
        "cache_bytes_per_token": unit.bytes(EveryToken, OnePer) // unit.page_size,
        "window": unit.window or None,
        "window_bytes_per_token": unit.bytes(LastTokens) // unit.page_size,
        "state_bytes_per_request": unit.bytes(PerRequest),
        "memory_bytes": memory,
        "memory_fraction": options.cache_fraction,
        "tokens": layout.tokens,
        "groups": [
            {"layers": list(g.layers), "spec": g.spec.describe(), "backend": g.backend_name, "pool": g.pool_name}
            for g in resolution.groups
        ],
        "notes": notes,
    }


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _lines(sizes: dict[str, Any]) -> list[str]:
    cache = f"{format_bytes(sizes['cache_bytes_per_token'])} a token"
    if sizes["window"]:
        cache += f", plus {format_bytes(sizes['window_bytes_per_token'])} for each of the last {sizes['window']:,}"
    if sizes["state_bytes_per_request"]:
        cache += f", plus {format_bytes(sizes['state_bytes_per_request'])} a request"
    packing = f", with {sizes['quantised']}" if sizes["quantised"] else ""
    return [
        f"model: {sizes['model_type']}, context of {sizes['context_length']:,} tokens",
        f"parameters: {sizes['parameters']:,}",
        f"weights: {format_bytes(sizes['weight_bytes'])} in {sizes['dtype']}{packing}",
        f"cache: {cache}",
        f"tokens that fit: {sizes['tokens']:,}, in {sizes['memory_fraction']:.0%} of what the weights leave of "
        f"{format_bytes(sizes['memory_bytes'])}",
        f"device: {sizes['device']}",
        *(f"{len(g['layers'])} x {g['spec']}: backend {g['backend']}, pool {g['pool']}" for g in sizes["groups"]),
        *sizes["notes"],
    ]


def run(arguments: argparse.Namespace) -> None:
    memory = None if arguments.memory is None else parse_memory(arguments.memory)
    sizes = plan(arguments.model, memory, LoadOptions(**load_options(arguments)))
    if arguments.json:
        print_json(sizes)
    else:
        print("\n".join(_lines(sizes)))
