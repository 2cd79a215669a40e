"""Each causal type of the installed transformers matches it, or is refused at load with a reason."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from modeling import ModelingError, registry
from modeling.fallback.outcomes import REFUSED
from modeling.loading.model_config import ModelConfig
from tests.support.agreement import assert_close
from tests.support.any_type import save_any, tiny_config
from tests.support.families import make
from tests.support.setups import load
from tests.support.stateful import save_stateful
from tests.support.tiny import tokens

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
NATIVE = set(TYPES) & registry.models.entries.keys()
DOCS = Path(__file__).parents[2] / "docs" / "reference"


def documented(heading):
    page = (DOCS / "fallback.md").read_text()
    return set(re.findall(r"`([\w-]+)`", page.partition(f"### {heading}\n")[2].partition("\n#")[0]))


def checkpoint(name, folder):
    if name in ("dbrx", "deepseek_v2"):  # Their default configs lack values, as does V4's once shrunk.
        return make(name, folder)
    if name == "deepseek_v4":
        return save_stateful(folder, name)
    tiny = save_any(folder, config := tiny_config(name))
    if type(tiny.oracle.config) is not CONFIG_MAPPING[name]:  # The text part of a multimodal type was saved alone.
        config.save_pretrained(folder)
    return tiny


def refused_config(name):
    if name.startswith("musicgen"):
        parts = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}}
        return CONFIG_MAPPING[name](**parts).to_dict()
    if name == "gemma4_assistant":
        text = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 4}
        return CONFIG_MAPPING[name](text_config=tiny_config("gemma4_text", **text).to_dict()).to_dict()
    return tiny_config(name).to_dict() | {"is_encoder_decoder": False}


def test_the_docs_list_what_runs_and_what_is_refused():
    assert documented("Refused") == REFUSED.keys() and not NATIVE & (documented("Run") | REFUSED.keys())
    assert [name for name in NATIVE if f"`{name}`" not in (DOCS / "models.md").read_text()] == []
    assert len(NATIVE | documented("Run")) >= 115


@pytest.mark.slow
@pytest.mark.parametrize("name", TYPES)
def test_matches_or_is_refused(name, tmp_path):
    if name in REFUSED:
        try:
            ModelConfig(refused_config(name), "It").build()
        except ModelingError as error:
            assert f"code for {name} cannot run here: " in str(error)
            return
        assert not transformers.__version__.startswith("5.17."), "It loads, but is listed as refused."
    tiny, prompt = checkpoint(name, tmp_path), tokens(280 if name == "deepseek_v4" else 40, 1)
    try:
        lm = load(tmp_path, chunk_tokens=len(prompt) // 3)
    except ModelingError as error:  # A type of a later transformers may be refused.
        assert name not in NATIVE | documented("Run") and "cannot run here: " in str(error)
        return
    with lm:
        assert_close(lm(torch.tensor([prompt])).logits[0], tiny.logits(prompt))
        lm.complete([prompt[:-10]], max_new_tokens=1)
        prompts = [prompt, prompt[:1], tokens(20, 5)]
        outputs = lm.complete(prompts, max_new_tokens=[4, 6, 3], ignore_eos=True, logprobs=True)
        assert lm.stats.reused_tokens > 0
        for ids, output in zip(prompts, outputs, strict=True):
            assert_close(torch.tensor(output.logprobs), tiny.logprobs(ids, output.token_ids), bound=2e-4)
