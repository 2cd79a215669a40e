"""What a `quantization_config` comes down to, and the checks that the readers of all methods share."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch

from modeling.kernels.reference.quantisation import Scheme
from modeling.kernels.reference.rounding import Rounding

FP4 = Scheme("e2m1", 32, torch.uint8)
NVFP4 = Scheme("e2m1", 16)
"""NVFP4's e4m3 scales are multiplied by the tensor's scale as they load."""
NF4 = Scheme("nf4", 64)
STATIC_FP8 = Rounding("e4m3", dynamic=False)
NVFP4_INPUTS = Rounding("e2m1", group=NVFP4.group, scale_format="e4m3")


def _path(name: str) -> tuple[str, ...]:
    """Without the wrappers, whose order differs between a multimodal model in memory and its checkpoint."""
    return tuple(part for part in name.split(".") if part not in ("model", "language_model"))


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
    inputs: Rounding | None = None
    """Of the inputs of every quantised layer."""
    kv_cache: Rounding | None = None
    by_module: "Mapping[tuple[str, ...], Format] | None" = None
    """With mixed precision, the format of each quantised module. Of the other fields, only `kv_cache` then counts."""

    @classmethod
    def mixed(cls, modules: "Mapping[str, Format]") -> "Format":
        return cls("mixed precision", None, None, by_module={_path(name): own for name, own in modules.items()})

    def of_weight(self, name: str) -> "Format | None":
        """The format of the innermost declared module around the weight `name`."""
        if self.by_module is None:
            return self
        path = _path(name)
        return next((own for end in range(len(path), 0, -1) if (own := self.by_module.get(path[:end]))), None)

    @property
    def input_roundings(self) -> list[Rounding]:
        formats = self.by_module.values() if self.by_module else [self]
        return list(dict.fromkeys(own.inputs for own in formats if own.inputs))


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


def fp8_blocks(key: str, block: Any, inputs: Rounding | None) -> Format:
    """FP8 weights with a scale for each `block` of rows and columns, or with None, for each row or for all."""
    if block is not None and (not isinstance(block, list | tuple) or len(block) != 2):
        raise ValueError(f"{key} must be two sizes, not {block!r:.80}")
    rows, columns = (1, 0) if block is None else (size(key, side) for side in block)
    fp8_gemm = inputs is not None and inputs.code == "e4m3" and not inputs.group and block is None
    scheme = Scheme("e4m3", columns, rounds_inputs=fp8_gemm)
    return Format("fp8", scheme, scheme, rows, inputs=inputs)
