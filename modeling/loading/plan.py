"""The load plan: from a config and options to what runs where, in which dtype and in how much memory.

`from_pretrained`, `load_model`, drafters, host engines and `modeling plan` all start here, so they cannot disagree.
Planning takes no memory: the plan's model is on the meta device until `loading.binding.materialise` fills it.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from modeling import registry
from modeling.attention import EveryToken, OnePer
from modeling.cache.layout import Layout, plan_layout
from modeling.cache.pools import Pool
from modeling.devices import Device
from modeling.devices.base import fall_back
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.layers.draft_head import CachelessHead, DraftHead
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.drafters.networks import add_coarse_head, open_draft_network
from modeling.loading.model_config import ModelConfig
from modeling.loading.quantised.activations import add_quantisers
from modeling.loading.quantised.packing import hold_declared_tables, hold_narrow, pack_weights
from modeling.loading.remote_code import refuse_unknown_code
from modeling.loading.weight_files import find_weight_files
from modeling.loading.weights import weight_bytes
from modeling.options.loading import CHUNK_TOKENS, LoadOptions
from modeling.parallel.parallelize import parallelize
from modeling.parallel.process_group import ALONE, Ranks

MAX_CACHE_SHARE = 0.92
"""The largest share of the memory that the weights leave which a KV cache takes by borrowing."""
MAX_DRAFTER_SHARE = 0.25
"""The largest share of the memory for KV caches that a drafter's takes."""
_TARGET_ONLY = ("attention_options", "kv_pool", "kv_cache_dtype", "deterministic", "quantize", "expert_parallel")
"""Options that a drafter does not inherit: drafts need be neither exact nor repeatable, and its layers are others."""


@dataclass(frozen=True)
class LoadPlan:
    options: LoadOptions
    model: CausalLM
    """This rank's shard, with its quantised weights already in their packed shapes."""
    checkpoint: Checkpoint | None
    """None for random weights."""
    device: Device
    dtype: torch.dtype
    dtype_reason: str
    resolution: registry.Resolution
    sharding: list[str]
    """Lines for `explain`."""
    context: int
    """The longest sequence that the model serves."""
    device_reason: str = ""
    drafter: "LoadPlan | None" = None
    """The plan of the drafter, if that is a network."""

    @cached_property
    def weight_bytes(self) -> int:
        return weight_bytes(self.model, self.dtype)

    def cache_layout(self, free_bytes: int) -> Layout:
        """The sizes of the KV cache, given the memory that all the weights leave free."""
        parts, options = self.resolution.parts, self.options
        if self.drafter and isinstance(self.drafter.model, DraftHead):
            parts.append(self.drafter.model.target_state)
        budget = int(int(free_bytes * options.cache_fraction) * (1 - self._drafter_share))
        sizes = (self.resolution.page_size, self.context, budget, options.max_cache_tokens, options.cache_fraction)
        bidirectional = any(spec.traits.bidirectional for spec in self.model.specs)
        layout = plan_layout(parts, self.dtype, *sizes, options.chunk_tokens or CHUNK_TOKENS)
        if self._may_borrow:
            most = plan_layout(parts, self.dtype, layout.page_size, self.context, int(free_bytes * MAX_CACHE_SHARE))
            layout = replace(layout, extra_pages=max(most.pages - layout.pages, 0))
        depends_on_chunking = self.resolution.approximate and not layout.eviction
        return replace(layout, depends_on_chunking=depends_on_chunking, bidirectional=bidirectional)

    def drafter_cache_layout(self, free_bytes: int) -> Layout:
        assert self.drafter
        resolution, tokens = self.drafter.resolution, self.options.max_cache_tokens
        budget = int(int(free_bytes * self.options.cache_fraction) * (1 if tokens else self._drafter_share))
        return plan_layout(resolution.parts, self.dtype, resolution.page_size, self.drafter.context, budget, tokens)

    @property
    def _may_borrow(self) -> bool:
        """Whether the KV cache may outgrow its default share for a while.

        Ranks and drafters would have to grow alike, and a vision tower takes its memory late. CUDA graphs must know
        the pool by its address alone, as those of Triton's dense attention do.
        """
        options = self.options
        if options.memory_fraction or options.max_cache_tokens or options.ranks_per_copy > 1:
            return False
        paged = [g for g in self.resolution.groups if any(isinstance(p.lifetime, EveryToken | OnePer) for p in g.parts)]
        by_address = all((g.backend_name, g.spec.kind, type(g.pool)) == ("triton", "dense", Pool) for g in paged)
        alone = not (self.drafter or self.model.vision)
        return bool(paged) and by_address and alone and self.device.spare_memory() is not None

    @property
    def _drafter_share(self) -> float:
        """The share that gives both KV caches about as many tokens."""
        if self.drafter is None:
            return 0
        drafter, target = (
            Layout(tuple(plan.resolution.parts), self.dtype, 256, pages=32, window_pages=32, requests=1).bytes()
            for plan in (self.drafter, self)
        )
        return min(drafter / (drafter + target), MAX_DRAFTER_SHARE)


