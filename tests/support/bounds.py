"""Makes Triton's interpreter refuse a load or store outside the storage of a kernel's arguments."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder


def watch(monkeypatch):
    extents, run = [], GridExecutor.__call__

    def launch(self, *arguments, **named):
        tensors = (
            leaf if torch.is_tensor(leaf) else getattr(leaf, "base", None) for leaf in tree_leaves((arguments, named))
        )
        storages = [tensor.untyped_storage() for tensor in tensors if torch.is_tensor(tensor)]
        extents[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        return run(self, *arguments, **named)

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(np.asarray(mask.data, bool), pointers.data.shape)]
        size = pointers.get_element_ty().primitive_bitwidth // 8
        for start, stop in extents:  # One load may read from several tensors.
            if addresses.size:
                addresses = addresses[(addresses < start) | (addresses + size > stop)]
        assert not addresses.size, "an access out of bounds"

    def guard(name, pointers_at, mask_at):
        access = getattr(InterpreterBuilder, name)

        def guarded(self, *arguments, **named):
            check(arguments[pointers_at], arguments[mask_at])
            return access(self, *arguments, **named)

        monkeypatch.setattr(InterpreterBuilder, name, guarded)

    monkeypatch.setattr(GridExecutor, "__call__", launch)
    guard("create_masked_load", 0, 1)
    guard("create_masked_store", 0, 2)
    guard("create_atomic_rmw", 1, 3)
