"""What a `quantization_config` comes down to, and the checks that the readers of all methods share."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch

from modeling.kernels.reference.quantisation import Scheme

FP4 = Scheme("e2m1", 32, torch.uint8)
NVFP4 = Scheme("e2m1", 16)
"""NVFP4's e4m3 scales are multiplied by the tensor's scale as they load."""
NF4 = Scheme("nf4", 64)


class Format(NamedTuple):
    """`layout` is a key of `LAYOUTS`. A scale serves `block_rows` rows. With no scheme, a layer stays plain."""

    layout: str
    linears: Scheme | None
    experts: Scheme | None
    block_rows: int = 1
    act_order: bool = False
    symmetric: bool = False
    """Every zero point is 8."""
    inverse_scales: bool = False
    """The codes are divided by the stored scales."""
    zero_offset: Literal["none", "word", "nibble"] = "none"
    """GPTQ v1 stores zero points less one. GPTQModel subtracts from whole words, and others from each nibble."""
    unused_scales: tuple[str, ...] = ()
    """What the config would round besides the weights, and we keep more precise: keys of `UNUSED_SCALES`."""


UNUSED_SCALES = {
    "activations": (".input_scale", ".input_zero_point", ".input_global_scale", "activation_scale"),
    "KV cache": (".k_scale", ".v_scale", ".kv_scale", ".q_scale"),
}
"""The endings of their tensors."""


def require(settings: Mapping[str, Any], **allowed: tuple[Any, ...]) -> None:
    for key, values in allowed.items():
        value = settings.get(key)
        if (value.lower() if isinstance(value, str) else value) not in values:
            wanted = " or ".join(repr(choice) for choice in values if choice is not None) or "null"
            raise ValueError(f"{key}={value!r:.80} is not implemented, only {wanted}")


def size(key: str, value: Any) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{key} must be a positive integer, not {value!r:.80}")
    return value


def fp8_blocks(key: str, block: Any, rounds_inputs: bool) -> Format:
    if block is not None and (not isinstance(block, list | tuple) or len(block) != 2):
        raise ValueError(f"{key} must be two sizes, not {block!r:.80}")
    rows, columns = (1, 0) if block is None else (size(key, side) for side in block)
    scheme = Scheme("e4m3", columns, rounds_inputs=rounds_inputs and block is None)
    return Format("fp8", scheme, scheme, rows)


def without_scales(form: Format, activations: Any, kv_cache: Any) -> Format:
    declared = zip(UNUSED_SCALES, (activations, kv_cache), strict=True)
    return form._replace(unused_scales=tuple(name for name, rounded in declared if rounded))
