"""Activation quantisation: the rounding of a layer's inputs, keys or values that a quantised checkpoint declares."""

import functools
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.kernels.reference.quantisation import E4M3_MAX, grouped

EXPONENT_BITS = 0x7F800000
"""Of a float32."""


class Grid(NamedTuple):
    """The numbers of a narrow type. Below `min_normal` they are evenly spaced, which makes int8 a case of a float."""

    lowest: float
    highest: float
    mantissa_bits: int
    min_normal: float


GRIDS = {
    "int8": Grid(-128.0, 127.0, 7, 128.0),
    "e4m3": Grid(-E4M3_MAX, E4M3_MAX, 3, 2.0**-6),
    "e2m1": Grid(-6.0, 6.0, 1, 1.0),
}


class Rounding(NamedTuple):
    """x becomes (nearest(x / scale + zero) - zero) * scale, on the grid of `code`. Each token is rounded by itself.

    With `dynamic`, the scale spans the range of each `group` channels of a token, or with 0, of all its channels.
    """

    code: str
    dynamic: bool = True
    group: int = 0
    symmetric: bool = True
    scale_format: Literal["float", "power of two", "e4m3"] = "float"
    """What a dynamic scale is rounded to. In e4m3, as in NVFP4, it counts in units of the calibrated scale."""
    max_peak: float | None = None
    """A dynamic scale spans no more than this, and larger values saturate."""
    calibrated: tuple[tuple[float, float], ...] = ((1.0, 0.0),)
    """The checkpoint's scale and zero point: one pair, or one for each expert or head."""

    @property
    def needs_calibration(self) -> bool:
        return not self.dynamic or self.scale_format == "e4m3"

    def __str__(self) -> str:
        unit = f"{self.group} channels" if self.group else "token"
        return f"{self.code} with {f'a scale for each {unit}' if self.dynamic else 'calibrated scales'}"


@functools.cache
def device_table(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """`values` in float32, uploaded once, so that no CUDA graph holds the copy."""
    return torch.tensor(values, dtype=torch.float32, device=device)


def _nearest(x: Tensor, grid: Grid) -> Tensor:
    """The nearest number of `grid`, ties to even. It needs no FP8 support from the device."""
    x = x.clamp(grid.lowest, grid.highest)
    exponent = (x.abs().clamp(min=grid.min_normal).view(torch.int32) & EXPONENT_BITS).view(torch.float32)
    step = exponent * 2.0**-grid.mantissa_bits
    return (x / step).round() * step


def _dynamic_scale(groups: Tensor, rounding: Rounding, unit: Tensor | float) -> tuple[Tensor, Tensor | float]:
    """The scale and the zero point of each group."""
    grid = GRIDS[rounding.code]
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    span = 2 * torch.maximum(high, -low).clamp(max=rounding.max_peak or torch.inf) if rounding.symmetric else high - low
    scale = span / (grid.highest - grid.lowest)
    if rounding.scale_format == "power of two":
        scale = ((scale.view(torch.int32) + 0x7FFFFF) & EXPONENT_BITS).view(torch.float32)
    elif rounding.scale_format == "e4m3":
        scale = _nearest(scale / unit, GRIDS["e4m3"]) * unit
    scale = torch.where(scale > 0, scale, unit)
    return scale, 0.0 if rounding.symmetric else _nearest(grid.lowest - low / scale, grid)


def fake_quantise(
    x: Tensor, rounding: Rounding, norm: Normalisation | None = None, ids: Tensor | None = None
) -> Tensor:
    """norm(x) of [rows, channels], rounded, in x's dtype.

    If there are several calibrated scales, `ids` picks one for each row of the result, and rows of x repeat to match.
    """
    x = x if norm is None else normalise(x, norm)
    scale: Tensor | float
    zero: Tensor | float
    scale, zero = rounding.calibrated[0]
    if len(rounding.calibrated) > 1:
        assert ids is not None
        x = x.repeat_interleave(ids.numel() // len(x), 0)
        scale, zero = device_table(rounding.calibrated, x.device)[ids.flatten(), None].split(1, -1)
    groups = grouped(x.float(), rounding.group)
    if rounding.dynamic:
        scale, zero = _dynamic_scale(groups, rounding, scale)
    rounded = (_nearest(groups / scale + zero, GRIDS[rounding.code]) - zero) * scale
    return rounded.flatten(1)[:, : x.shape[1]].to(x.dtype)
