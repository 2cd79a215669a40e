"""Chooses the prefill attention kernel: the one written for Hopper where it applies, else the portable one."""

import functools
import warnings

import torch
import triton
from torch import Tensor

from modeling.kernels.triton.attention.paged import Partials, Scoring, Tile, attend, choose_tile, new_partials
from modeling.kernels.triton.launch import gpu_info

TESTED_TRITON = "3.6."
"""The Hopper kernel uses an experimental part of Triton. Under any other version it first has to pass a trial."""


def attend_many(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    items: Tensor,
    pages: Tensor,
    scoring: Scoring,
    tile: Tile,
    partials: Partials,
) -> bool:
    """Attention for work items of many tokens. The arguments are those of `paged.attend`.

    Returns whether a `paged.attend` of other items may run `beside` it.
    """
    features = (scoring.window, scoring.soft_cap, scoring.slopes, scoring.sinks)
    plain = not tile.invariant and all(feature is None for feature in features)
    alike = q.dtype == keys.dtype and keys.shape == values.shape and keys.stride() == values.stride()
    if plain and alike and q.dtype.itemsize == 2 and q.shape[-1] in (64, 128) and gluon_works(q.device):
        from modeling.kernels.triton.attention import hopper_prefill

        hopper_prefill.attend(q, keys, values, out, items, pages, scoring.scale, partials)
        return True
    attend(q, keys, values, out, items, pages, scoring, tile, partials)
    return False


@functools.cache
def gluon_works(device: torch.device) -> bool:
    """Whether the kernels that are written in Gluon for Hopper may be used."""
    if not gpu_info(device).hopper or triton.runtime.driver.active.get_current_target().arch != 90:
        return False
    if device.type != "cuda":  # They are only being compiled.
        return True
    if fault := None if triton.__version__.startswith(TESTED_TRITON) else trial(device):
        message = f"Prefill uses the portable kernel: under Triton {triton.__version__} Hopper's {fault}."
        warnings.warn(message, stacklevel=1)
    return not fault


def trial(device: torch.device) -> str | None:
    """Run both kernels on more work items than the GPU has SMs. Returns what went wrong, if anything did."""
    tokens, generator = 1500, torch.Generator(device).manual_seed(0)
    q, keys, values = (
        torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device)
        for shape in ((tokens, 32, 128), (tokens, 1, 8, 128), (tokens, 1, 8, 128))
    )
    rows = [[first, 30, first, 0, 0, first + 30, -1, 0] for first in range(0, tokens, 30)]
    items = torch.tensor(rows, dtype=torch.int32, device=device)
    pages = torch.randperm(tokens, generator=generator, dtype=torch.int32, device=device)
    actual, expected = torch.zeros_like(q), torch.empty_like(q)
    partials = new_partials(items, 1, 32, 128)
    attend(q, keys, values, expected, items, pages, Scoring(0.1), choose_tile(4, 128, q.dtype, device, False), partials)
    try:
        from modeling.kernels.triton.attention import hopper_prefill

        hopper_prefill.attend(q, keys, values, actual, items, pages, 0.1, partials)
    except Exception as error:  # whatever a changed compiler raises
        return f"does not compile ({type(error).__name__})"
    return None if torch.allclose(actual, expected, rtol=0.02, atol=0.02) else "gives other results"
