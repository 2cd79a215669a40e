"""The steps that `check-backend` plays. They are the same for every kind of layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from modeling.arrays import ceil_div
from modeling.attention import Backend, Capture, LayerState, Spec
from modeling.attention.batch import SharedPrefixes
from modeling.attention.layer import Binding
from modeling.cache.layout import LARGE_POOL_REQUESTS
from modeling.options.loading import CHUNK_TOKENS
from modeling.testing.scenario import Mismatch, Scenario

PAGE = 16


class PastBudget(Exception):
    """The backend approximates at this length, so there is nothing to compare it with."""


@dataclass
class Harness:
    """A backend with some layers, on which scenarios are started."""

    backend: Backend
    specs: Sequence[Spec]
    device: torch.device
    dtype: torch.dtype
    started: list[Scenario] = field(default_factory=list)

    def page(self, minimum: int = PAGE) -> int:
        return math.lcm(minimum, *(Binding(self.backend, spec).page_size for spec in self.specs))

    def start(self, lengths: Sequence[int], min_page: int = PAGE, **options: int) -> Scenario:
        page, budget = self.page(min_page), self.backend.exact_tokens
        if max(lengths) > budget and any(map(self.backend.approximates, self.specs)):
            raise PastBudget(f"its exact_options cover {budget} tokens, not {max(lengths)}")
        self.started.append(Scenario(self.backend, self.specs, self.device, self.dtype, lengths, page, **options))
        return self.started[-1]


def _prefixes(first: int, count: int, length: int) -> SharedPrefixes:
    return SharedPrefixes(np.array([first]), np.array([count]), np.array([length]))


def every_step(harness: Harness, min_page: int = PAGE, head_major: bool = False) -> None:
    """Whole prompts, chunks over a cache hit beside decoding requests, decoding, drafts, a replay, and new weights.

    A host or a pool may give keys and values any strides but for the last axis, which `head_major` tries.
    """
    shared = ceil_div(32, harness.page(min_page)) * harness.page(min_page)
    scenario = harness.start([shared + 50, shared + 12, 12, 46], min_page, shared=shared, sharing=2)
    for layer in scenario.layers if head_major else ():
        parts = {name: layer.state[name].transpose(1, 2).contiguous().transpose(1, 2) for name in ("keys", "values")}
        layer.state = LayerState(layer.state.layer, {**layer.state.parts, **parts})
    scenario.step([shared, 0, 1, 17])
    scenario.resume(1)
    scenario.step([37, 3, 1, 0], backwards=True)
    scenario.step([1, 0, 0, 20])
    graph = scenario.step([1, 0, 1, 1], static=True) if scenario.capture else None
    scenario.step([1, 0, 0, 0])
    scenario.step([1, 1, 1, 0], shared=_prefixes(0, 2, shared))
    if scenario.verifies:
        scenario.verify([4, 1, 3, 2], accepted=[2, 1, 3, 1])
    if scenario.capture:
        scenario.step([1, 1, 0, 0], graph, static=True, padding=[1])
    scenario.step([1, 1, 1, 1], backwards=True)
    if weights := [weight for layer in scenario.layers for weight in layer.weights]:
        for weight in weights:
            weight.copy_(weight.flip(0))
        scenario.replace(2)
        scenario.step([0, 0, 3, 0])
        scenario.step([0, 0, 1, 0])


def page_boundaries(harness: Harness) -> None:
    page = harness.page()
    scenario = harness.start([2 * page + 2] * 3)
    for counts in ([page - 1, page, page + 1], [1, 1, 1], [page + 1, page, page - 1], [1, 1, 1]):
        scenario.step(counts)


def tile_boundaries(harness: Harness, longest: int) -> None:
    """Kernels work in tiles and splits of a power of two. Prompts and contexts end just there, and on either side."""
    harness.specs = harness.specs[:1]
    sizes = [size for size in (32, 64, 128, 256, 512) if 2 * size <= max(longest, 128)]
    scenario = harness.start([2 * size + 1 for size in sizes])
    for counts in (sizes, [size - 2 for size in sizes], *[[1] * len(sizes)] * 3):
        scenario.step(counts)


def shared_prefix(harness: Harness) -> None:
    """Without per-request state, requests read a prefix in the very step in which another one writes it."""
    shared = ceil_div(48, harness.page()) * harness.page()
    for backwards in (False, True):
        scenario = harness.start([shared + 9] * 3, shared=shared)
        if scenario.recurrent:
            scenario.step([shared, 0, 0])
        scenario.resume(1, 2)
        scenario.step([shared + 3 - int(scenario.num_computed[0]), 1, 7], backwards=backwards)
        scenario.step([1, 1, 1], shared=_prefixes(1, 2, shared))
        scenario.step([1, 1, 1], shared=_prefixes(0, 3, shared))


def reused_rows(harness: Harness) -> None:
    """New requests find the state of old ones, also with a prompt of one token or in a step of the same lengths."""
    scenario = harness.start([40, 40, 40])
    scenario.step([20, 1, 2])
    for sequence in range(3):
        scenario.replace(sequence)
    scenario.step([20, 1, 2])
    scenario.step([1, 19, 1])
    scenario.step([0, 0, 18])
    scenario.step([1, 1, 0])
    scenario.step([0, 1, 1])
    for decode in (False, True):
        scenario.replace(1)
        scenario.step([1, 1, 0], decode=decode)
        scenario.step([1, 1, 1])
    scenario = harness.start([6, 6])
    for counts in ([5, 0], [0, 5], [1, 0], [0, 1]):  # Only the pages and rows tell these steps apart.
        scenario.step(counts)


def unlike_layers(harness: Harness) -> None:
    """The plans of several specs are all made before any layer runs."""
    scenario = harness.start([38, 7])
    scenario.step([36, 5])
    graph = scenario.step([1, 1], static=bool(scenario.capture))
    if scenario.capture:
        scenario.step([1, 1], graph, static=True)


def long_context(harness: Harness, length: int) -> None:
    """A context whose slots lie past 2 ** 16, with one chunk as large as the scheduler's if the length allows."""
    harness.specs = harness.specs[:1]
    chunk = min(CHUNK_TOKENS, length - 100)
    scenario = harness.start([length + 7, 14], first_page=ceil_div(1 << 16, harness.page()))
    for count in filter(None, (length - chunk - 100, chunk, 100)):
        scenario.step([count, 1])
    scenario.step([1, 0])
    scenario.step([1, 1])
    if scenario.capture:
        graph = scenario.step([0, 1], static=True)
        scenario.step([1, 0], graph, static=True)
    if scenario.verifies:
        scenario.verify([3, 2], accepted=[2, 2])
    scenario.step([1, 1])


