"""LongRoPE: which requests of a step are rotated by the long frequencies."""

import numpy as np

from modeling.arrays import Array
from modeling.attention import AttentionSpec, ForwardBatch, RotarySpec
from modeling.errors import ModelingError


def context_length(spec: AttentionSpec, trained: int) -> int:
    """`Backend.context_length` for a backend that implements LongRoPE's switch through `long_tokens`."""
    return trained if spec.rotary and spec.rotary.long_frequencies else min(trained, spec.max_length or trained)


def long_tokens(rotary: RotarySpec | None, batch: ForwardBatch) -> Array | None:
    """[tokens]: whether the token's prompt is longer than `max_length`. None for RoPE with one set of frequencies."""
    if not (rotary and rotary.long_frequencies and rotary.max_length):
        return None
    prompts = np.zeros_like(batch.kv_lens_host) if batch.prompt_lens_host is None else batch.prompt_lens_host
    long = prompts > rotary.max_length
    if (~long & (batch.kv_lens_host > rotary.max_length) & (batch.rows_host > 0)).any():
        raise ModelingError(
            f"This model's rotary scaling is implemented for up to {rotary.max_length} tokens, "
            "unless the batch's prompt_lens_host says from the first step on that a sequence is longer."
        )
    return long.repeat(batch.q_lens_host)
