"""CUDA graphs: the shapes for which they are captured, their keys, and capture and replay."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from modeling.arrays import ceil_div, padded
from modeling.attention import ForwardBatch
from modeling.devices import Device
from modeling.engine.runner.staging import Staged
from modeling.engine.sampling.sampler import SamplingNeeds
from modeling.engine.step import ForwardMode, StepPlan

DECODE_REQUESTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
PREFILL_TOKENS = (16, 32, 64, 128, 192, 256, 384, 512)
PREFILL_REQUESTS = (1, 2, 8, 32)
LONG_GRAPH_TOKENS = (640, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096, 5120, 6144)
LONG_GRAPH_REQUESTS = (32, 160, 288, 544, 1056)
"""The shapes of larger prefills. They are few, so that the warm-up can capture all those of up to 31 requests."""
EXACT_REQUESTS = 32
FREE_TOKENS = 64
"""A step of up to so many tokens takes about as long as one of fewer, so padding it costs nothing."""
HOST_BOUND_KV_TOKENS = 300_000
"""An H100 reads about this many tokens of a layer's KV cache in the time that the host takes to launch the layer."""
EAGER_STEPS = 2
"""How often a long prefill that the warm-up did not capture runs eagerly before it gets a graph."""
BORROWED_STEPS = 16
"""How often a size replays a larger graph before it gets its own. A capture takes ten or twenty steps' time."""

R = TypeVar("R")


class GraphShape(NamedTuple):
    tokens: int
    requests: int


class GraphKey(NamedTuple):
    """All that decides which kernels a step launches."""

    shape: GraphShape
    mode: ForwardMode
    shared_prefixes: bool = False
    active_adapter: int = 0
    """The slot of the adapter that all tokens use, or `MIXED`."""
    needs: SamplingNeeds | None = None
    """None if nothing is sampled in the graph."""
    logits: bool = False
    """Whether the graph ends with the logits, for constraints or requests that pause."""
    extension_inputs: tuple[int, ...] = ()
    """The `InputKind` of each of the engine's extensions."""
    width: int = 1
    """The tokens that are sampled or drafted for each request."""


def _round_up(count: int, sizes: tuple[int, ...]) -> int | None:
    return sizes[bisect_left(sizes, count)] if count <= sizes[-1] else None


def decode_shape(requests: int) -> GraphShape | None:
    size = _round_up(requests, DECODE_REQUESTS)
    return None if size is None else GraphShape(size, size)


def exact_decode_shape(requests: int) -> GraphShape | None:
    """For a device on which padding takes time."""
    return GraphShape(requests, requests) if requests <= EXACT_REQUESTS else None


def graph_shape(plan: StepPlan, context: int, max_tokens: int = PREFILL_TOKENS[-1]) -> GraphShape | None:
    """The shape after padding, or None for a step that runs without a graph.

    Each padding request has at least one token, and no more than the model has positions. Only a prefill may have
    more tokens than `PREFILL_TOKENS` lists, up to `max_tokens`.
    """
    mode = plan.mode
    tokens = int(plan.query_lens.sum())
    requests = len(plan.rows)
    verify = mode is ForwardMode.VERIFY
    is_one_token_each = not verify and PREFILL_REQUESTS[-1] < requests == tokens  # As the beams of a search are.
    if mode is ForwardMode.DECODE or is_one_token_each:
        return decode_shape(requests)
    for size in DECODE_REQUESTS if verify else PREFILL_REQUESTS:
        least = tokens + size - requests
        total: int | None
        if verify:  # Where padding takes time, the shape goes by the requests' mean number of drafts.
            most = size * plan.verify_width
            total = most if most <= FREE_TOKENS else size * ceil_div(least, size)
        else:
            total = _round_up(least, PREFILL_TOKENS)
        fits = total and total <= PREFILL_TOKENS[-1] and total - tokens <= context
        if total and fits and (size > requests or (size, total) == (requests, tokens)):
            return GraphShape(total, size)
    return None if verify else _long_shape(plan, context, max_tokens)


