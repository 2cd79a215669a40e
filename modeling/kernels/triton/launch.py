"""What a kernel launch needs to know about the GPU, and the helpers that all kernels share."""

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
SMALL_WEIGHT = 1 << 23
"""A product with fewer weights than this takes the time of its latency, so it runs as a SHORT_KERNEL of `pdl_wait`."""


class GpuInfo(NamedTuple):
    sms: int
    """The number of streaming multiprocessors."""
    shared_memory: int = 64 << 10
    """The bytes of shared memory that a program can have."""
    major: int = 0
    """The major version of NVIDIA's compute capability, or 0 for another vendor."""

    @property
    def hopper(self) -> bool:
        """Whether the GPU has PDL, TMA and Hopper's shared memory, as the B200 does too."""
        return self.major in (9, 10)

    @property
    def ampere(self) -> bool:
        """Whether the GPU has at least asynchronous copies and the shared memory of an RTX 3090."""
        return self.major >= 8


def gpu_info(device: torch.device) -> GpuInfo:
    return _probe(device)


@functools.cache
def _probe(device: torch.device) -> GpuInfo:
    if device.type != "cuda":
        return GpuInfo(4 if device.type == "cpu" else 64)
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return GpuInfo(properties.multi_processor_count)
    if PORTABLE:
        return GpuInfo(properties.multi_processor_count, AMPERE_SHARED_MEMORY, 8)
    return GpuInfo(properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major)


def pdl(device: torch.device) -> dict[str, Any]:
    """Launch arguments for programmatic dependent launch (PDL): a kernel may start while the one before it runs.

    Such a kernel calls `pdl_wait` in every program, before it writes anything or reads what a kernel of this step
    wrote. Before that it may read weights and the step's plan.
    """
    return {"PDL": True, "launch_pdl": True} if gpu_info(device).hopper else {"PDL": False}


@triton.jit
def pdl_wait(PDL: tl.constexpr, SHORT_KERNEL: tl.constexpr = False):
    """A SHORT_KERNEL kernel lets the next one start before its own wait, so that a run of them is ready all at once."""
    if PDL:
        if SHORT_KERNEL:
            gdc_launch_dependents()
        gdc_wait()
        if not SHORT_KERNEL:
            gdc_launch_dependents()


@triton.jit
def pdl_beside(PDL: tl.constexpr, beside):
    """As a SHORT_KERNEL's `pdl_wait`. With `beside`, the kernel needs nothing of the one before it, and runs beside it.

    That one must have finished its own wait. The first program waits all the same, so the next kernel follows both.
    """
    if PDL:
        gdc_launch_dependents()
        if (beside == 0) | (tl.program_id(0) == 0):
            gdc_wait()


@triton.jit
def tanh(x):
    return 1 - 2 / (tl.exp(2 * x) + 1)


def pow2(size: int, minimum: int = 1) -> int:
    """The smallest power of two that holds `size`."""
    return max(1 << (size - 1).bit_length(), minimum)


def row_major(x: torch.Tensor) -> torch.Tensor:
    """`x` with each x[i] contiguous, copied only if it is not."""
    inner = x.stride(-1) == 1 and (x.dim() == 2 or x.shape[1] == 1 or x.stride(1) == x.shape[2])
    return x if inner else x.contiguous()
