"""Cuts a step's queries into blocks, and decides which pruning stages each block runs. On the host, and stateless."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modeling.hip.config import BLOCK, Config

FIELDS = ("token", "count", "position", "page_start", "mask", "middle", "first_stage")
"""The int32 columns of a list of blocks. The `middle` tokens after the sink are pruned, and all later ones attended."""


class Blocks(NamedTuple):
    """Rows of FIELDS: for prompts, and for generated tokens, whose masks last from step to step."""

    prompts: Tensor
    generated: Tensor


def first_stages(config: Config, steps: NDArray[Any]) -> NDArray[Any]:
    """The first stage whose interval divides each step, or the number of stages if none does."""
    due = [steps % stage.refresh == 0 for stage in config.stages]
    return np.stack([*due, np.ones_like(due[0])]).argmax(0)


def _middle(config: Config, positions: NDArray[Any]) -> NDArray[Any]:
    chunk = config.stages[0].chunk
    return np.maximum(positions + 1 - config.window - config.sink_tokens, 0) // chunk * chunk


def plan_blocks(
    config: Config,
    q_lens: NDArray[Any],
    kv_lens: NDArray[Any],
    page_starts: NDArray[Any],
    rows: NDArray[Any],
    steps: NDArray[Any],
) -> Blocks:
    """For requests whose queries are packed one after another. The lists are on the host.

    `steps` is -1 for a request that computes its prompt. Otherwise the request has one query, and `steps` counts the
    earlier ones that it has decoded with the mask in its row of `rows`. Step 0 reads nothing from that mask.
    """
    tokens, first = q_lens.cumsum() - q_lens, kv_lens - q_lens
    counts = np.where(steps < 0, (kv_lens - 1) // BLOCK - first // BLOCK + 1, 0)
    request, number = np.arange(len(counts)).repeat(counts), np.arange(counts.sum())
    edge = (first[request] // BLOCK + number - (counts.cumsum() - counts)[request]) * BLOCK
    start, end = np.maximum(edge, first[request]), np.minimum(edge + BLOCK, kv_lens[request])
    token = (tokens - first)[request] + start
    prompts = (token, end - start, start, page_starts[request], number, _middle(config, start), 0 * number)

    # The window starts where it did when the first stage last ran, so no token goes unseen in between.
    middle = _middle(config, first - steps % config.stages[0].refresh)
    generated = (tokens, q_lens, first, page_starts, rows, middle, first_stages(config, steps))
    lists = np.stack(prompts, 1), np.stack(generated, 1)[steps >= 0]
    return Blocks(*(torch.tensor(blocks, dtype=torch.int32, device="cpu") for blocks in lists))
