"""From `speculate=` to a drafter in an engine. Its checks come first, then its weights, and last its KV cache."""

import os
from functools import partial
from typing import Any

from modeling import registry
from modeling.arrays import Array
from modeling.attention import Capture, StatePart
from modeling.attention.batch import locate
from modeling.cache.layout import Layout, format_bytes, plan_layout
from modeling.engine.engine import Engine
from modeling.engine.longrope import RopeSwitches
from modeling.engine.sleep import kv_cache
from modeling.engine.speculation.network import HeadDrafter, ModelDrafter, Network
from modeling.engine.speculation.speculator import guess_ahead
from modeling.engine.speculation.target_states import TargetStates, target_part
from modeling.errors import ModelingError, unknown
from modeling.layers import CausalLM, Embedding
from modeling.layers.draft_head import DraftHead
from modeling.loading.assembly import Placement, materialise, place
from modeling.loading.binding import attach_storage
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.draft_networks import open_mtp, open_network
from modeling.loading.source import Source
from modeling.loading.tokenizers.tokenizer import load_tokenizer
from modeling.loading.weights import weight_bytes
from modeling.options.loading import LoadOptions
from modeling.parallel.parallelize import parallelize
from modeling.parallel.world import World

LARGEST_SHARE = 0.25
"""Of the memory for KV caches, the most that a drafter's takes."""


def _can_run_ahead(placement: Placement) -> bool:
    """Whether a verification can be queued before the last one is read. Recurrent state must be rolled back first."""
    resolution = placement.resolution
    follow = all(group.backend.follows_positions(group.spec) for group in resolution.groups)
    return placement.device.asynchronous and follow and not any(part.recurrent for part in resolution.parts)


class Speculation:
    """The loading of a drafter that has no weights, or of none."""

    target_parts: tuple[StatePart, ...] = ()
    """What it adds to the target's KV pool."""
    share = 0.0
    """Of the memory for KV caches."""

    def __init__(self, options: LoadOptions, placement: Placement) -> None:
        self._options, self._overlaps = options, _can_run_ahead(placement)

    def materialise(self) -> None:
        """After the target's weights."""

    def attach(self, engine: Engine, budget: int, capture: Capture) -> list[str]:
        """Returns lines for `explain`."""
        if (name := self._options.speculate) is None:
            return []
        drafter = registry.drafters[str(name)]()
        ahead = partial(guess_ahead, drafter, engine.runner.verified) if self._overlaps else None
        engine.speculate(drafter, self._options.draft_tokens, ahead)
        return [self._heading(str(name))]

    def _heading(self, what: str) -> str:
        count, overlap = self._options.draft_tokens or "as many as pay", "" if self._overlaps else "not "
        return f"speculation: {what}; drafts a step: {count}; verifications are {overlap}overlapped"


