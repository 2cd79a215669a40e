"""Quantised weights as codes, scales and zero points. Every checkpoint format is converted to this one form."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.portable import runs_hopper_kernels

BITS = {"uint4": 4, "e2m1": 4, "nf4": 4, "uint8": 8, "e4m3": 8}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
"""The NormalFloat values of QLoRA (Dettmers et al. 2023, appendix E)."""
TABLES = {"e2m1": (*_E2M1, *(-value for value in _E2M1)), "nf4": NF4}
E4M3_MAX = 448.0


class Scheme(NamedTuple):
    """weight = (code - zero) * scale, with one scale and zero for each `group` inputs of a row, or with 0, for all.

    An integer code without `zeros` counts from the middle of its range. A uint8 scale is 2 ** (byte - 127).
    """

    quant_type: str
    group: int = 0
    scale_dtype: torch.dtype = torch.float32
    zeros: bool = False
    rounds_inputs: bool = False
    """Whether many tokens may take the FP8 GEMM, which rounds them to e4m3 with one scale each."""
    interleaved: bool = False
    """Whether the nibbles lie as `interleave` leaves them."""
    double_quantised: bool = False
    """Whether the loader rounds the scales of each stored matrix as QLoRA does. They are still held in float32."""

    @property
    def bits(self) -> int:
        return BITS[self.quant_type]

    @property
    def zero_point(self) -> int:
        return 1 << (self.bits - 1) if self.quant_type.startswith("uint") else 0

    def held_on(self, device: torch.device) -> "Scheme":
        """This scheme in the layout that the device's kernels read."""
        return self.for_hopper() if runs_hopper_kernels(device) else self._replace(interleaved=False)

    def for_hopper(self) -> "Scheme":
        return self._replace(
            interleaved=self.bits == 4 and self.group % (32 if self.quant_type == "uint4" else 16) == 0
        )

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group) if self.group else 1

    def row_bytes(self, inputs: int) -> int:
        return -(-inputs * self.bits // 8)

    def __str__(self) -> str:
        scope = f"{self.group} inputs" if self.group else "row"
        return f"{self.quant_type.removeprefix('u')} with a scale for each {scope}"


class Parts(NamedTuple):
    qweight: Tensor
    """uint8 [..., out, bytes], low nibble first. Rows may have padding at their end."""
    scales: Tensor
    """[..., out, groups]"""
    zeros: Tensor | None = None
    """uint8 [..., out, groups]"""


def nibbles(qweight: Tensor) -> Tensor:
    return torch.stack([qweight & 15, qweight >> 4], -1).flatten(-2)


def pair_nibbles(values: Tensor) -> Tensor:
    values = F.pad(values, (0, 1)) if values.shape[-1] % 2 else values
    return values[..., 0::2] | values[..., 1::2] << 4


def interleave(qweight: Tensor) -> Tensor:
    """Reorder the nibbles of every 16 bytes for the tensor cores, which want inputs 2t and 2t + 1 of 8 from thread t.

    Input 8j + 2t + h becomes nibble j + 4h of word t, so one shift and one mask give both as the halves of a register.
    """
    values = nibbles(F.pad(qweight, (0, -qweight.shape[-1] % 16)))
    return pair_nibbles(values.unflatten(-1, (-1, 4, 8)).mT.flatten(-3))


def grouped(values: Tensor, group: int) -> Tensor:
    """[..., groups, group], with the last group filled up with zeros. With 0, all values are one group."""
    if not group:
        return values[..., None, :]
    missing = -values.shape[-1] % group
    return (F.pad(values, (0, missing)) if missing else values).unflatten(-1, (-1, group))


def dequantise(parts: Parts, scheme: Scheme, inputs: int) -> Tensor:
    """The float32 weight."""
    qweight = nibbles(parts.qweight) if scheme.bits == 4 else parts.qweight
    qweight = (qweight.unflatten(-1, (-1, 8, 4)).mT.flatten(-3) if scheme.interleaved else qweight)[..., :inputs]
    if scheme.quant_type in TABLES:
        values = torch.tensor(TABLES[scheme.quant_type], device=qweight.device)[qweight.int()]
    else:
        values = (qweight.view(torch.float8_e4m3fn) if scheme.quant_type == "e4m3" else qweight).float()
    values, scales = grouped(values, scheme.group), parts.scales.float()
    if scheme.zero_point:
        values -= scheme.zero_point if parts.zeros is None else parts.zeros[..., None]
    values *= ((scales - 127).exp2() if parts.scales.dtype == torch.uint8 else scales)[..., None]
    return values.flatten(-2)[..., :inputs]


def _nearest(values: Tensor, levels: tuple[float, ...]) -> Tensor:
    table = values.new_tensor(levels)
    return torch.bucketize(values, (table[1:] + table[:-1]) / 2)


def _quantise_by_table(values: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    peaks = values.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny * _E2M1[-1])
    if scheme.quant_type == "nf4":
        return _nearest(values * peaks.reciprocal(), NF4), peaks
    scales = stored = peaks / _E2M1[-1]
    if scheme.scale_dtype == torch.uint8:
        exponents = scales.log2().ceil().clamp(-126, 127)
        scales, stored = exponents.exp2(), exponents + 127
    return _nearest(values.abs() / scales, _E2M1) + 8 * (values < 0), stored


def quantise(weight: Tensor, scheme: Scheme) -> Parts:
    """Round to the nearest code. The scales span each group's range, zero included. Nothing is interleaved."""
    values = grouped(weight.float(), scheme.group)
    top = (1 << scheme.bits) - 1
    if scheme.quant_type in TABLES:
        qweight, scales = _quantise_by_table(values, scheme)
        qweight = qweight.to(torch.uint8).flatten(-2)[..., : weight.shape[-1]]
        return Parts(pair_nibbles(qweight), scales[..., 0].to(scheme.scale_dtype))
    low, high = values.amin(-1, keepdim=True).clamp(max=0), values.amax(-1, keepdim=True).clamp(min=0)
    if scheme.zeros:
        scales = (high - low) / top
    else:
        scales = torch.maximum(high, -low) / (scheme.zero_point - 1 if scheme.zero_point else E4M3_MAX)
    scales = scales.clamp(min=torch.finfo(scheme.scale_dtype).tiny).to(scheme.scale_dtype)
    values = values / scales
    zeros = (-low / scales).round().clamp(0, top) if scheme.zeros else None
    if scheme.zero_point:
        qweight = (values.round() + (scheme.zero_point if zeros is None else zeros)).clamp(0, top).to(torch.uint8)
    else:
        qweight = values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    qweight = qweight.flatten(-2)[..., : weight.shape[-1]]
    qweight = pair_nibbles(qweight) if scheme.bits == 4 else qweight
    return Parts(qweight, scales[..., 0], None if zeros is None else zeros[..., 0].to(torch.uint8))
