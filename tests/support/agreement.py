"""The one check that every family goes through, with the bounds of docs/contracts.md."""

import torch

from modeling.attention.backends.cpu import CpuBackend
from modeling.attention.layer import stateful_layers
from tests.support.setups import assert_idle, load
from tests.support.tiny import tokens

FLOAT32_BOUND = 1e-4
HALF_FACTOR = 1.5


def assert_close(found, exact, rival=None, bound=FLOAT32_BOUND):
    """Within `bound` of float32; or, given what transformers makes of a 16-bit dtype, within 1.5 times its error."""
    error = found.float().cpu() - exact
    if rival is None:
        assert error.abs().max() <= bound
    else:
        assert error.norm() <= HALF_FACTOR * (rival - exact).norm()


def assert_agrees(tiny, setup, length=40, chunk=13, steps=12, bound=FLOAT32_BOUND, **options):
    """A single pass, chunked prefill, a cache hit and batched decoding, against `tiny.logits` and `tiny.logprobs`."""
    dtype, device = setup.get("dtype", torch.float32), "cuda" if setup["device"] == "cuda" else "cpu"
    prompt = tokens(length, seed=1)

    def check_logprobs(pairs, found):
        exact = torch.cat([tiny.logprobs(*pair) for pair in pairs])
        rival = None if dtype == torch.float32 else torch.cat([tiny.logprobs(*pair, dtype, device) for pair in pairs])
        assert_close(torch.tensor([value for values in found for value in values]), exact, rival, 2 * bound)

    exact, rival = tiny.logits(prompt), None if dtype == torch.float32 else tiny.logits(prompt, dtype, device)
    with load(tiny.folder, setup, **options) as lm:
        assert_close(lm(torch.tensor([prompt])).logits[0], exact, rival, bound)

    with load(tiny.folder, setup, chunk_tokens=chunk, **options) as lm:
        assert_close(lm(torch.tensor([prompt])).logits[0], exact, rival, bound)

        pairs = [(prompt[:-5], tokens(steps, seed)) for seed in (2, 3, 4)]
        check_logprobs(pairs, [score.token_logprobs for score in lm.score(pairs)])
        assert lm.stats.reused_tokens > 0

        prompts = [prompt, prompt[:1], tokens(length // 2, seed=5)]
        # A tiny model's greedy output loops, and would count the 16-bit error of a few tokens over and over.
        sampling = {} if dtype == torch.float32 else {"temperature": 1.0, "seed": [0, 1, 2]}
        lengths = [steps, steps + 3, steps - 2]
        outputs = lm.complete(prompts, max_new_tokens=lengths, ignore_eos=True, logprobs=True, **sampling)
        check_logprobs(
            [(p, out.token_ids) for p, out in zip(prompts, outputs, strict=True)], [out.logprobs for out in outputs]
        )
        if dtype == torch.float32:
            for p, out in zip(prompts, outputs, strict=True):
                assert tiny.logits(p + out.token_ids)[len(p) - 1 : -1].argmax(-1).tolist() == out.token_ids
        on_cpu_kernels = all(
            layer.binding.backend.__class__ is CpuBackend for layer in stateful_layers(lm._engine.model)
        )
        captures = setup["device"] in ("cuda", "interpreted_gpu") or (on_cpu_kernels and lm._engine.runner.capture)
        assert bool(lm._engine.runner.graphs) == bool(captures and setup.get("graphs", True))
        assert_idle(lm)
