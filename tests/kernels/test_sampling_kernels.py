"""The sampler's Triton kernels, which do not sort, against their torch definition, which does."""

import pytest
import torch

from modeling.kernels.reference import rescoring, sampling
from modeling.layers.dispatch import KernelOp
from tests.support.setups import DEVICE, GPU, needs_triton

pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
VOCABULARY, REPEATS = (50257, 12) if GPU else (4500, 1)
ANY = 1 << 24
SETTINGS = [
    (0, 5, 0.5, 0.1),
    (0.7, ANY, 1, 0),
    (0.7, ANY, 0.9, 0),
    (1.3, ANY, 0.2, 0),
    (1, ANY, 1e-50, 0),
    (1, 1, 1, 0),
    (0.6, 20, 0.95, 0),
    (5, 700, 0.5, 0),
    (2, ANY, 1, 0.3),
    (1.5, 40, 0.8, 0.2),
    (1e-30, ANY, 0.9, 1),
]


def kernel(definition):
    return KernelOp(definition).implementation("triton")


def case(kind, dtype=torch.float32):
    torch.manual_seed(0)
    settings = torch.tensor(SETTINGS * REPEATS)
    scores = torch.randn(len(settings), VOCABULARY + 3)
    if kind == "peaked":
        scores = scores * 4 - 30
    elif kind == "tied":
        scores = scores.round()
    elif kind == "masked":
        scores[torch.rand_like(scores) > 12 / VOCABULARY] = -torch.inf
        scores[:, :300] = torch.finfo(dtype).min
    keys = torch.randint(-(2**31), 2**31, (len(settings), 2), dtype=torch.int32)
    return scores.to(DEVICE, dtype)[:, :VOCABULARY], settings.to(DEVICE), keys.to(DEVICE)


CASES = pytest.mark.parametrize(
    ("kind", "dtype"),
    [("flat", torch.bfloat16), ("peaked", torch.float32), ("tied", torch.float16), ("masked", torch.float32)],
    ids=str,
)


@CASES
def test_a_key_draws_the_token_of_the_definition(kind, dtype):
    arguments = case(kind, dtype)
    assert kernel(sampling.draw)(*arguments, True).tolist() == sampling.draw(*arguments, True).tolist()


@CASES
def test_truncation_keeps_the_tokens_of_the_definition(kind, dtype):
    scores, settings, _ = case(kind, dtype)
    found, expected = kernel(sampling.warp)(scores, settings, True), sampling.warp(scores, settings, True)
    differs = found != expected
    assert not (differs & found.isfinite() & expected.isfinite()).any()
    assert differs.sum() <= GPU * 2  # Among tens of thousands, the sums' rounding may move a cut by a token.


def test_a_row_that_is_not_finite_has_no_token():
    scores, settings, keys = (part[: len(SETTINGS)] for part in case("flat"))
    for rows, place, value in ((slice(0, None, 3), -1, torch.nan), (slice(1, None, 3), 7, torch.inf)):
        scores[rows, place] = value
    scores[2::3] = -torch.inf
    assert kernel(sampling.draw)(scores, settings, keys, True).tolist() == [-1] * len(scores)
    assert sampling.draw(scores, settings, keys, True).tolist() == [-1] * len(scores)


@pytest.mark.gpu
def test_a_draw_does_not_depend_on_the_batch():
    arguments, draw = case("flat", torch.bfloat16), kernel(sampling.draw)
    alone = [draw(*row, True) for row in zip(*(part.split(1) for part in arguments), strict=True)]
    assert torch.equal(torch.cat(alone), draw(*arguments, True))


@pytest.mark.parametrize("positions", [1, 3])
def test_penalties(positions):
    scores = torch.randn(2 * positions, VOCABULARY, device=DEVICE).half()
    history = torch.randint(-20, 8, (4, VOCABULARY + 3), dtype=torch.int32, device=DEVICE).clamp(min=0)
    penalties = torch.rand(len(scores), 3, device=DEVICE) + 0.5
    rows, drafts = (torch.tensor(values, dtype=torch.int32, device=DEVICE) for values in ([3, 1], [[7, 7], [9, -1]]))
    arguments = (scores, history, rows, penalties, drafts if positions > 1 else None)
    torch.testing.assert_close(kernel(sampling.penalise)(*arguments), sampling.penalise(*arguments))


def test_bitmask():
    scores = case("flat", torch.float16)[0][:3]
    bitmask = torch.randint(-(2**31), 2**31, (3, -(-VOCABULARY // 32)), dtype=torch.int32, device=DEVICE)
    assert torch.equal(kernel(sampling.apply_bitmask)(scores, bitmask), sampling.apply_bitmask(scores, bitmask))


@pytest.mark.parametrize("vocabulary", [128, 1000])
def test_rescoring(vocabulary):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, noise = (
        torch.randn(shape, generator=generator) for shape in ((2, 24), (vocabulary, 24), vocabulary)
    )
    exact = hidden @ weight.T
    expected = rescoring.rescore(exact + 0.1 * noise, hidden, weight)
    found = (
        KernelOp(rescoring.rescore)
        .implementation("triton")(*(x.to(DEVICE) for x in (exact + 0.1 * noise, hidden, weight)))
        .cpu()
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert ((found - exact).abs() < 1e-5).sum(1).tolist() == [128, 128]
    torch.testing.assert_close(found.max(1), exact.max(1))
