"""The only assembly: from a load plan to a running engine. Every part is made here and passed to a constructor."""

from dataclasses import replace
from functools import partial

import torch

from modeling import registry
from modeling.attention import Capture
from modeling.cache.block_table import BlockTable
from modeling.cache.layout import Layout
from modeling.engine.distributed.expert_parallel import ExpertParallelEngine, ExpertParallelRunner
from modeling.engine.distributed.tensor_parallel import TensorParallelEngine, TensorParallelRunner
from modeling.engine.engine import Engine
from modeling.engine.extension import EngineExtension
from modeling.engine.limits import chunk_tokens
from modeling.engine.longrope import LongRope
from modeling.engine.multimodal.encoder import ImageEncoder
from modeling.engine.multimodal.inputs import CrossAttentionImages, Images
from modeling.engine.runner.batch_builder import BatchBuilder
from modeling.engine.runner.model_runner import ModelRunner
from modeling.engine.sampling.sampler import Sampler, SamplingNeeds
from modeling.engine.scheduling.scheduler import Stats
from modeling.engine.speculation.assistant import AssistantDrafter
from modeling.engine.speculation.autoregressive import HeadDrafter, ModelDrafter
from modeling.engine.speculation.block import BlockDrafter, ConfidentSpeculator
from modeling.engine.speculation.network import Network, NetworkSpeculator
from modeling.engine.speculation.speculator import Speculator, guess_ahead
from modeling.engine.speculation.target_states import TargetStates
from modeling.engine.speculation.verification import LastVerification
from modeling.engine.warmup import warm_up
from modeling.layers.dispatch import bind_kernels
from modeling.layers.draft_head import BlockHead, CachelessHead, DraftHead
from modeling.loading.binding import allocate_cache, materialise
from modeling.loading.elastic_pool import ElasticPool
from modeling.loading.plan import LoadPlan
from modeling.loading.vision.tower import Tower
from modeling.lora.manager import Adapters
from modeling.parallel.world import World, check_alike, check_balance, least_free_memory


@torch.inference_mode(False)
@torch.no_grad()
def build_engine(plan: LoadPlan, world: World) -> Engine:
    """Load the weights, size the KV cache by the memory that they leave, and warm up."""
    model, device, options = plan.model, plan.device, plan.options
    check_alike(world.model, f"{model.parameter_count:,} parameters in {plan.dtype} with graphs={options.graphs}")
    check_balance(world.tp_group, device)
    with world.model.fail_together("loading"):
        materialise(plan)
        if plan.drafter and isinstance(network := materialise(plan.drafter), DraftHead):
            network.borrow_from(model)
    engine_class, runner_class = _classes(plan)
    with device.active():
        free_bytes = least_free_memory(world.tp_group, device)
        layout = plan.cache_layout(free_bytes)
        elastic = ElasticPool(layout, device) if layout.extra_pages else None
        recurrent = allocate_cache(plan, layout, elastic)
        capture = _capture(plan, world)
        stats = Stats()
        adapters = Adapters(model, device.kernels)
        sampler = _sampler(plan, layout)
        verified = LastVerification(layout.requests + 1, device.torch)
        builder = BatchBuilder(BlockTable(layout, plan.context), device.torch)
        extensions: list[EngineExtension] = []
        if thresholds := model.longrope_thresholds(plan.context):
            extensions.append(LongRope(thresholds))
        if model.vision:
            extensions.append(_images(plan, layout, adapters, stats))
        if options.speculate is not None:
            extensions += _speculation(plan, layout, free_bytes, capture, adapters, sampler, builder, verified, world)
        followed = verified if options.speculate is not None and overlaps_verification(plan) else None
        runner = runner_class(
            plan, layout, recurrent, capture, adapters, sampler, builder, followed, extensions, world.model
        )
        engine = engine_class(plan, layout, recurrent, elastic, runner, extensions, stats, world)
    if device.asynchronous and device.kernels != "reference" and model.lm_head is not None:
        warm_up(engine)
    return engine


def overlaps_verification(plan: LoadPlan) -> bool:
    """Whether a verification can be queued before the last one is read. The host must have no state to roll back."""

    def overlaps(group: registry.Group, is_target: bool) -> bool:
        settled = not any(part.recurrent for part in group.parts) or (
            is_target and group.backend.commits_later(group.spec)
        )
        return settled and group.backend.follows_positions(group.spec)

    plans = [plan, plan.drafter] if plan.drafter else [plan]
    return plan.device.asynchronous and all(overlaps(g, p is plan) for p in plans for g in p.resolution.groups)