def _long_shape(plan: StepPlan, context: int, max_tokens: int) -> GraphShape | None:
    """A graph pays only while the GPU would wait for the host. With many requests, their KV caches count too."""
    num_tokens, num_requests = int(plan.query_lens.sum()), len(plan.rows)
    size = _round_up(num_requests + 1, LONG_GRAPH_REQUESTS)
    total = size and _round_up(num_tokens + size - num_requests, LONG_GRAPH_TOKENS)
    if not size or not total or total - num_tokens > context:
        return None
    attention_load = int(plan.num_computed.sum()) / HOST_BOUND_KV_TOKENS if size > LONG_GRAPH_REQUESTS[0] else 0
    return GraphShape(total, size) if total / max_tokens + attention_load <= 1 else None


def pad(plan: StepPlan, shape: GraphShape) -> StepPlan:
    """`plan` filled up to `shape` with padding requests on row 0."""
    if shape.requests == len(plan.rows):
        return plan
    added = shape.requests - len(plan.rows)
    counts = np.concatenate([plan.query_lens, (shape.tokens - plan.query_lens.sum() + np.arange(added)) // added])
    rows, first = padded(plan.rows, shape.requests), padded(plan.num_computed, shape.requests)
    decoding = shape.requests if plan.mode is ForwardMode.DECODE else plan.num_decodes
    return plan._replace(rows=rows, num_computed=first, query_lens=counts, num_decodes=decoding)


class _Graph(NamedTuple, Generic[R]):
    staged: Staged
    plans: dict[Any, Any]
    replay: Callable[[], R]


class CudaGraphs(dict[GraphKey, _Graph[R]]):
    """Captured graphs by key. A key's first step runs eagerly, on the buffers that its graph is then captured over.

    So there is no dummy run, nothing is computed twice, and graphs are planned by the same code as other steps. The
    graphs of a device share their memory, so a result is valid only until another of them runs.
    """

    captures: ClassVar[int] = 0
    """The captures of the whole process, so that a timing can tell whether one fell into it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._times_seen: Counter[GraphKey] = Counter()
        self._borrowing = True

    def run(
        self,
        key: GraphKey | None,
        inputs: tuple[Any, ...],
        make_batch: Callable[[Any], ForwardBatch],
        work: Callable[[Any, ForwardBatch], R],
        recapture: bool = False,
    ) -> R:
        """Stage `inputs`, and run `work` on them and on the batch that is made of them. Without a key, eagerly."""
        if key is not None and not recapture and (graph := self.get(key)):
            graph.staged.refill(inputs)
            batch = make_batch(graph.staged.tensors)
            for binding, plan in graph.plans.items():
                binding.backend.plan(binding.spec, batch, into=plan)
            return graph.replay()
        staged = Staged(inputs, self._device.torch)
        batch = make_batch(staged.tensors)
        result = work(staged.tensors, batch)
        if key is not None:
            CudaGraphs.captures += 1
            self[key] = _Graph(staged, batch.plans, self._device.capture(lambda: work(staged.tensors, batch)))
        return result

    def or_larger(self, key: GraphKey) -> GraphKey:
        """A larger decode graph that exists, until `key` has come up often enough to be worth its own."""
        if key.mode is not ForwardMode.DECODE or key in self or not (self._borrowing and self._device.pads_graphs):
            return key
        self._times_seen[key] += 1
        if self._times_seen[key] > BORROWED_STEPS:
            return key
        larger = (key._replace(shape=GraphShape(size, size)) for size in DECODE_REQUESTS if size > key.shape.requests)
        return next((other for other in larger if other in self), key)

    def is_worthwhile(self, key: GraphKey) -> bool:
        """Whether this step should run as a graph. A long prefill that comes up only once would lose by its capture."""
        if key.mode is ForwardMode.DECODE or key.shape.tokens <= PREFILL_TOKENS[-1] or key in self:
            return True
        if key.logits and key.shape.requests > LONG_GRAPH_REQUESTS[0]:  # Each such graph would keep all its logits.
            return False
        self._times_seen[key] += 1
        return self._times_seen[key] > EAGER_STEPS or not self._borrowing

    @contextmanager
    def without_borrowing(self) -> Iterator[None]:
        """Each key gets its own graph at once."""
        self._borrowing = False
        try:
            yield
        finally:
            self._borrowing = True

    def forget(self, adapters: Collection[int] | None = None) -> bool:
        """Drop the graphs of these adapters, or all. Returns whether there were any."""
        stale = [key for key in self if adapters is None or key.active_adapter in adapters]
        for key in stale:
            del self[key]
        return bool(stale)
