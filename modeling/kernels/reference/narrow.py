"""`NarrowWeight`: a float32 parameter that takes the 16 bits a value in which it was stored."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

INPUT_MULTIPLE = 32
"""The CPU's kernels take weights whose number of inputs is a multiple of this."""
_METADATA = {"shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad", "grad_fn", "is_leaf", "is_sparse"}
_METADATA |= {"is_cpu", "is_cuda", "is_meta", "itemsize", "dim", "size", "numel", "nelement", "element_size", "nbytes"}
_METADATA |= {"is_floating_point", "is_complex", "is_inference", "_version", "__len__", "__hash__"}
_METADATA |= {"new_empty", "new_zeros", "new_ones", "new_full"}


class NarrowWeight(nn.Parameter):
    """A float32 parameter whose values are all exact in the 16-bit tensor `stored`. Kernels that know it read that.

    Any other operation on its values first turns it, in place and for good, into a plain float32 parameter. So views,
    writes and autograd are those of a plain one, and no value is ever rounded.
    """

    stored: Tensor
    plain_class: type = nn.Parameter
    """What it turns into."""

    @classmethod
    def of(cls, stored: Tensor) -> "NarrowWeight":
        placeholder = torch.full((), torch.nan, dtype=torch.float32, device=stored.device).expand(stored.shape)
        weight = Tensor._make_subclass(cls, placeholder, False)
        weight.stored = stored
        return weight

    def widen(self) -> None:
        with torch.inference_mode(False), torch._C.DisableTorchFunctionSubclass():
            Tensor.data.__set__(self, self.stored.float())  # type: ignore[attr-defined]
        self.__class__ = self.plain_class
        del self.stored

    @property
    def data(self) -> Tensor:
        self.widen()
        return self.data

    @data.setter
    def data(self, values: Tensor) -> None:
        self.widen()
        self.data = values

    def __deepcopy__(self, memo: dict[int, Any]) -> "NarrowWeight":
        return memo.setdefault(id(self), NarrowWeight.of(self.stored.clone()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.widen()
        return self.__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if (getattr(function.__self__, "__name__", "") if name == "__get__" else name) in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        for operand in tree_leaves((args, kwargs)):
            if isinstance(operand, cls):
                operand.widen()
        return function(*args, **kwargs)


def make_room(weight: Tensor, values: Tensor) -> None:
    """Before `values` are written to `as_held(weight)`: widen a narrow weight, unless it can hold them exactly."""
    if isinstance(weight, NarrowWeight) and values.dtype != weight.stored.dtype:
        values = values.float()
        if not torch.equal(values.to(weight.stored.dtype).float(), values):
            weight.widen()


def as_held(weight: Tensor) -> Tensor:
    """The tensor that holds a weight's values. Reading it leaves a `NarrowWeight` narrow."""
    return weight.stored if isinstance(weight, NarrowWeight) else weight
