"""FlashInfer compiles its kernels with nvcc at first use, which takes minutes."""

import importlib.util

import pytest
import torch

from modeling import ModelingError
from modeling.testing import check_backend
from tests.support.agreement import assert_agrees
from tests.support.families import CONFIGS
from tests.support.setups import load
from tests.support.tiny import LLAMA, save_tiny

installed = pytest.mark.skipif(not importlib.util.find_spec("flashinfer"), reason="needs FlashInfer")
MODELS = {
    "dense": LLAMA | {"head_dim": 64},
    "window": LLAMA | {"model_type": "mistral", "head_dim": 64, "sliding_window": 9},
    "latent": CONFIGS["deepseek_v3"] | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 9},
}


def test_without_a_gpu_it_says_why(llama):
    with pytest.raises(ModelingError, match=r"flashinfer refuses: .*NVIDIA GPUs, not on cpu"):
        load(llama.folder, attention="flashinfer")


@pytest.mark.gpu
@installed
def test_it_passes_what_it_does_not_refuse():
    report = check_backend("flashinfer", "cuda")
    report.require()
    refused = {result.case for result in report.results if result.outcome == "refused"}
    assert {"odd head sizes", "sinks", "ALiBi", "all of them"} < refused
    assert not refused & {"rotary", "window of 17", "soft cap", "latent", "model: Gemma 3", "model: DeepSeek-V3"}


@pytest.mark.gpu
@installed
@pytest.mark.parametrize("name", MODELS)
def test_a_model_in_graphs(name, tmp_path):
    assert_agrees(
        save_tiny(tmp_path, MODELS[name]), {"device": "cuda", "dtype": torch.bfloat16, "attention": "flashinfer"}
    )
