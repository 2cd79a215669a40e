import pytest
import torch

from tests.support.setups import load
from tests.support.tiny import GPT2, save_tiny, tokens


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_on_either_side(side, tmp_path):
    tiny, rows = save_tiny(tmp_path, GPT2), [tokens(9, 0), tokens(4, 1)]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)
    lm, mask = load(tiny.folder), (ids != 0).long()
    out = lm(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))
    torch.testing.assert_close(out.logits[mask == 1], torch.cat([tiny.logits(row) for row in rows]), atol=1e-4, rtol=0)
    assert out.loss.item() == pytest.approx(
        -torch.cat([tiny.logprobs(row[:1], row[1:]) for row in rows]).mean().item(), abs=1e-4
    )
    generated = lm.generate(ids, attention_mask=mask, max_new_tokens=5)
    assert torch.equal(generated[:, :9], ids) and generated[:, 9:].tolist() == [tiny.greedy(row, 5) for row in rows]


def test_finished_rows_are_filled_with_the_pad_id(llama):
    ids = torch.tensor([tokens(6, 0), tokens(6, 1)])
    options = {"eos_token_id": llama.greedy(tokens(6, 0), 3)[-1], "pad_token_id": 0, "max_new_tokens": 8}
    expected = llama.oracle.generate(ids, attention_mask=torch.ones_like(ids), **options)
    assert expected[0, -1] == 0 and torch.equal(load(llama.folder).generate(ids, **options), expected)
