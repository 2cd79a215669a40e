"""Runs a step of every shape at load, so that a user's call compiles no kernel and captures no common CUDA graph."""

import os
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from modeling.attention import Capture
from modeling.engine.engine import Engine
from modeling.engine.request import Job, Request
from modeling.engine.runner.cuda_graphs import DECODE_REQUESTS, LONG_GRAPH_REQUESTS, LONG_GRAPH_TOKENS, PREFILL_TOKENS
from modeling.engine.step import StepPlan
from modeling.errors import ModelingError
from modeling.layers import Router
from modeling.layers.weights import HostParameter
from modeling.options.sampling import SamplingParams

MIN_PARAMETERS_FOR_WARMUP = 10_000_000
"""A smaller model is there for a test, which would wait longer for all kernels than for the few that it uses."""
LONG_PREFILL_TOKENS = (16384, 8192, 4095, 2048, 1023, 640, 513)
"""Triton compiles a kernel anew for an integer that is, or is not, a multiple of 16."""
LAUNCH_COST = 1.7e11
"""The multiply-adds that an H100 does in the time that the host takes to launch one layer's kernels, about 0.65 ms."""
EVERY_DECODE_SIZE = 64
"""Above so many requests only powers of two are captured: such calls are long, and borrow a larger graph at first."""


def warm_up(engine: Engine) -> None:
    """Find the kernels and CUDA graphs by running the model, so that no list of them is kept."""
    if engine.model.parameter_count >= MIN_PARAMETERS_FOR_WARMUP:
        with engine.exclusive(), engine.runner.graphs.without_borrowing(), torch.inference_mode():
            engine.runner.max_graph_tokens = PREFILL_TOKENS[-1]
            _dummy_runs(engine, list(_steps(engine)))
            if sizes := _long_graph_sizes(engine):
                engine.runner.max_graph_tokens = sizes[-1]
                num_requests = LONG_GRAPH_REQUESTS[0]
                _dummy_runs(engine, [_padding_step(size - num_requests, num_requests - 1) for size in reversed(sizes)])
    _run_requests(engine)


def _dummy_runs(engine: Engine, steps: list[StepPlan]) -> None:
    quiet = engine.world.model.rank > 0 or None
    with tqdm(total=len(steps), desc="compiling kernels", unit="shape", delay=2, leave=False, disable=quiet) as bar:
        if engine.device.kernels == "triton" and engine.device.type != "cpu" and engine.world.model.size == 1:
            _compile_in_parallel(engine, steps, bar)
        else:  # A rank that left a step half-way would miss the others' collectives.
            for step in steps:
                engine.runner.dummy_run(step, engine.scheduler.running)
                bar.update()


def _long_graph_sizes(engine: Engine) -> list[int]:
    """The sizes of long prefills that the GPU computes faster than the host can launch them."""
    model, num_requests = engine.model, LONG_GRAPH_REQUESTS[0]
    if engine.runner.capture < Capture.ALWAYS or engine.layout.requests < num_requests:
        return []
    router = next((module for module in model.modules() if isinstance(module, Router)), None)
    expert_share = router.routing.top_k / len(router.weight) if router else 1
    weights = (weight for weight in model.parameters() if not isinstance(weight, HostParameter))
    matrices = [weight for weight in weights if weight.dim() > 1 and len(weight) != model.vocab_size]
    active = sum(weight.numel() * (expert_share if weight.dim() == 3 else 1) for weight in matrices)
    host_bound = LAUNCH_COST * len(model.specs) / max(active, 1)
    most = min(host_bound, engine.chunk_tokens, engine.layout.tokens, engine.context * (num_requests - 1))
    return [size for size in LONG_GRAPH_TOKENS if size <= most]


def _padding_step(tokens: int, requests: int, decode: bool = False) -> StepPlan:
    """A step whose requests are all on the padding row, so that it leaves the KV cache as it is."""
    zeros = np.zeros(requests, np.int64)
    counts = (tokens + np.arange(requests)) // requests
    return StepPlan(zeros, zeros, zeros, counts, requests * decode, np.arange(requests))


def _steps(engine: Engine) -> Iterator[StepPlan]:
    """The steps to rehearse.

    The largest of each kind come first, so that the others fit in the memory that those took.
    """
    longest = min(engine.context, engine.layout.tokens, PREFILL_TOKENS[-1])
    rows = engine.layout.requests
    max_tokens = min(engine.chunk_tokens, engine.layout.tokens)
    for tokens in sorted({min(tokens, max_tokens) for tokens in LONG_PREFILL_TOKENS}, reverse=True):
        if (requests := -(-tokens // longest)) <= rows:
            yield _padding_step(tokens, requests)
    sizes = [size for size in DECODE_REQUESTS if size <= EVERY_DECODE_SIZE or size.bit_count() == 1]
    for requests in sorted({min(size, rows) for size in sizes}, reverse=True):
        yield _padding_step(requests, requests, decode=True)
    for tokens in reversed(PREFILL_TOKENS):
        for requests in (1, 2):  # A lone prompt is padded by a second request.
            if requests <= min(tokens, rows) and tokens <= min(max_tokens, requests * longest):
                yield _padding_step(tokens, requests)


def _compile_in_parallel(engine: Engine, steps: list[StepPlan], bar: tqdm) -> None:
    """A step runs up to the first kernel that is not compiled yet, and starts again once that is."""
    from modeling.kernels.triton.compilation import BackgroundCompiler, Compiling

    waiting: dict[Future[Any], list[StepPlan]] = {}
    with ThreadPoolExecutor(os.cpu_count()) as threads, BackgroundCompiler(threads) as compiler:
        while steps:
            for step in steps:
                try:
                    with suppress(torch.OutOfMemoryError):  # The user's steps may all be smaller.
                        engine.runner.dummy_run(step, engine.scheduler.running)
                    bar.update()
                except Compiling as pause:
                    waiting.setdefault(pause.kernel, []).append(step)
            bar.set_postfix(kernels=len(compiler.kernels), refresh=False)
            bar.update(0)
            steps = [step for kernel in wait(waiting, return_when=FIRST_COMPLETED).done for step in waiting.pop(kernel)]


def _run_requests(engine: Engine) -> None:
    """Warm up what only real requests reach: the scheduler's device work, a drafter, and log-probabilities."""
    length = min(3, engine.context - 1, engine.layout.tokens - 1)
    for count in (1, 2) if length > 0 else ():
        prompt = np.zeros(length, np.int32)
        sampling = SamplingParams(logprobs=count > 1)
        job = Job([Request(prompt, 2, sampling, cache_salt=object()) for _ in range(count)])
        try:
            engine.run(job)
        except ModelingError as error:
            if error is not job.error:  # Weights that give NaN are reported by the call that meets them.
                raise
    with engine.exclusive():
        engine.flush()
    vars(engine.stats).update(dict.fromkeys(vars(engine.stats), 0))
