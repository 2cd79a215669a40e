"""Dense attention (MHA, GQA and MQA): a key and a value in the KV cache for each token and KV head."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch

from modeling.attention.spec import RotarySpec, Spec, Traits
from modeling.attention.state import EveryToken, LastTokens, Lifetime, StatePart
from modeling.errors import ModelingError
from modeling.kernels.reference.qkv_norm import QKNorm


@dataclass(frozen=True)
class AttentionSpec(Spec):
    """Causal softmax attention: MHA, GQA or MQA. Query head h reads KV head h // (heads / kv_heads).

    score = soft_cap * tanh(scale * q.k / soft_cap) + alibi[h] * (key position - query position), over the last
    `window` tokens (the sliding window), the query's own included. With `sinks`, one learned logit a head joins the
    softmax, with no value. `scale` defaults to head_dim ** -0.5 and `value_dim` to head_dim.

    If `bidirectional`, a query in one of `ImageBatch.blocks_host` also sees the later keys of its block.

    `cache_dtype` and `invariant` come from the options `kv_cache_dtype` and `deterministic`, never from a model.
    """

    kind: ClassVar[str] = "dense"

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int = 0
    scale: float = 0.0
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    alibi: tuple[float, ...] | None = field(default=None, repr=False)
    rotary: RotarySpec | None = None
    cache_dtype: torch.dtype | None = None
    invariant: bool = False
    bidirectional: bool = False

    def __post_init__(self) -> None:
        if min(self.heads, self.kv_heads, self.head_dim) < 1 or self.heads % self.kv_heads:
            raise ModelingError(
                f"Attention cannot have {self.heads} query heads and {self.kv_heads} KV heads of size {self.head_dim}: "
                "all must be positive, and the KV heads must divide the query heads."
            )
        if self.window is not None and self.window < 1:
            raise ModelingError(f"An attention window must hold at least one token, not {self.window}.")
        if self.alibi is not None and len(self.alibi) != self.heads:
            raise ModelingError(f"There are {len(self.alibi)} ALiBi slopes for {self.heads} heads.")
        if self.alibi is not None and self.bidirectional:
            raise ModelingError("ALiBi is not defined for bidirectional blocks.")
        if self.rotary and self.rotary.offset + self.rotary.width > self.head_dim:
            raise ModelingError(f"{self.rotary.width} rotary channels do not fit in a head of {self.head_dim}.")
        object.__setattr__(self, "value_dim", self.value_dim or self.head_dim)
        object.__setattr__(self, "scale", self.scale or self.head_dim**-0.5)

    @property
    def traits(self) -> Traits:
        return Traits(self.rotary, self.window, self.cache_dtype, self.bidirectional, self.invariant)

    @property
    def lifetime(self) -> Lifetime:
        return LastTokens(self.window) if self.window else EveryToken()

    def state(self) -> tuple[StatePart, ...]:
        return (
            StatePart("keys", (self.kv_heads, self.head_dim), self.lifetime, self.cache_dtype),
            StatePart("values", (self.kv_heads, self.value_dim), self.lifetime, self.cache_dtype),
        )

    @property
    def image_features(self) -> tuple[str, ...]:
        return ("M-RoPE",) * bool(self.rotary and self.rotary.axes) + ("bidirectional blocks",) * self.bidirectional

    def describe(self) -> str:
        features = {
            f"window {self.window}": self.window,
            f"soft cap {self.soft_cap}": self.soft_cap,
            "sinks": self.sinks,
            "ALiBi": self.alibi,
            "rotary": self.rotary,
        }
        shape = f"dense attention, {self.heads} heads on {self.kv_heads} KV heads of {self.head_dim}"
        return ", ".join([shape, *(name for name, present in features.items() if present)])

    def as_dense(self) -> "AttentionSpec":
        return self


class AttentionInputs(NamedTuple):
    """What a backend gets for an `AttentionSpec`. q, k and v are [tokens, heads, size] and not yet rotated."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    sinks: torch.Tensor | None = None


class UnnormedInputs(NamedTuple):
    """`AttentionInputs` before their QK-norm, for a backend that `fuses_qk_norm`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    sinks: torch.Tensor | None
    norm: QKNorm


def in_heads(spec: AttentionSpec, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> AttentionInputs:
    """The inputs of `spec`, from tensors whose head axes may be flat."""
    tokens = q.shape[0]
    q, k = q.reshape(tokens, spec.heads, spec.head_dim), k.reshape(tokens, spec.kv_heads, spec.head_dim)
    return AttentionInputs(q, k, v.reshape(tokens, spec.kv_heads, spec.value_dim))
