"""The rounding of keys and values that a checkpoint declares, applied around any attention backend."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modeling.attention import AttentionInputs, ForwardBatch, RotarySpec, Spec
from modeling.attention.specs.cross import CrossAttentionInputs, CrossAttentionSpec
from modeling.attention.specs.indexed import IndexedSpec, ReusedIndexSpec
from modeling.attention.specs.latent import LatentSpec
from modeling.attention.specs.variants import DenseWrapperSpec, SharedKVInputs
from modeling.errors import ModelingError
from modeling.kernels.reference.rotary import apply_rope, cos_sin
from modeling.kernels.reference.rounding import Rounding, device_table
from modeling.layers.quantiser import Quantiser

Attend = Callable[[Any, ForwardBatch], Tensor]


class KVQuantiser(nn.Module):
    """What the quantisers of all kinds of attention share. `StatefulLayer.run` calls it in place of the backend."""

    def __init__(self, keys: Rounding | None, values: Rounding | None, rotary: RotarySpec | None) -> None:
        super().__init__()
        self.keys, self.values = (Quantiser(rounding) if rounding else None for rounding in (keys, values))
        self.rotary = rotary
        if values and rotary and rotary.long_frequencies:
            raise ModelingError(
                'This checkpoint declares a quantised KV cache. With LongRoPE that needs kv_cache_dtype="fp8_e4m3".'
            )

    def _round(self, quantiser: Quantiser | None, x: Tensor) -> Tensor:
        """x is [tokens, heads, size], and the scales may be by head."""
        if quantiser is None or len(quantiser.rounding.calibrated) == 1:
            return quantiser(x) if quantiser else x
        return quantiser(x, torch.arange(x.shape[1], device=x.device).expand(x.shape[:2]))

    def _round_rotated(self, quantiser: Quantiser | None, k: Tensor, batch: ForwardBatch) -> Tensor:
        """The keys that the backend's RoPE will turn into the rounded ones: rotated, rounded and rotated back."""
        if quantiser is None or (rotary := self.rotary) is None:
            return self._round(quantiser, k)
        positions, frequencies = batch.positions, device_table(rotary.frequencies, k.device)
        if rotary.axes and batch.images.rope_positions is not None:
            positions = batch.images.rope_positions.index_select(0, device_table(rotary.axes, k.device).int()).T
        rope = cos_sin(positions, frequencies, rotary.mscale, rotary.adjacent, rotary.offset)
        inverse = rope._replace(cos=rope.cos / rotary.mscale**2, sin=rope.sin / -(rotary.mscale**2))
        return apply_rope(self._round(quantiser, apply_rope(k.float(), rope)), inverse).to(k.dtype)


class DenseKVQuantiser(KVQuantiser):
    """The KV cache keeps its dtype, and holds rounded values."""

    def forward(self, attend: Attend, inputs: Any, batch: ForwardBatch) -> Tensor:
        if isinstance(inputs, AttentionInputs | CrossAttentionInputs) and inputs.k is not None:
            assert inputs.v is not None
            keys, values = self._round_rotated(self.keys, inputs.k, batch), self._round(self.values, inputs.v)
            inputs = inputs._replace(k=keys, v=values)
        return attend(inputs, batch)


class ScaledKVQuantiser(KVQuantiser):
    """For a KV cache in e4m3, which rounds as it stores. The scales move to the queries and the outputs."""

    def _scales(self, quantiser: Quantiser | None, heads: int, device: torch.device) -> Tensor | float:
        scales = tuple(scale for scale, _ in quantiser.rounding.calibrated) if quantiser else (1.0,)
        if len(scales) == 1:
            return scales[0]
        return device_table(scales, device).repeat_interleave(heads // len(scales))[:, None]

    def forward(self, attend: Attend, inputs: Any, batch: ForwardBatch) -> Tensor:
        q, device = inputs.q, inputs.q.device
        inputs = inputs._replace(q=(q * self._scales(self.keys, q.shape[1], device)).to(q.dtype))
        if not isinstance(inputs, SharedKVInputs) and inputs.k is not None:
            pairs = ((inputs.k, self.keys), (inputs.v, self.values))
            k, v = ((x / self._scales(quantiser, x.shape[1], device)).to(x.dtype) for x, quantiser in pairs)
            inputs = inputs._replace(k=k, v=v)
        return (attend(inputs, batch) * self._scales(self.values, q.shape[1], device)).to(q.dtype)


class LatentKVQuantiser(KVQuantiser):
    """MLA. As in transformers, the latents count as the cache's keys, and the rotary keys as its values."""

    def __init__(self, keys: Rounding | None, values: Rounding | None, rotary: RotarySpec | None) -> None:
        super().__init__(keys, values, rotary)
        if keys and len(keys.calibrated) > 1:
            raise ModelingError("This checkpoint has KV cache scales for each head, but MLA's heads share one cache.")
        self.expansion: Quantiser | None = None
        """Rounds the latents once more, as the inputs of a quantised `kv_b_proj`."""

    def forward(self, attend: Attend, inputs: Any, batch: ForwardBatch) -> Tensor:
        mla = inputs if isinstance(inputs.latent, Tensor) else inputs.latent
        rounded = mla._replace(
            latent=self._round(self.expansion, self._round(self.keys, mla.latent)),
            rotary_key=self._round_rotated(self.values, mla.rotary_key[:, None], batch)[:, 0],
        )
        return attend(rounded if mla is inputs else inputs._replace(latent=rounded), batch)


def kv_quantiser(spec: Spec, keys: Rounding | None, values: Rounding | None, fp8_cache: bool) -> KVQuantiser:
    """The quantiser for a layer of `spec`. With `fp8_cache`, the KV cache is held in e4m3."""
    inner = spec.latent if isinstance(spec, IndexedSpec | ReusedIndexSpec) else spec
    if isinstance(inner, LatentSpec):
        return LatentKVQuantiser(keys, values, inner.rotary)
    dense = spec.dense if isinstance(spec, DenseWrapperSpec | CrossAttentionSpec) else spec.as_dense()
    if dense is None:
        raise ModelingError(f"This checkpoint declares a quantised KV cache, which {spec.kind} layers do not have.")
    if fp8_cache and keys and keys.code == "e4m3":
        return ScaledKVQuantiser(keys, values, None)
    return DenseKVQuantiser(keys, values, dense.rotary)
