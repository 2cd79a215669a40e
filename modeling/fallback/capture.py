"""Judges whether a model's code can run in a CUDA graph: it must move no value between the host and the device.

The code runs on the meta device, which has no values, so every attempt to read one fails.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from modeling.fallback import network, sides
from modeling.fallback.fusion import Fusions
from modeling.fallback.interface import RUN, Call, attending, select
from modeling.fallback.probes import TOKENS, Findings

_FROM_VALUES = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)


class _Transfer(Exception):
    pass


class _NoUploads(TorchDispatchMode):
    """A number on the host may join an operation as a scalar, but no tensor may be copied from there."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        inputs, outputs = ([x for x in tree_leaves(tree) if isinstance(x, Tensor)] for tree in ((args, kwargs), result))
        copies = func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
        masks = "index" in func.__name__ and any(x.dtype == torch.bool for x in inputs[1:])
        if masks or (any(x.is_meta for x in outputs) and any(x.is_cpu and (copies or x.dim()) for x in inputs)):
            raise _Transfer
        return result


class _NoLiterals(TorchFunctionMode):
    """Python values that become a tensor on the device, which the dispatcher never sees on the host."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in _FROM_VALUES and result.is_meta and not isinstance(args[-1], Tensor):
            raise _Transfer
        indices = (args[1] if type(args[1]) is tuple else args[1:2]) if func in _INDEXING else ()
        if any(isinstance(index, list) for index in indices):
            raise _Transfer
        return result


def _attend(call: Call) -> Tensor:
    return call.v.new_empty(*call.q.shape[:2], call.v.shape[2])


def can_capture(config: Any, findings: Findings, dtype: torch.dtype) -> bool:
    meta_network = network.build(config, dtype)
    sides.remove_tower(meta_network, findings.tower)
    fusions = Fusions()
    vars(fusions)["mix"] = lambda x, *_: torch.empty_like(x)  # Its kernels never wait, but its definition does.
    fusions.install(meta_network)
    select(meta_network, RUN)
    halves = network.Halves(meta_network, findings.body, findings.output)
    try:
        with torch.no_grad(), attending(_attend), _NoLiterals(), _NoUploads():
            for count in (1, TOKENS):
                ids = torch.empty(count, dtype=torch.long, device="meta")
                halves.logits(halves.hidden(ids, ids))
                if findings.images and findings.images.mrope:
                    halves.hidden(ids, ids.expand(3, -1))
    except Exception:  # The meta device refuses a read in many ways.
        return False
    return True
