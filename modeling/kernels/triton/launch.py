"""What kernels need to know about the card, and the pieces that all of them share."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from modeling.kernels.portable import PORTABLE
from modeling.kernels.triton.compilation import stabilise_cache_keys

stabilise_cache_keys()

INTERPRETED: bool = triton.knobs.runtime.interpret
LOG2E = tl.constexpr(1.4426950408889634)
AMPERE_SHARED_MEMORY = 99 << 10


class Card(NamedTuple):
    processors: int
    shared_memory: int = 64 << 10
    """The bytes that a program can have."""
    major: int = 0
    """Of NVIDIA's compute capability, or 0 for another maker."""

    @property
    def hopper(self) -> bool:
        """It has dependent launch, TMA and Hopper's shared memory, as the B200 does too."""
        return self.major in (9, 10)

    @property
    def ampere(self) -> bool:
        """It has at least asynchronous copies, and the shared memory of an RTX 3090."""
        return self.major >= 8


def card(device: torch.device) -> Card:
    return _probe(device)


@functools.cache
def _probe(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(4 if device.type == "cpu" else 64)
    found: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(found.multi_processor_count)
    if PORTABLE:
        return Card(found.multi_processor_count, AMPERE_SHARED_MEMORY, 8)
    return Card(found.multi_processor_count, found.shared_memory_per_block_optin, found.major)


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
