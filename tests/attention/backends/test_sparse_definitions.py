"""The torch definitions, against worked examples and against plain masked attention."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from modeling import hip
from modeling.attention import AttentionSpec
from modeling.attention.backends.double_sparsity import DoubleSparsity
from modeling.attention.backends.hip_attention import HipAttention
from modeling.hip import definition
from modeling.hip.refresh import first_stages
from modeling.testing import definition as exact
from modeling.testing.cases import rotary
from tests.support.sparse import Layer, channel_file, random_inputs


def last_output(backend, spec, inputs):
    """The output for the one token that is generated after all the others."""
    prompt = len(inputs[0]) - 1
    return Layer(backend, spec, [inputs], [prompt]).play([[prompt], [1]])[-1]


def test_double_sparsity_ranks_by_the_heavy_channels_and_attends_by_all():
    q = torch.tensor([2, 0.1, -1, 0]).expand(4, 1, 4)
    k = torch.tensor([[1, 5, 0, 0], [0, 0, -3, 1], [0.5, 0, 1, 9], [1.2, -9, 0, 0]])[:, None]
    channels = {"model.layers.0.self_attn.qk_proj": [[0, 2, 1, 3]]}
    backend = DoubleSparsity(channels, heavy_channels=2, heavy_tokens=2, threshold=0)
    weights = last_output(backend, AttentionSpec(1, 1, 4), [q, k, torch.eye(4)[:, None]])
    assert weights[0].tolist() == pytest.approx([0, 0.679, 0, 0.321], abs=1e-3)


@pytest.mark.parametrize(("kind", "heavy"), [("qk", 16), ("k", 4)])
def test_each_grouped_head_attends_to_its_own_top_tokens_under_a_soft_cap(kind, heavy):
    spec = AttentionSpec(6, 2, 16, soft_cap=1.5)
    (q, k, v), orders = random_inputs(spec, [50])[0], [torch.randperm(16).tolist() for _ in range(2)]
    rows = orders if kind == "k" else [order for order in orders for _ in range(3)]
    backend = DoubleSparsity({f"model.layers.0.self_attn.{kind}_proj": rows}, kind, heavy, 7, threshold=0)
    for head, found in enumerate(last_output(backend, spec, [q, k, v])):
        channels, kv_head = orders[head // 3][:heavy], head // 3
        best = (k[:, kv_head, channels] @ q[-1, head, channels]).topk(7).indices
        weights = (1.5 * torch.tanh(k[best, kv_head] @ q[-1, head] / 4 / 1.5)).softmax(0)
        torch.testing.assert_close(found, weights @ v[best, kv_head])


def test_shared_tokens_hold_the_favourite_of_a_head_whose_scores_are_all_low():
    spec, k, v = AttentionSpec(2, 1, 4, value_dim=64), torch.zeros(64, 1, 4), torch.eye(64)[:, None]
    k[:, 0, 0], k[30, 0, 1], k[40, 0, 2] = 1, 8, 8
    q = torch.tensor([[50.0, 1, 0, 0], [-50, 0, 1, 0]]).expand(64, 2, 4)
    weights = last_output(DoubleSparsity("all", heavy_tokens=2, threshold=0, share_tokens=True), spec, [q, k, v])
    assert weights.argmax(1).tolist() == [30, 40]


def test_double_sparsity_decides_for_each_request():
    spec = AttentionSpec(4, 2, 16, rotary=rotary(16))
    inputs = random_inputs(spec, [39, 40, 45])
    layer = Layer(DoubleSparsity(channel_file(spec), heavy_tokens=4, threshold=40), spec, inputs, [38, 39, 45])
    layer.step([38, 39, 44])
    errors = [
        (out - exact.attention(spec, *sequence)[-1]).abs().max()
        for out, sequence in zip(layer.step([1, 1, 1]), inputs, strict=True)
    ]
    assert [error < 1e-5 for error in errors] == [True, False, True]  # short; sparse; the last token of a prompt


EXAMPLE = {"sink_tokens": 2, "window": 2, "stages": [{"chunk": 4, "keep": 8}, {"chunk": 2, "keep": 4}]}
SCORES = [0, 0, 1, 0, 3, 2, 0, 9, 1, 0, 5, 4, 6, 7, 2, 1, 0, 0, 0, 0]


def test_hip_descends_by_halves_and_can_miss_the_best_token():
    inputs = [torch.ones(20, 1, 1), torch.tensor(SCORES).float().view(20, 1, 1), torch.eye(20)[:, None]]
    weights = last_output(HipAttention(**EXAMPLE), AttentionSpec(1, 1, 1, value_dim=20), inputs)[0]
    kept = [0, 1, 10, 11, 12, 13, 18, 19]
    assert weights.nonzero()[:, 0].tolist() == kept
    torch.testing.assert_close(weights[kept], inputs[1].flatten()[kept].softmax(0))


def test_a_block_of_a_prompt_keeps_the_chunks_with_the_best_score_of_any_query_and_head():
    spec, options = AttentionSpec(4, 2, 8), {"sink_tokens": 4, "window": 9, "stages": [{"chunk": 2, "keep": 10}]}
    q, k, v = random_inputs(spec, [150])[0]
    found = Layer(HipAttention(**options), spec, [[q, k, v]], [150]).step([150])
    visible = torch.ones(150, 150, dtype=torch.bool).tril()
    for first in (64, 128):
        scores = torch.einsum("qhd,khd->qhk", q[first : first + 64], k[4 : first - 8].repeat_interleave(2, 1))
        best = scores.amax((0, 1)).view(-1, 2).amax(1)
        visible[first : first + 64, 4 : first - 8] = (best >= best.topk(5).values[-1]).repeat_interleave(2)
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), visible, enable_gqa=True)
    torch.testing.assert_close(found, expected.transpose(0, 1))


def test_stages_rerun_from_the_first_whose_interval_divides_the_step():
    steps = np.array([0, 1, 7, 8, 16, 24, 63, 64])
    assert first_stages(hip.Config(), steps).tolist() == [0, 3, 3, 2, 1, 2, 3, 0]


def test_a_mask_lasts_until_its_refresh_and_the_window_grows_meanwhile():
    spec, k = AttentionSpec(1, 1, 2, value_dim=25), torch.zeros(25, 1, 2)
    k[4, 0, 0], k[8, 0, 1] = 1, 1
    q = torch.tensor([[1.0, 0]] * 21 + [[0, 1]] * 4)[:, None]
    backend = HipAttention(sink_tokens=0, window=2, stages=[{"chunk": 1, "keep": 1, "refresh": 3}])
    weights = Layer(backend, spec, [[q, k, torch.eye(25)[:, None]]], [20]).play([[20], *[[1]] * 4])[20:, 0]
    seen = [row.nonzero()[:, 0].tolist() for row in weights]
    assert seen == [[4, 19, 20], [4, 19, 20, 21], [4, 19, 20, 21, 22], [8, 22, 23]]


@pytest.mark.parametrize("turn", [rotary(16), rotary(8, adjacent=True, offset=4, mscale=1.2)])
def test_extension_is_plain_attention_over_the_tokens_kept(turn):
    spec = AttentionSpec(2, 1, 16, value_dim=100, rotary=turn)
    (q, k, _), v = random_inputs(spec, [100])[0], torch.eye(100)[:, None]
    weights = last_output(HipAttention(**EXAMPLE, extend_context=True), spec, [q, k, v])
    kept = weights[0].nonzero()[:, 0]
    assert len(kept) == 8
    torch.testing.assert_close(weights, exact.attention(spec, q[kept], k[kept], v[kept])[-1].float())


def test_the_bank_evicts_the_least_recently_used():
    stored = torch.arange(10.0).view(5, 2, 1, 1)
    cache, rows = hip.Cache(stored, -stored, torch.arange(5)), torch.zeros(2, 3, 1, 1, 1)
    books = (torch.full((10,), -1, dtype=torch.int32), *torch.zeros(2, 4, dtype=torch.int32))
    bank = hip.Bank(*rows, *books, torch.zeros(3, dtype=torch.int64))

    def after(*slots):
        bank.admit(cache, torch.tensor(slots), torch.ones(len(slots), dtype=torch.bool), definition.fetch)
        places, held = bank.find(torch.arange(10))
        assert bank.keys.flatten()[places[held]].tolist() == held.nonzero()[:, 0].tolist()
        return held.nonzero()[:, 0].tolist()

    assert after(1, 2, 2, 3) == [1, 2, 3]
    assert after(3) == after(1) == [1, 2, 3]
    assert after(7) == [1, 3, 7]
    assert after(3, 4, 5, 6) == [3, 4, 5]
    assert bank.counts.tolist() == [5, 11, 3]
    bank.forget(torch.tensor([4]))
    assert after(5) == [3, 5]