class _NetworkSpeculation(Speculation):
    def __init__(
        self,
        options: LoadOptions,
        opened: tuple[CausalLM, Checkpoint | None],
        target: CausalLM,
        placement: Placement,
        world: World,
    ) -> None:
        super().__init__(options, placement)
        (self._network, self._checkpoint), self._target = opened, target
        if options.tensor_parallel > 1:
            parallelize(self._network, options, world.model)
            if self._checkpoint:
                self._checkpoint.read_shards()
        # Drafts need be neither exact nor repeatable, and the target's choice of backend and pool may not fit it.
        named = isinstance(options.attention, str) and options.attention in ("torch", "triton")
        own = LoadOptions(options.device, placement.dtype, attention=options.attention if named else "auto")
        self._placement = place(self._network, placement.dtype, own)._replace(device=placement.device)
        self._overlaps &= _can_run_ahead(self._placement)
        if isinstance(self._network, DraftHead):
            self.target_parts = (target_part(self._network),)
        ours, theirs = (
            Layout(tuple(one.resolution.parts), one.dtype, 256, 32, 32, 1).bytes()
            for one in (self._placement, placement)
        )
        self.share = min(ours / (ours + theirs), LARGEST_SHARE)

    def materialise(self) -> None:
        materialise(self._network, self._placement, self._checkpoint)
        self._bytes = weight_bytes(self._network, self._placement.dtype)
        for name in ("embed_tokens", "lm_head") if isinstance(self._network, DraftHead) else ():
            if not hasattr(self._network, name):
                self._network.add_module(
                    name, _embedding(self._target) if name == "embed_tokens" else self._target.lm_head
                )

    def attach(self, engine: Engine, budget: int, capture: Capture) -> list[str]:
        model, options, (device, dtype, resolution) = self._network, self._options, self._placement[:3]
        # A head's config often keeps the length that it was trained at, but it drafts well beyond it.
        trained = engine.context if isinstance(model, DraftHead) else min(model.context_length, engine.context)
        context = resolution.context_length(trained)
        context = min([context, *RopeSwitches.of(model, context).lengths])
        tokens = options.max_cache_tokens
        room = budget if tokens else int(budget * self.share)
        layout = plan_layout(resolution.parts, dtype, resolution.page_size, context, room, tokens)
        recurrent = attach_storage(model, resolution, layout, device)
        chunk = engine.chunk_tokens
        verified = engine.runner.verified if self._overlaps else None
        capture = capture if capture and model.capturable else Capture.NEVER
        network = Network(model, device, layout, recurrent, min(capture, resolution.capture), context, chunk, verified)
        if isinstance(model, DraftHead):
            states = TargetStates(model, self._target, engine.layout, layout.requests + 1, device.torch)
            drafter: ModelDrafter = HeadDrafter(network, states, partial(_target_slots, engine))
            engine.runner.around_forward, engine.runner.reads_every_token = states, True
            engine.memory.scratch.append(states.stored)
        else:
            drafter = ModelDrafter(network)
        engine.runner.graph_sets.append(drafter.graphs)
        engine.memory.scratch += kv_cache(model, layout)
        engine.memory.other_weights += model.parameters()
        engine.speculate(drafter, options.draft_tokens, drafter.propose_ahead if verified else None)
        kind = "a small model" if not isinstance(model, DraftHead) else "an EAGLE-3 head"
        what = "the checkpoint's MTP head" if options.speculate == "mtp" else f"{kind} from {options.speculate}"
        return [self._heading(what), f"  weights {format_bytes(self._bytes)}; cache {layout.describe()}"]


def _embedding(target: CausalLM) -> Any:
    return next(module for module in target.modules() if isinstance(module, Embedding))


def _target_slots(engine: Engine, rows: Array, positions: Array) -> Array:
    table = engine.scheduler.cache.table
    return locate(table.pages, table.start[rows], positions, table.page_size)


def open_speculation(
    options: LoadOptions,
    target: CausalLM,
    checkpoint: Checkpoint | None,
    placement: Placement,
    world: World,
    tokenizer: Any,
) -> Speculation:
    """Without a `checkpoint` the target's weights are random, and so are the drafter's."""
    if (name := options.speculate) is None:
        return Speculation(options, placement)
    for group in placement.resolution.groups:
        if group.backend.approximates(group.spec):
            raise ModelingError(
                f"speculate cannot be used with the backend {group.backend_name!r}: it selects keys for one generated "
                "token at a time, so verifying several at once would change the output."
            )
    if name in registry.drafters.entries:
        registry.drafters[str(name)]
        return Speculation(options, placement)
    if name == "mtp":
        return _NetworkSpeculation(options, open_mtp(target, checkpoint), target, placement, world)
    if isinstance(name, str) and "/" not in name and not os.path.exists(name):
        error = unknown("drafter", name, ["mtp", *registry.drafters.entries])
        raise ModelingError(f"{error} A small model or an EAGLE-3 head goes by its folder or hub id.")
    source = Source(name, options.draft_revision, **options.hub)
    opened = open_network(source, target, weights=checkpoint is not None)
    if not isinstance(opened[0], DraftHead):
        _check_vocabulary(source, opened[0], target, tokenizer)
    return _NetworkSpeculation(options, opened, target, placement, world)


def _check_vocabulary(source: Source, network: CausalLM, target: CausalLM, tokenizer: Any) -> None:
    """Sizes alone say little: models of one family pad theirs differently, and add a few special tokens."""
    own = None if tokenizer is None else load_tokenizer(source, network.config)
    if own is None:
        same = abs(network.vocab_size - target.vocab_size) <= target.vocab_size // 100
    else:
        ours, theirs = own.get_vocab(), tokenizer.get_vocab()
        same = len(ours.items() & theirs.items()) >= 0.98 * max(len(ours), len(theirs))
    if not same:
        raise ModelingError(f"{source} has another vocabulary than the model, so none of its drafts would be right.")