def plan_load(
    config: ModelConfig, options: LoadOptions, ranks: Ranks = ALONE, device: Device | None = None
) -> LoadPlan:
    """The plan of one of the `ranks` that share the model. `device` may stand in for one that this machine lacks."""
    config = config.with_overrides(options)
    model, source = config.build(options), config.weights
    if options.trust_remote_code is not False:
        refuse_unknown_code(config.raw, model, config.origin)
    checkpoint = Checkpoint(model, find_weight_files(source), str(source)) if source else None
    device, reason = (device, "as asked") if device else registry.find_device(options.device)
    if not options.triton:
        device.turn_off_triton()
    plan = _plan(model, checkpoint, checkpoint.dtype if checkpoint else config.dtype, options, ranks, device)
    _refuse_approximate_backends(plan)
    return replace(plan, device_reason=reason, drafter=_plan_drafter(plan, config, ranks))


def choose_dtype(
    device: Device, model: CausalLM, asked: torch.dtype | None, stored: torch.dtype
) -> tuple[torch.dtype, str]:
    """The dtype to compute in, and why."""
    if asked is None and stored == torch.bfloat16 and model.overflows_float16 and (reason := device.lacks_bfloat16()):
        return fall_back(torch.float32, f"{reason}, and {model.config.model_type} overflows in float16")
    return device.choose_dtype(asked, stored)


def _plan(
    model: CausalLM,
    checkpoint: Checkpoint | None,
    stored_dtype: torch.dtype,
    options: LoadOptions,
    ranks: Ranks,
    device: Device,
) -> LoadPlan:
    if not checkpoint:
        hold_declared_tables(model)
    sharding = parallelize(model, options, ranks)
    if checkpoint and options.ranks_per_copy > 1:
        checkpoint.read_shards()
    dtype, dtype_reason = choose_dtype(device, model, options.dtype, stored_dtype)
    resolution = registry.resolve(model.specs, device, options.replace(dtype=dtype))
    pack_weights(model, options.quantize, checkpoint.pieces() if checkpoint else None)
    add_quantisers(model, checkpoint.quantised if checkpoint else None, options.kv_cache_dtype)
    if device.kernels == "cpu" and dtype == torch.float32 and not options.deterministic:
        hold_narrow(model, checkpoint.pieces() if checkpoint else None, stored_dtype)
    context = resolution.context_length(model.context_length)
    return LoadPlan(options, model, checkpoint, device, dtype, dtype_reason, resolution, sharding, context)


def _plan_drafter(target: LoadPlan, config: ModelConfig, ranks: Ranks) -> LoadPlan | None:
    options = target.options
    if options.speculate is None:
        return None
    if options.speculate in registry.drafters.entries:
        registry.drafters[options.speculate]  # One that cannot be imported is refused before any memory is taken.
        return None
    network, checkpoint = open_draft_network(options, target.model, target.checkpoint, config.source)
    defaults = {name: LoadOptions.model_fields[name].default for name in _TARGET_ONLY}
    if isinstance(network, CachelessHead):  # It reads the target's KV cache.
        defaults["kv_cache_dtype"] = options.kv_cache_dtype
    attention = options.attention if options.attention in ("torch", "triton") else "auto"
    inherited = options.replace(dtype=target.dtype, attention=attention, **defaults)
    plan = _plan(network, checkpoint, target.dtype, inherited, ranks, target.device)
    add_coarse_head(network, target.model, target.device)
    # A head's config often keeps the length that it was trained at, but it drafts well beyond it.
    trained = target.context if isinstance(network, DraftHead) else min(network.context_length, target.context)
    context = plan.resolution.context_length(trained)
    return replace(plan, context=min([context, *network.longrope_thresholds(context)]))


def _refuse_approximate_backends(plan: LoadPlan) -> None:
    for group in plan.resolution.groups:
        if group.backend.needs_all_heads(group.spec) and plan.options.tensor_parallel > 1:
            raise ModelingError(
                f"The backend {group.backend_name!r} cannot run with tensor_parallel: it needs all of a layer's "
                "heads. Use data_parallel or expert_parallel, or an exact backend."
            )
        if group.backend.approximates(group.spec) and plan.options.speculate is not None:
            raise ModelingError(
                f"speculate cannot be used with the backend {group.backend_name!r}: it selects keys for one generated "
                "token at a time, so verifying several at once would change the output."
            )
