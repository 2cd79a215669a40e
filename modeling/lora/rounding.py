"""The weights of a QLoRA base in a form of bitsandbytes that no packed format here equals, such as FP4."""

import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from modeling.errors import ModelingError
from modeling.loading.source import Source
from modeling.loading.weight_files import find_weight_files, read_weight_file
from modeling.lora.provenance import short_name


def rounded_weights(weights: Source, rounding: Mapping[str, Any], device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Each weight that the trainer quantised, as its layer saw it. `rounding` is that of a `Provenance`."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise ModelingError(
            f"To round {weights} as in training, install bitsandbytes. Or choose a format with quantize=."
        )
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    names, settings = set(map(short_name, rounding["weights"])), {"quant_type": rounding["quant_type"], "blocksize": 64}
    for stored in (stored for file in find_weight_files(weights) for stored in read_weight_file(file)):
        if short_name(stored.name) in names:
            packed = quantize_4bit(stored.tensor.to(device), compress_statistics=rounding["nested"], **settings)
            yield {stored.name: dequantize_4bit(*packed)}