def many_requests(harness: Harness) -> None:
    """A large batch. With pages of one token, its page numbers lie past 2 ** 16."""
    harness.specs = harness.specs[:1]
    prompts = 1 + np.arange(LARGE_POOL_REQUESTS) % 3
    scenario = harness.start((prompts + 1).tolist(), min_page=1, first_page=ceil_div(1 << 16, harness.page(1)))
    scenario.step(prompts.tolist())
    scenario.step([1] * LARGE_POOL_REQUESTS, backwards=True)


def drafts(harness: Harness) -> None:
    """Rejected drafts are written over, across the ends of pages and windows. Some steps are planned ahead."""
    scenario = harness.start([90, 50, 40])
    scenario.step([44, 14, 1])
    scenario.verify([17, 5, 2], accepted=[3, 5, 1])
    scenario.verify([4, 4, 4], accepted=[4, 1, 2], behind=[2, 4, 0] if scenario.overlaps else None)
    scenario.step([1, 1, 1], behind=[3, 0, 1] if scenario.overlaps else None)
    if scenario.capture >= Capture.VERIFY:
        graph = scenario.verify([17, 0, 3], accepted=[17, 0, 1], static=True, padding=[1])
        behind = [16, 0, 0] if scenario.overlaps else None
        scenario.verify([8, 12, 1], accepted=[2, 9, 1], into=graph, static=True, behind=behind)
    scenario.step([2, 3, 1])


def decode_graph(harness: Harness) -> None:
    """One plan serves other requests with longer contexts, new pages and padding, between the steps of other plans."""
    page = harness.page()
    scenario = harness.start([page + 70, page + 12, page + 20], shared=page)
    scenario.step([page, 0, 0])
    scenario.resume(1, 2)
    scenario.step([0, 3, 13])
    graph = scenario.step([0, 1, 1], static=True)
    sharing = scenario.step([0, 1, 1], static=True, shared=_prefixes(0, 2, page))
    scenario.step([63, 0, 0])
    for counts in ([1, 1, 0], [1, 1, 0], [0, 1, 1], [1, 0, 0]):
        scenario.step(counts, graph, static=True, padding=[1] * (2 - sum(counts)))
    scenario.step([1, 0, 1], sharing, static=True, shared=_prefixes(0, 2, page))


def prefill_graph(harness: Harness) -> None:
    scenario = harness.start([100, 40, 40])
    scenario.step([70, 3, 0])
    graph = scenario.step([0, 9, 2], static=True, padding=[5])
    scenario.step([14, 1, 1], graph, static=True)
    scenario.step([0, 0, 6], graph, static=True, padding=[1, 9])
    scenario.step([1, 1, 1])


def batch_invariance(harness: Harness) -> None:
    """`deterministic=True`: a token's output has the same bits in any batch and chunk."""
    batched, apart = harness.start([70, 20]), harness.start([70, 20])
    batched.step([70, 20])
    for counts in ([33, 0], [0, 18], [36, 1], [1, 1]):
        apart.step(counts)
    if not all(torch.equal(out, apart.outputs[token]) for token, out in batched.outputs.items()):
        raise Mismatch("a token's output depends on its batch")