def _classes(plan: LoadPlan) -> tuple[type[Engine], type[ModelRunner]]:
    if plan.options.tensor_parallel > 1:
        return TensorParallelEngine, TensorParallelRunner
    if plan.options.expert_parallel > 1:
        return ExpertParallelEngine, ExpertParallelRunner
    return Engine, ModelRunner


def _capture(plan: LoadPlan, world: World) -> Capture:
    """Which steps run in CUDA graphs."""
    device, options = plan.device, plan.options
    if (recordable := device.graph_backends) is not None:  # Code from elsewhere may launch kernels unseen.
        ours = device.kernels == "cpu" and plan.model.implementation == "native" and world.model.size == 1
        if not (ours and all(group.backend_name in recordable for group in plan.resolution.groups)):
            return Capture.NEVER
    if not (options.graphs and device.graphs and world.model.capturable(device.torch) and plan.model.capturable):
        return Capture.NEVER
    return min(plan.resolution.capture, Capture.DECODE if options.expert_parallel > 1 else Capture.ALWAYS)


def _sampler(plan: LoadPlan, layout: Layout) -> Sampler:
    model, device = plan.model, plan.device
    fused = device.kernels == "triton"  # Its kernels skip the work that a row does not ask for.
    sampler = Sampler(layout.requests, model.vocab_size, device.torch, SamplingNeeds(noise=fused, truncation=fused))
    bind_kernels(sampler, device.kernels, model.invariant)
    return sampler


def _images(plan: LoadPlan, layout: Layout, adapters: Adapters, stats: Stats) -> Images:
    assert plan.model.vision
    tower = Tower(plan.model.vision, plan.checkpoint.files if plan.checkpoint else None, plan.device, plan.dtype)
    refusals = dict.fromkeys(
        f"the backend {group.backend_name} refuses: {', and '.join(reasons)}. Choose torch or triton"
        for group in plan.resolution.groups
        if (reasons := group.backend.unsupported_images(group.spec))
    )
    encoder = ImageEncoder(tower, adapters, plan.options.deterministic, list(refusals))
    return (CrossAttentionImages if layout.images else Images)(encoder, layout, stats)


def _speculation(
    plan: LoadPlan,
    target_layout: Layout,
    free_bytes: int,
    capture: Capture,
    adapters: Adapters,
    sampler: Sampler,
    builder: BatchBuilder,
    verified: LastVerification,
    world: World,
) -> list[EngineExtension]:
    def vocabulary() -> int:
        return min([plan.model.vocab_size, *(adapter.tensors.vocabulary for adapter in adapters.loaded.values())])

    overlaps = overlaps_verification(plan)
    settings = (plan.options.draft_tokens, vocabulary, plan.device, world.agreed)
    if plan.drafter is None:
        drafter = registry.drafters[plan.options.speculate]()
        return [Speculator(drafter, partial(guess_ahead, drafter, verified) if overlaps else None, *settings)]
    model = plan.drafter.model
    cacheless = isinstance(model, CachelessHead)
    layout = replace(target_layout, parts=()) if cacheless else plan.drafter_cache_layout(free_bytes)
    network = Network(
        model=model,
        device=plan.device,
        layout=layout,
        recurrent=allocate_cache(plan.drafter, layout),
        capture=min(capture, plan.drafter.resolution.capture) if capture and model.capturable else Capture.NEVER,
        context=plan.drafter.context,
        chunk_tokens=chunk_tokens(plan),
        sampler=sampler,
        verified=verified if overlaps else None,
    )
    if not isinstance(model, DraftHead):
        return [NetworkSpeculator(ModelDrafter(network), *settings)]
    states = TargetStates(model, plan.model, target_layout, layout.requests + 1, plan.device.torch)
    if isinstance(model, BlockHead):
        speculator_class = ConfidentSpeculator if model.has_confidence else NetworkSpeculator
        return [states, speculator_class(BlockDrafter(network, states), *settings)]
    head_drafter = AssistantDrafter(network, states, builder) if cacheless else HeadDrafter(network, states)
    return [states, NetworkSpeculator(head_drafter, *settings)]
