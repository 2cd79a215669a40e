"""x @ weight.T + bias. In float32 on the CPU, the fastest method depends on the vendor and the number of tokens."""

import functools
import math
import platform
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

LARGE_WEIGHT = 1 << 17
_UNREAD = torch.zeros((), dtype=torch.float32, device="cpu")


def in_blocks(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply by blocks of the weight's rows, as a batch. That uses every core, where MKL would use one."""
    count = math.gcd(len(weight), 4 << (torch.get_num_threads() - 1).bit_length())
    blocks = weight.view(count, -1, weight.shape[1])
    if len(x) == 1:
        return torch.bmm(blocks, x.T.expand(count, -1, -1)).view(1, -1)
    return torch.bmm(x.expand(count, -1, -1), blocks.mT).transpose(0, 1).reshape(len(x), -1)


def transposed(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply with the weight on the left, which MKL does up to twice as fast on Intel's processors."""
    return (weight @ x.T).T.contiguous()


def as_vector(x: Tensor, weight: Tensor) -> Tensor:
    """On Intel's processors MKL's GEMV reads memory a tenth faster than its GEMM of one row."""
    return torch.mv(weight, x[0])[None]


def with_onednn(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply with oneDNN, as `torch.compile` does. Unlike MKL, it uses the widest vectors on any vendor's CPU.

    It keeps code for each shape, gigabytes in the end, so the tokens are padded to one of eight sizes per doubling.
    """
    padding = -len(x) % (1 << max(len(x).bit_length() - 4, 0))
    rows = F.pad(x, (0, 0, 0, padding)) if padding else x.contiguous()
    y: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return y[: len(x)]


GemmVariant = Callable[[Tensor, Tensor], Tensor]
VARIANTS: dict[str, dict[range, GemmVariant]] = {
    "GenuineIntel": {range(1, 2): as_vector, range(7, 49): transposed},
    "AuthenticAMD": {range(1, 3): in_blocks, range(3, sys.maxsize): with_onednn},
}
"""By the CPU's vendor: the numbers of tokens for which a form of the product beats `F.linear`."""


@functools.cache
def _variants_for_this_cpu() -> dict[range, GemmVariant]:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return {}
    listing = Path("/proc/cpuinfo")
    description = listing.read_text() if listing.exists() else platform.processor()
    return next((variants for maker, variants in VARIANTS.items() if maker in description), {})


def gemm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    large = x.is_cpu and x.dtype == torch.float32 and x.dim() == 2 and weight.numel() >= LARGE_WEIGHT
    if large and weight.is_contiguous() and not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
        for tokens, variant in _variants_for_this_cpu().items():
            if x.shape[0] in tokens:
                return variant(x, weight) if bias is None else variant(x, weight).add_(bias)
    return F.linear(x, weight, bias)


def gemv(x: Tensor, weight: Tensor, added: Tensor | None, scale: float) -> Tensor:
    """added + scale * weight @ x, for float32 vectors on the CPU. Where MKL's GEMV is the form, that is one call."""
    if _variants_for_this_cpu() is VARIANTS["GenuineIntel"]:
        return torch.addmv(_UNREAD if added is None else added, weight, x, beta=int(added is not None), alpha=scale)
    y = gemm(x[None], weight, None).view(-1)
    if added is not None:
        return torch.add(added, y, alpha=scale)
    return y if scale == 1 else y.mul_(scale)
