"""Multi-head latent attention (MLA): every head's key and value are made from one small vector a token."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from modeling.attention.batch import ForwardBatch
from modeling.attention.layer import StatefulLayer
from modeling.attention.spec import RotarySpec, Spec, Traits
from modeling.attention.specs.dense import AttentionInputs, AttentionSpec
from modeling.attention.state import StatePart
from modeling.errors import ModelingError


@dataclass(frozen=True)
class LatentSpec(Spec):
    """Causal softmax attention that keeps, for each token, a latent of `rank` channels and one RoPE key.

    A head's key is [`nope_dim` channels made from the latent | the RoPE key], and its value is `value_dim` channels
    made from the latent. `rotary` rotates the RoPE key, and the channels of a query that meet it.
    """

    kind: ClassVar[str] = "latent"

    heads: int
    rank: int
    nope_dim: int
    value_dim: int
    rotary: RotarySpec
    scale: float
    cache_dtype: torch.dtype | None = field(default=None, kw_only=True)
    invariant: bool = field(default=False, kw_only=True)
    """`cache_dtype` and `invariant` are as in `AttentionSpec`."""

    def __post_init__(self) -> None:
        if min(self.heads, self.rank, self.nope_dim, self.value_dim) < 1 or self.rotary.offset:
            raise ModelingError(f"Latent attention needs positive sizes and a rotary offset of 0, unlike {self}.")

    @property
    def head_dim(self) -> int:
        return self.nope_dim + self.rotary.width

    @property
    def traits(self) -> Traits:
        return Traits(self.rotary, cache_dtype=self.cache_dtype, invariant=self.invariant)

    def state(self) -> tuple[StatePart, ...]:
        """[latent | RoPE key], with the key already rotated."""
        return (StatePart("latents", (self.rank + self.rotary.width,), dtype=self.cache_dtype),)

    def describe(self) -> str:
        return (
            f"latent attention, {self.heads} heads on a latent of {self.rank} and a rotary key of {self.rotary.width}"
        )

    def as_dense(self) -> AttentionSpec:
        rotary = replace(self.rotary, offset=self.nope_dim)
        return AttentionSpec(self.heads, self.heads, self.head_dim, self.value_dim, self.scale, rotary=rotary)

    def cheaper_expanded(self, queries: Any, keys: Any) -> Any:
        """Whether a request takes fewer products in the expanded form than in the absorbed one."""
        pairs = queries * (keys - queries / 2)
        saved = 2 * self.rank - self.nope_dim - self.value_dim
        return pairs * saved > (keys - queries) * self.rank * (self.nope_dim + self.value_dim)


class LatentInputs(NamedTuple):
    """What a backend gets for a `LatentSpec`. Nothing is rotated yet."""

    q: Tensor
    """[tokens, heads, nope | rope]"""
    latent: Tensor
    """[tokens, rank]"""
    rotary_key: Tensor
    """[tokens, rope]"""
    kv_b_weight: Tensor
    """[heads, nope | value, rank]: the weight that makes each head's key and value from a latent."""


def expand(latent: Tensor, rotary_key: Tensor, kv_b_weight: Tensor, nope_dim: int) -> tuple[Tensor, Tensor]:
    """The keys and values of the heads of `kv_b_weight`, as [tokens, heads, size]."""
    expanded = (latent @ kv_b_weight.flatten(0, 1).T).unflatten(1, kv_b_weight.shape[:2])
    keys = torch.cat([expanded[..., :nope_dim], rotary_key[:, None].expand(-1, len(kv_b_weight), -1)], -1)
    return keys, expanded[..., nope_dim:]


class LatentAttention(StatefulLayer[LatentSpec]):
    """The sibling of `RadixAttention` for a `LatentSpec`. On a pool of keys and values it is ordinary attention."""

    def forward(
        self, q: Tensor, latent: Tensor, rotary_key: Tensor, kv_b_weight: Tensor, batch: ForwardBatch
    ) -> Tensor:
        """As in `LatentInputs`, but the head axes may be flat. Returns [tokens, heads * value size]."""
        spec = self.spec
        q, kv_b_weight = q.reshape(-1, spec.heads, spec.head_dim), kv_b_weight.reshape(spec.heads, -1, spec.rank)
        return self.run(LatentInputs(q, latent, rotary_key, kv_b_weight), batch).flatten(1)

    def _run_backend(self, inputs: LatentInputs, batch: ForwardBatch) -> Tensor:
        if self.binding and isinstance(self.binding.spec, AttentionSpec):
            keys, values = expand(inputs.latent, inputs.rotary_key, inputs.kv_b_weight, self.spec.nope_dim)
            return super()._run_backend(AttentionInputs(inputs.q, keys, values), batch)
        return super()._run_backend(inputs, batch)
