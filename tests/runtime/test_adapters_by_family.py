"""Names and layouts differ by family: packed and interleaved projections, scaled embeddings, latent attention."""

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.support.adapters import save_adapter
from tests.support.agreement import assert_close
from tests.support.families import CONFIGS, make
from tests.support.setups import load
from tests.support.tiny import load_oracle, tokens

QUICK = ("gemma2", "deepseek_v3", "gpt_bigcode")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in CONFIGS]
)
def test_dora_on_every_layer_equals_peft(name, tmp_path):
    base, prompt = make(name, tmp_path / "base"), tokens(12, 0)
    # peft turns the names of experts' projections, wherever they occur, into target_parameters.
    layers = [
        path
        for path, module in load_oracle(base.folder).named_modules()
        if isinstance(module, nn.Linear | nn.Embedding | Conv1D)
        and ("mlp" not in path or "expert" not in str(CONFIGS[name]))
    ]
    peft, lm = save_adapter(base.folder, tmp_path / "lora", target_modules=layers, use_dora=True), load(base.folder)
    lm.load_adapter(peft.folder)
    assert_close(lm(torch.tensor([prompt])).logits[0], peft.logits(prompt))
    lm.update_weights(base.oracle.state_dict())
    assert lm.complete([prompt], max_new_tokens=3, ignore_eos=True)[0].token_ids == peft.greedy(prompt, 3)
