"""What each `quantize` and cache setting costs SmolLM2-135M-Instruct in perplexity, in float32 on the CPU.

The text is Python's language reference, as the standard library ships it in `pydoc_data.topics`.
"""

from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

import modeling
from benchmarks.measure import Figure
from modeling.kernels.reference.linear import linear
from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.quantisation import E4M3_MAX

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS, LENGTH = ("specialnames", "types", "compound", "execmodel"), 1024
SETTINGS = {
    "quantize=int8": ({"quantize": "int8"}, 1.03),
    "quantize=fp8": ({"quantize": "fp8"}, 1.03),
    "quantize=fp8, inputs rounded too": ({"quantize": "fp8", "round_inputs": True}, 1.03),
    "quantize=int4": ({"quantize": "int4"}, None),
    "kv_cache_dtype=fp8_e4m3": ({"kv_cache_dtype": "fp8_e4m3"}, 1.03),
    "kv_cache_dtype=fp8_e5m2": ({"kv_cache_dtype": "fp8_e5m2"}, None),
}
"""The options, and the most that they may multiply the perplexity by."""


def _with_rounded_inputs(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: Normalisation | None, *epilogue: Any
) -> Tensor:
    """The arithmetic of Hopper's FP8 product."""
    x = x if norm is None else normalise(x, norm)
    scales = x.abs().amax(-1, keepdim=True) / E4M3_MAX
    return linear((x / scales).to(torch.float8_e4m3fn).float() * scales, weight, bias, None, *epilogue)


def perplexity(round_inputs: bool = False, topic_names: tuple[str, ...] = TOPICS, **options: Any) -> float:
    with modeling.from_pretrained(MODEL, device="cpu", dtype="float32", max_cache_tokens=2 * LENGTH, **options) as lm:
        for module in lm.model.modules() if round_inputs else ():
            if isinstance(getattr(module, "weight", None), PackedWeight):
                vars(module)["linear"] = _with_rounded_inputs
        texts = [lm.tokenizer(" ".join(topics[name].split()), verbose=False).input_ids for name in topic_names]
        return lm.perplexity([ids[:LENGTH] for ids in texts]).perplexity


def run() -> Iterator[Figure]:
    yield Figure("float32", exact := perplexity(), "perplexity")
    for name, (options, bound) in SETTINGS.items():
        measured = perplexity(**options)
        note = f"{measured / exact - 1:+.1%}"
        yield Figure(name, measured, "perplexity", target=bound and bound * exact, lower_is_better=True, note=note)
