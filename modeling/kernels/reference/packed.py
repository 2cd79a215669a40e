"""`PackedWeight`: a quantised weight, as a tensor subclass that can stand wherever a plain weight does."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from modeling.kernels.reference.narrow import NarrowWeight, as_held
from modeling.kernels.reference.quantisation import Parts, Scheme, dequantise, interleave, quantise

ROW_ALIGNMENT = 16
"""Kernels read this many bytes of a row at a time."""
PIECE_VALUES = 1 << 24
"""Weights are converted in pieces of this many values, so that no float32 copy of a whole weight is needed."""
_READS_NO_VALUE = {"__get__", "__hash__", "__len__", "dim", "size", "numel", "is_floating_point", "requires_grad_"}
_READS_NO_VALUE |= {"new_zeros", "new_empty", "new_full", "new_ones", "element_size", "is_inference"}


class PackedWeight(Tensor):
    """A tensor of [..., out, in] that holds codes and scales. Kernels that know it read `parts`.

    Cutting it keeps it packed where the codes allow, and `copy_` writes it. Every other operation sees its values. So
    weight rules, adapters and sharding need not know of quantisation.

    With an `order` [..., in] (GPTQ's act-order), column c of the codes belongs to input order[c].
    """

    parts: Parts
    scheme: Scheme
    order: Tensor | None
    extent: tuple[int, ...]
    """The shape, without the cost of asking a tensor subclass for it."""

    def __new__(
        cls, parts: Parts, scheme: Scheme, inputs: int, dtype: torch.dtype = torch.float32, order: Tensor | None = None
    ) -> "PackedWeight":
        extent = (*parts.qweight.shape[:-1], inputs)
        self = Tensor._make_wrapper_subclass(cls, extent, dtype=dtype, device=parts.qweight.device)
        self.parts, self.scheme, self.order, self.extent = parts, scheme, order, extent
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def blank(
        cls, shape: Sequence[int], scheme: Scheme, ordered: bool, dtype: torch.dtype, device: torch.device | str
    ) -> "PackedWeight":
        *rows, inputs = shape
        width, groups = -(-scheme.row_bytes(inputs) // ROW_ALIGNMENT) * ROW_ALIGNMENT, scheme.groups(inputs)
        parts = Parts(
            torch.zeros(*rows, width, dtype=torch.uint8, device=device),
            torch.zeros(*rows, groups, dtype=scheme.scale_dtype, device=device),
            torch.zeros(*rows, groups, dtype=torch.uint8, device=device) if scheme.zeros else None,
        )
        order = torch.zeros(*rows[:-1], inputs, dtype=torch.int32, device=device) if ordered else None
        return cls(parts, scheme, inputs, dtype, order)

    def unpacked(self) -> Tensor:
        values = dequantise(self.parts, self.scheme, self.extent[-1]).to(self.dtype)
        if self.order is None or values.is_meta:
            return values
        return torch.empty_like(values).scatter_(-1, self.order.long()[..., None, :].expand_as(values), values)

    def _mapped(self, change: Callable[[Tensor], Tensor], order: Tensor | None) -> "PackedWeight":
        parts = Parts(*(None if part is None else change(part) for part in self.parts))  # type: ignore[arg-type]
        return PackedWeight(parts, self.scheme, self.extent[-1], self.dtype, order)

    def _columns(self, start: int, stop: int) -> Tensor:
        scheme = self.scheme
        qweight, scales, zeros = self.parts
        if (start, stop) == (0, self.extent[-1]):
            return self
        if self.order is not None or scheme.interleaved or start % 8:
            return self.unpacked()[..., start:stop]
        if scheme.group:  # A cut within a group makes smaller groups that repeat its scale.
            scheme = scheme._replace(group=math.gcd(scheme.group, start))
            kept = torch.arange(start, stop, scheme.group, device=qweight.device) // self.scheme.group
            scales, zeros = scales[..., kept], None if zeros is None else zeros[..., kept]
        qweight = qweight[..., scheme.row_bytes(start) : scheme.row_bytes(stop)]
        return PackedWeight(Parts(qweight, scales, zeros), scheme, stop - start, self.dtype)

    def __getitem__(self, index: Any) -> Tensor:
        index = index if isinstance(index, tuple) else (index,)
        axes = len(self.extent)
        if index and index[0] is Ellipsis:
            index = (slice(None),) * (axes + 1 - len(index)) + index[1:]
        *outer, rows, columns = whole = index + (slice(None),) * (axes - len(index))
        sliced = len(whole) == axes and all(isinstance(entry, int | slice) for entry in outer)
        if not (sliced and isinstance(rows, slice) and isinstance(columns, slice) and columns.step in (None, 1)):
            return self.unpacked()[index]
        cut = self._mapped(lambda part: part[*outer, rows], None if self.order is None else self.order[*outer, :])
        return cut._columns(*columns.indices(self.extent[-1])[:2])

    def narrow(self, dim: int, start: int, length: int) -> Tensor:  # type: ignore[override]
        return self[(slice(None),) * (dim % len(self.extent)) + (slice(start, start + length),)]

    def split(self, size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        cuts = torch.empty(self.extent[dim], device="meta").split(size)
        return tuple(self.narrow(dim, int(cut.storage_offset()), len(cut)) for cut in cuts)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        return self.split(-(-self.extent[dim] // chunks), dim)

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        if dim % len(self.extent) != len(self.extent) - 2:
            return self.unpacked().index_select(dim, index)
        return self._mapped(lambda part: part.index_select(-2, index), self.order)

    def detach(self) -> "PackedWeight":
        return self._mapped(lambda part: part, self.order)

    @property
    def data(self) -> "PackedWeight":  # type: ignore[override]
        return self.detach()

    def to(self, *arguments: Any, **options: Any) -> Tensor:
        if arguments == ("meta",):  # The order is small, and says which weights can share a product.
            return self._mapped(lambda part: part.to("meta"), self.order)
        return self.unpacked().to(*arguments, **options)

    def data_ptr(self) -> int:
        return self.parts.qweight.data_ptr()

    @property
    def packed_bytes(self) -> int:
        return sum(part.nbytes for part in (*self.parts, self.order) if part is not None)

    def copy_(self, source: Tensor, non_blocking: bool = False) -> Tensor:
        """Take over codes of the same scheme as they are, or round plain values to this one's."""
        device = self.parts.qweight.device
        rows = max(PIECE_VALUES // math.prod(self.extent[1:]), 1)
        ordered = self.order is not None
        schemes = (self.scheme, self.scheme._replace(interleaved=False))
        if isinstance(source, PackedWeight) and source.scheme in schemes and (source.order is not None) == ordered:
            for target, piece in zip(self.split(rows), source.split(rows), strict=True):
                target._fill(piece.parts, source.scheme.interleaved)  # type: ignore[attr-defined]
            if self.order is not None and source.order is not None:
                self.order.copy_(source.order)
        elif ordered:
            raise TypeError("Values cannot be rounded for a weight in act-order.")
        else:
            for target, values in zip(self.split(rows), source.split(rows), strict=True):
                target._fill(quantise(values.to(device), self.scheme))  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)
        return self

    def _fill(self, parts: Parts, interleaved: bool = False) -> None:
        if self.scheme.interleaved and not interleaved:
            parts = parts._replace(qweight=interleave(parts.qweight.to(self.parts.qweight.device)))
        for target, new in zip(self.parts, parts, strict=True):
            if target is not None and new is not None:
                width = min(target.shape[-1], new.shape[-1])
                target[..., :width].copy_(new[..., :width])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.extent)}, {self.scheme})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in _READS_NO_VALUE and getattr(getattr(function, "__self__", None), "__name__", "") not in ("T", "mT"):
            with torch._C.DisableTorchFunctionSubclass():
                if name.startswith("new_"):
                    args = (torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:])
                return function(*args, **kwargs)
        if function is torch.cat and (joined := _joined(*args, **kwargs)) is not None:
            return joined
        writes = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
        if (writes and isinstance(args[0], cls)) or isinstance(kwargs.get("out"), cls):
            raise TypeError(f"{name} cannot change a quantised weight in place.")
        args, kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise TypeError(f"{function} cannot take a quantised weight.")


