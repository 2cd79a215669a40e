"""Applies the options `kv_cache_dtype` and `deterministic` to the specs of the layers that can honour them."""

from dataclasses import replace

import torch

from modeling.attention.spec import Spec
from modeling.attention.specs.dense import AttentionSpec
from modeling.attention.specs.latent import LatentSpec
from modeling.attention.specs.variants import DenseWrapperSpec
from modeling.attention.state import PerRequest
from modeling.errors import ModelingError


def with_precision(spec: Spec, cache_dtype: torch.dtype | None, invariant: bool, what: str) -> tuple[Spec, list[str]]:
    """The spec to run, and the options that its backend must implement. A layer with no keys keeps its dtype."""
    if isinstance(spec, DenseWrapperSpec):
        dense, asked = with_precision(spec.dense, cache_dtype, invariant, what)
        assert isinstance(dense, AttentionSpec)
        return replace(spec, dense=dense), asked
    floats = [part for part in spec.state() if part.dtype is None or part.dtype.is_floating_point]
    keeps_tokens = not all(isinstance(part.lifetime, PerRequest) for part in floats)
    asked = ["kv_cache_dtype"] * (cache_dtype is not None and keeps_tokens) + ["deterministic=True"] * invariant
    if not asked:
        return spec, asked
    if not isinstance(spec, AttentionSpec | LatentSpec) or spec.kind not in ("dense", "latent"):
        raise ModelingError(f"{asked[-1]} is for dense and latent layers, but {what} is of the kind {spec.kind!r}.")
    return replace(spec, cache_dtype=cache_dtype, invariant=invariant), asked
