"""What stays ours where a host engine has the attention and the caches: RoPE, and the kernels of recurrent layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling import registry
from modeling.arrays import Array
from modeling.attention import AttentionInputs, Backend, ForwardBatch, Spec
from modeling.attention.backends.reference.dense import plan_rope, rotated
from modeling.attention.backends.triton import why_no_triton
from modeling.attention.specs.dense import UnnormedInputs
from modeling.attention.specs.gated_delta import GatedDeltaSpec
from modeling.attention.specs.latent import LatentInputs, LatentSpec
from modeling.kernels.reference.rotary import CosSin, apply_rope


class FusedRope(NamedTuple):
    """The plan of RoPE in Triton."""

    positions: Tensor
    rotary: Any
    """A `Rotary` of the kernels, which import Triton."""


Rope = FusedRope | CosSin | None


class HostAttention(Backend):
    """Applies RoPE. A subclass hands the rest to the host's layers, which have the step's metadata and the cache."""

    triton = False
    """Whether the device runs our Triton kernels."""

    def unsupported(self, spec: Any, device: torch.device, dtype: torch.dtype) -> list[str]:
        """The config's parser has refused other kinds, and the features of attention depend on the host's backend."""
        if isinstance(spec, GatedDeltaSpec) and _runs_triton(device, dtype):
            return registry.backends["triton"]().unsupported(spec, device, dtype)
        return []

    def prepare(self, specs: Sequence[Spec], device: torch.device, dtype: torch.dtype) -> None:
        self.triton = _runs_triton(device, dtype)
        self.recurrent: Backend = registry.backends["triton" if self.triton else "torch"]()
        self._recurrent_specs = {spec for spec in specs if isinstance(spec, GatedDeltaSpec)}

    def recurrent_planner(self) -> "RecurrentPlanner":
        (spec,) = self._recurrent_specs
        return RecurrentPlanner(spec, self.recurrent)

    def fuses_qk_norm(self, spec: Any) -> bool:
        return self.triton and spec.rotary is not None and spec.rotary.width == spec.head_dim

    def plan(self, spec: Any, batch: ForwardBatch, into: None = None) -> Any:
        """The host's context ends where LongRoPE would switch."""
        if (rotary := spec.traits.rotary) is None:
            return None
        if not self.triton:
            return plan_rope(replace(rotary, long_frequencies=None), batch, self)
        from modeling.kernels.triton.attention.rotary import Rotary

        frequencies = self.constant(rotary.frequencies, batch.device)
        return FusedRope(batch.positions, Rotary(frequencies, rotary.mscale, rotary.adjacent, rotary.offset))


def _runs_triton(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type != "cpu" and not why_no_triton(device, dtype)


def rotated_dense(inputs: Any, rope: Rope) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values after QK-norm and RoPE, which on a GPU take one kernel."""
    if not isinstance(rope, FusedRope):
        return *rotated(inputs, rope), inputs.v
    keys, values = (x.new_empty(len(x), 1, *x.shape[1:]) for x in (inputs.k, inputs.v))
    return rotate_and_store(inputs, rope, keys, values, None), keys[:, 0], values[:, 0]


def rotate_and_store(
    inputs: AttentionInputs | UnnormedInputs, rope: FusedRope, keys: Tensor, values: Tensor, slots: Tensor | None
) -> Tensor:
    """Returns the queries. The other arguments are those of `apply_rope_and_store`."""
    from modeling.kernels.triton.attention.rotary import apply_rope_and_store

    norm = inputs.norm if isinstance(inputs, UnnormedInputs) else None
    return apply_rope_and_store(inputs.q, inputs.k, inputs.v, keys, values, rope.positions, slots, rope.rotary, norm)


def rotated_latent(spec: LatentSpec, inputs: LatentInputs, rope: FusedRope | CosSin) -> tuple[Tensor, Tensor]:
    """The queries, whose last channels are those with RoPE, and the RoPE key as [tokens, 1, size]."""
    q, key = inputs.q, inputs.rotary_key[:, None]
    if not isinstance(rope, FusedRope):
        return apply_rope(q, rope._replace(offset=spec.nope_dim)), apply_rope(key, rope)
    from modeling.kernels.triton.attention import rotary

    q = rotary.apply_rope(q, rope.positions, rope.rotary._replace(offset=spec.nope_dim))
    return q, rotary.apply_rope(key, rope.positions, rope.rotary)


class RecurrentPlanner:
    """Plans the steps of the recurrent layers of one `spec`, outside the host's CUDA graphs."""

    def __init__(self, spec: GatedDeltaSpec, kernels: Backend) -> None:
        self.spec, self._kernels = spec, kernels
        self._decode_plans: dict[int, Any] = {}
        """By the number of requests. They are refilled, because the graphs know them by their addresses."""

    def plan(self, rows: Tensor, q_lens: Array, kv_lens: Array) -> Any:
        """`rows` are the requests' places in the host's cache, in a tensor that the plan may keep."""
        lengths: dict[str, Any] = {"q_lens_host": q_lens, "kv_lens_host": kv_lens, "decode": bool((q_lens == 1).all())}
        batch = replace(ForwardBatch.from_positions(rows), rows=rows, **lengths)
        if not batch.decode:
            return self._kernels.plan(self.spec, batch)
        self._decode_plans[len(rows)] = self._kernels.plan(self.spec, batch, self._decode_plans.get(len(rows)))
        return self._decode_plans[len(rows)]
