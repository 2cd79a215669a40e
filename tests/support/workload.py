"""One run of everything that a model does, for comparing ranks with one process."""

import pytest
import torch

import modeling
from modeling.attention import Capture
from modeling.attention.backends.reference import TorchBackend
from tests.support.agreement import assert_close
from tests.support.setups import QueuedCpu, assert_idle, load
from tests.support.tiny import tokens


class ReplayingCpu(QueuedCpu):
    """Takes the runtime down its path with graphs, without the cost of Triton's interpreter."""

    graphs, pads_graphs, graph_backends = True, True, None

    def capture(self, work):
        return work


class Replayable(TorchBackend):
    """A backend whose plans are boxes, so that a replay finds the plan of the step that it stands for."""

    def capture(self, spec):
        return Capture.ALWAYS

    def plan(self, spec, batch, into=None):
        box = [] if into is None else into
        box[:] = [super().plan(spec, batch)]
        return box

    def run(self, spec, inputs, state, plan):
        return super().run(spec, inputs, state, plan[0])


modeling.registry.register_device("replaying_cpu", ReplayingCpu)
REPLAYED = pytest.param({"device": "replaying_cpu", "attention": Replayable()}, id="replayed")


def workload(lm, variant=0):
    """Chunked prefill, a cache hit and batched decoding. Variants differ in their tokens and their number of steps."""
    prompt = tokens(30 - 9 * variant, seed=1 + variant)
    logits = lm(torch.tensor([prompt])).logits[0].float().cpu()
    scores = lm.score([(prompt[:-5], tokens(4, seed)) for seed in (2, 3)])
    prompts = [prompt, prompt[:1], tokens(9, seed=5)][variant:]
    limits = [4, 6, 3 + 5 * variant][variant:]
    outputs = lm.complete(prompts, max_new_tokens=limits, ignore_eos=True, logprobs=True)
    assert_idle(lm)
    logprobs = [*(score.token_logprobs for score in scores), *(output.logprobs for output in outputs)]
    return logits, torch.tensor([value for row in logprobs for value in row]), [out.token_ids for out in outputs]


def run_workload(rank, folder, **options):
    """With expert_parallel, each rank has requests of its own."""
    with load(folder, chunk_tokens=13, **options) as lm:
        return workload(lm, rank % 2 if "expert_parallel" in options else 0)


def alone(folder, variant=0, **options):
    with load(folder, **options) as lm:
        return workload(lm, variant)


def assert_same(found, expected):
    assert_close(found[0], expected[0])
    assert_close(found[1], expected[1], bound=2e-4)
    assert found[2] == expected[2]
