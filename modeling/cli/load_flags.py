"""The options of `from_pretrained` as flags."""

import argparse
import os
from typing import Any

from modeling.cli.values import json_object
from modeling.options.loading import PARALLEL
from modeling.parallel.world import launched

_FLAGS: dict[str, dict[str, Any]] = {
    "device": {"help": "auto, cpu, cuda, cuda:1, ..."},
    "dtype": {"help": "auto, float32, bfloat16 or float16"},
    "revision": {"help": "a branch, tag or commit of a hub id"},
    "base": {"help": "the base model of an adapter or a run, in place of the one that it names"},
    "implementation": {"help": "auto, native or transformers: whose model code runs"},
    "attention": {"help": "auto, or a backend from `modeling list`"},
    "attention_options": {"type": json_object, "metavar": "JSON", "help": "the backend's options, as a JSON object"},
    "kv_pool": {"help": "auto, or a pool from `modeling list`"},
    "kv_cache_dtype": {"help": "auto, fp8_e4m3 or fp8_e5m2"},
    "quantize": {"help": "int8, fp8, int4 or nf4: round the weights as they load"},
    "deterministic": {"action": "store_const", "const": True, "help": "results that do not depend on the batch"},
    "triton": {"action": argparse.BooleanOptionalAction, "help": "--no-triton: plain torch for layers and attention"},
    "max_cache_tokens": {"type": int, "help": "the size of the KV cache"},
    "memory_fraction": {"type": float, "help": "the KV cache's share of the free memory (default 0.5)"},
    "chunk_tokens": {"type": int, "help": "chunked prefill: the most tokens in a step (default: by the model's size)"},
    "tensor_parallel": {"type": int, "metavar": "N", "help": "under torchrun: shard each layer over N ranks"},
    "expert_parallel": {"type": int, "metavar": "N", "help": "under torchrun: share out the experts among N ranks"},
    "data_parallel": {
        "type": int,
        "metavar": "N",
        "help": "under torchrun: copies of the model (default: all that fit)",
    },
}
_SPECULATION_FLAGS: dict[str, dict[str, Any]] = {
    "speculate": {
        "metavar": "DRAFTER",
        "help": "suffix, mtp, or the folder or hub id of a small model or EAGLE-3 head",
    },
    "draft_tokens": {"type": int, "metavar": "N", "help": "the drafts of a step (default: as many as pay)"},
    "draft_revision": {"metavar": "NAME", "help": "the branch, tag or commit of a drafter on the hub"},
}


def add_load_arguments(parser: argparse.ArgumentParser, generates: bool = False) -> None:
    group = parser.add_argument_group("loading")
    for name, settings in (_FLAGS | (_SPECULATION_FLAGS if generates else {})).items():
        group.add_argument(f"--{name.replace('_', '-')}", **settings)


def load_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Under torchrun, the ranks that one copy of the model does not need hold more copies."""
    given = {
        name: value for name in (*_FLAGS, *_SPECULATION_FLAGS) if (value := getattr(arguments, name, None)) is not None
    }
    width = max(given.get("tensor_parallel", 1) * given.get("expert_parallel", 1), 1)
    copies = launched()[1] // width if "TORCHELASTIC_RUN_ID" in os.environ else 1
    return {"data_parallel": copies, **given} if copies > 1 else given


def speaks(arguments: argparse.Namespace) -> bool:
    """Of the ranks that run one command together, only the first prints and writes its results."""
    together = hasattr(arguments, "data_parallel") and any(load_options(arguments).get(n, 1) > 1 for n in PARALLEL)
    return not together or launched()[0] == 0
