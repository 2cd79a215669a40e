"""Decode steps on the CPU are recorded and replayed."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from modeling.kernels.availability import cpu_kernels_problem
from tests.support.adapters import save_adapter
from tests.support.setups import load
from tests.support.tiny import tokens

if problem := cpu_kernels_problem():
    pytest.skip(problem, allow_module_level=True)

from modeling.kernels.cpu import graphs
from modeling.kernels.cpu.linear import linear

WEIGHT = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
STEPS = graphs.EAGER_RUNS + 4


def in_place(x):
    y = torch.zeros_like(x)
    y[1] = x[0]
    y[:, :16] += x[:, 16:]
    return linear(y.relu_(), WEIGHT)


REPEATABLE = {
    "kernels": lambda x: linear(linear(x, WEIGHT), WEIGHT, residual=x),
    "copies that look like views": lambda x: linear(x.T.reshape(4, 32).half().float(), WEIGHT)[:, ::2].flatten(),
    "in place": in_place,
    "several results": lambda x: x[linear(x, WEIGHT).max(0).indices],
}
UNREPEATABLE = {
    "item": lambda x: x * x.max().item(),
    "a branch": lambda x: x if x.sum() > 0 else -x,
    "numpy": lambda x: torch.from_numpy(x.numpy() * 2),
    "a list": lambda x: torch.tensor(x.tolist()),
    "a mask": lambda x: x[x > 0],
    "a lone index": lambda x: x[x[:, 0].argmax()],
    "a bound": lambda x: x[: x[:, 0].argmax() + 1],
    "nonzero": lambda x: x.relu().nonzero(),
    "where": lambda x: torch.where(x > 0)[1],
}


@pytest.fixture
def known_code(monkeypatch):
    monkeypatch.setattr(graphs, "KNOWN_CODE", (*graphs.KNOWN_CODE, __name__))


@pytest.mark.parametrize("name", REPEATABLE | UNREPEATABLE)
@torch.inference_mode()
def test_a_graph_gives_what_its_work_would_and_skips_python_only_if_it_can(name, known_code):
    function, x, calls = (REPEATABLE | UNREPEATABLE)[name], torch.empty(4, 32), []
    graph, generator = graphs.Graph(lambda: calls.append(0) or function(x), deque()), torch.Generator().manual_seed(0)
    for _ in range(3 * STEPS):
        x.normal_(generator=generator)
        assert torch.equal(graph(), function(x))
    assert len(calls) == (graphs.EAGER_RUNS + 1 if name in REPEATABLE else 3 * STEPS)


def test_recordings_are_bounded_in_number_and_size(monkeypatch, known_code):
    recorded, x = deque(), torch.ones(4, 32)
    every = [graphs.Graph(lambda: x + 1, recorded) for _ in range(graphs.MAX_RECORDINGS + 2)]
    for graph in sorted(every * STEPS, key=every.index):
        graph()
    assert [bool(graph._recording) for graph in every] == [False] * 2 + [True] * graphs.MAX_RECORDINGS
    monkeypatch.setattr(graphs, "MAX_BYTES", x.nbytes - 1)
    for _ in range(STEPS):
        every[0]()
    assert not every[0]._recording


def is_replaying(lm):
    return any(graph.replay._recording for graph in lm._engine.runner.graphs.values())


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": True},
        {"temperature": 0.9, "top_p": 0.8, "seed": [0, 1, 2], "repetition_penalty": 1.3, "logprobs": True},
        {"adapter": ["default", None, "default"], "logprobs": True},
    ],
    ids=["greedy", "sampled", "adapters"],
)
def test_a_replay_gives_the_bits_of_an_eager_step_on_any_thread(options, llama, tmp_path):
    """The keys outgrow a split of the decode kernel, and requests end one by one."""
    prompts, outputs = [tokens(length, length) for length in (3, 40, 250)], []
    adapter = "adapter" in options and save_adapter(llama.folder, tmp_path)
    for replayed in (False, True):
        with load(llama.folder, graphs=replayed, prefix_cache=False) as lm, ThreadPoolExecutor(1) as other_thread:
            if adapter:
                lm.load_adapter(adapter.folder)
            keywords = {"max_new_tokens": [9, 17, 25], "ignore_eos": True, **options}
            both = lm.complete(prompts, **keywords) + other_thread.submit(lm.complete, prompts, **keywords).result()
            outputs.append([(output.token_ids, output.logprobs) for output in both])
            assert is_replaying(lm) == replayed
    assert outputs[0] == outputs[1]


def test_a_users_code_runs_in_every_step(llama):
    with load(llama.folder) as lm:
        mlp, calls = lm.model.layers[1].mlp, []
        mlp.forward = lambda *arguments, **keywords: calls.append(0) or type(mlp).forward(mlp, *arguments, **keywords)
        lm.complete([[5]], max_new_tokens=12, ignore_eos=True)
        assert len(calls) == 12


def test_a_module_that_the_user_changes_between_calls_is_not_skipped(llama):
    outputs = []
    for replayed in (False, True):
        with load(llama.folder, graphs=replayed, prefix_cache=False) as lm:
            layers = lm.model.layers
            outputs.append(lm.complete([[5]], max_new_tokens=12, ignore_eos=True)[0].token_ids)
            assert is_replaying(lm) == replayed
            layers[0].mlp, layers[1].mlp = layers[1].mlp, layers[0].mlp
            outputs.append(lm.complete([[5]], max_new_tokens=12, ignore_eos=True)[0].token_ids)
    assert outputs[:2] == outputs[2:] and outputs[0] != outputs[1]
