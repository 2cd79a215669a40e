"""Which tensors a kernel may be given. It sees only addresses, so whatever it assumes is checked here."""

import torch
from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_compiling

FLOATS = frozenset((torch.float32, torch.bfloat16, torch.float16))


def is_plain(x: Tensor) -> bool:
    """Whether x holds values in the host's memory, and neither autograd nor a compiler follows what is done to it."""
    if is_compiling() or type(x) is not Tensor or _is_tracing():
        return False
    return x.is_cpu and x.dtype in FLOATS and not x.requires_grad and x.numel() > 0


def fits(tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Whether an optional operand is absent, or contiguous and of this shape and dtype."""
    if tensor is None:
        return True
    readable = tensor.is_cpu and tensor.is_contiguous() and not (tensor.requires_grad and torch.is_grad_enabled())
    return readable and tensor.dtype is dtype and tensor.shape == shape


def with_unit_stride(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in `dtype` and contiguous in its last axis. The caller keeps it until the kernel has run."""
    return tensor if tensor.dtype is dtype and tensor.stride()[-1] == 1 else tensor.to(dtype).contiguous()
