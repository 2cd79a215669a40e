"""One of our models inside a host engine: sharded over the host's ranks, on its attention, filled by its loader."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from modeling.attention import Backend, ForwardBatch
from modeling.attention.backends.reference.dense import plan_rope
from modeling.attention.specs.latent import LatentInputs, LatentSpec
from modeling.errors import ModelingError
from modeling.kernels.reference.rotary import CosSin, apply_rope
from modeling.layers import CausalLM
from modeling.loading.binding import materialise
from modeling.loading.model_config import ModelConfig
from modeling.loading.plan import plan_load
from modeling.loading.targets import Targets
from modeling.loading.weight_files import Stored
from modeling.loading.weights import untie
from modeling.options.loading import LoadOptions
from modeling.parallel.process_group import HostRanks


class HostAttention(Backend):
    """Plans RoPE. A subclass hands the rest to the host's layers, which have the step's metadata and the cache."""

    def unsupported(self, spec: Any, device: torch.device, dtype: torch.dtype) -> list[str]:
        return []  # The config's parser has refused other kinds, and features depend on the host's backend.

    def plan(self, spec: Any, batch: ForwardBatch, into: None = None) -> CosSin | None:
        # The host's context ends where LongRoPE would switch.
        return plan_rope(spec.rotary and replace(spec.rotary, long_frequencies=None), batch, self)


def rotated_latent(spec: LatentSpec, inputs: LatentInputs, rope: CosSin) -> tuple[Tensor, Tensor, Tensor]:
    """The queries' channels without and with RoPE, and the RoPE key as [tokens, 1, size]."""
    q_nope, q_rope = inputs.q.split([spec.nope_dim, spec.rotary.width], -1)
    return q_nope, apply_rope(q_rope, rope), apply_rope(inputs.rotary_key[:, None], rope)


def build(raw: Mapping[str, Any], attention: HostAttention, group: Any, kv_pool: str = "auto") -> CausalLM:
    """A model with random weights, in torch's default dtype and on its default device, which both hosts set.

    `group` is the host's tensor-parallel group. Its own all-reduce is used, which its CUDA graphs can hold.
    """
    defaults = {"device": torch.get_default_device(), "dtype": torch.get_default_dtype(), "trust_remote_code": False}
    options = LoadOptions(**defaults, attention=attention, kv_pool=kv_pool, tensor_parallel=group.world_size)
    ranks = HostRanks(group.rank_in_group, group.world_size, group.all_reduce)
    return materialise(plan_load(ModelConfig(raw), options, ranks))


@torch.no_grad()
def load_weights(model: CausalLM, weights: Iterable[tuple[str, Tensor]], whole: bool) -> None:
    """Write each tensor as it comes. A `whole` checkpoint must fill every parameter once; an update need not."""
    targets, seen, tied = Targets(model), [], {}
    for stored_name, values in weights:
        stored = Stored("The checkpoint", stored_name, values)
        seen.append(stored._replace(tensor=values.to("meta")))
        for name, tensor in targets.place(stored):
            if name in targets.tied_to:
                tied[name] = tensor.clone()
            else:
                targets.by_name[name].view(model).copy_(tensor)
    filled = targets.check(seen)
    if whole and (missing := targets.missing(filled)):
        raise ModelingError(f"The checkpoint lacks tensors that the config calls for: {', '.join(missing[:3])}.")
    for name, tensor in tied.items():
        held = model.get_parameter(name)
        if targets.tied_to[name] in filled and not torch.equal(held, tensor.to(held)):
            untie(model, name)
        model.get_parameter(name).copy_(tensor)
