"""Limits on a config, checked before anything is built from it. All lie far above real models."""

import re
from collections.abc import Mapping
from typing import Any

from modeling.errors import ModelingError

MAX_DEPTH = 16
MAX_VALUES = 200_000
_COUNTS = {
    re.compile(r"(^|_)layers?$|^n_layer|dense_replace$|layer_freq$|_iters$"): 1024,
    re.compile(r"experts$"): 16384,
    re.compile(r"heads?$|query_group_num$|head_dim$|kv_channels$"): 65536,
    re.compile(r"^num_labels$"): 100_000,
    re.compile(r"_size$|^n_embd$|^d_model$|_rank$|_dim$|_embeddings$|^n_positions$|_length$|window$|_topk$"): 1 << 26,
}


def is_count(key: str) -> bool:
    return any(pattern.search(key) for pattern in _COUNTS)


def check_limits(config: Mapping[str, Any], origin: str) -> None:
    pending: list[tuple[str, Any, int]] = [("", config, 1)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        key, value, depth = pending.pop()
        if isinstance(value, Mapping | list | tuple):
            if depth > MAX_DEPTH:
                raise ModelingError(f"{origin}: {key} is nested deeper than the limit of {MAX_DEPTH} levels.")
            items = value.items() if isinstance(value, Mapping) else ((f"{key}[]", item) for item in value)
            pending += ((str(name), item, depth + 1) for name, item in items)
        elif isinstance(value, int):
            for pattern, limit in _COUNTS.items():
                if abs(value) > limit and pattern.search(key):
                    raise ModelingError(f"{origin}: {key} is {value}, above the limit of {limit:,}.")
    raise ModelingError(f"{origin} holds more than the limit of {MAX_VALUES:,} values.")
