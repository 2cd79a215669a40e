"""What kernels need to know about the card, and the pieces that all of them share."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED: bool = triton.knobs.runtime.interpret
LOG2E = tl.constexpr(1.4426950408889634)


class Card(NamedTuple):
    processors: int
    hopper: bool
    """It has dependent launch, and over 200 KB of shared memory a block."""


def card(device: torch.device) -> Card:
    return _probe(device)


@functools.cache
def _probe(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(processors=4 if device.type == "cpu" else 64, hopper=False)
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, torch.version.hip is None and properties.major in (9, 10))


def chained(device: torch.device) -> dict[str, Any]:
    """Launch arguments that let a kernel start while the one before it still runs, where the card can.

    Such a kernel calls `await_inputs` in every program, before it writes anything or reads what a kernel of this step
    wrote. Before that it may read weights and the step's plan.
    """
    return {"CHAINED": True, "launch_pdl": True} if card(device).hopper else {"CHAINED": False}


@triton.jit
def await_inputs(CHAINED: tl.constexpr, BRIEF: tl.constexpr = False):
    """A BRIEF kernel lets the next one start before its own wait, so that a run of them is ready all at once."""
    if CHAINED:
        if BRIEF:
            gdc_launch_dependents()
        gdc_wait()
        if not BRIEF:
            gdc_launch_dependents()


@triton.jit
def tanh(x):
    return 1 - 2 / (tl.exp(2 * x) + 1)


def block(size: int, least: int = 1) -> int:
    """The smallest power of two that holds `size`."""
    return max(1 << (size - 1).bit_length(), least)


def packed(x: torch.Tensor) -> torch.Tensor:
    """`x` with each x[i] contiguous, copied only if it is not."""
    inner = x.stride(-1) == 1 and (x.dim() == 2 or x.shape[1] == 1 or x.stride(1) == x.shape[2])
    return x if inner else x.contiguous()