def stored_parts(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold its values: a packed weight's parts, or else the tensor itself."""
    return (
        [part for part in tensor.parts if part is not None] if isinstance(tensor, PackedWeight) else [as_held(tensor)]
    )


def alike(weights: Sequence[Tensor]) -> bool:
    """Whether all are packed so that their rows can lie in one weight."""
    first = weights[0]
    return isinstance(first, PackedWeight) and all(
        isinstance(other, PackedWeight) and other.scheme == first.scheme and _same_order(other.order, first.order)
        for other in weights
    )


def _joined(tensors: Sequence[Any], dim: int = 0) -> PackedWeight | None:
    if not alike(tensors) or dim % tensors[0].dim() != tensors[0].dim() - 2:
        return None
    first = tensors[0]
    columns = zip(*(tensor.parts for tensor in tensors), strict=True)
    parts = Parts(*(None if column[0] is None else torch.cat(column, -2) for column in columns))  # type: ignore[arg-type]
    return PackedWeight(parts, first.scheme, first.extent[-1], first.dtype, first.order)


def _same_order(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def plain(weight: Tensor) -> Tensor:
    """A weight's values as a plain tensor, which is a copy if they are held in fewer bits."""
    if isinstance(weight, NarrowWeight):
        return weight.stored.float()
    return weight.unpacked() if isinstance(weight, PackedWeight) else weight
