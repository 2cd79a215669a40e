"""Checkpoints for host engines, and runs of a host in its own environment."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import modeling
from tests.support import stateful, vision
from tests.support.adapters import save_adapter
from tests.support.families import CONFIGS, DEEPSEEK, GOLDEN, RELATIVES, like_llama, read, write
from tests.support.quantised import FORMATS, quantise
from tests.support.tiny import save_tiny, tokens

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [tokens(length, length, vocabulary=96) for length in (72, 1, 30, 9)]
SERVED = ["chatglm3", "baichuan2_alibi", "gemma2", "gpt_oss"]
"""Partial rotary; ALiBi; a soft cap with mixed windows; sinks with experts."""
IN_BOTH = ["phi3", "qwen3_vl", "gemma3", "fallback"]
"""LongRoPE; M-RoPE; bidirectional blocks; transformers' code."""
_CONFIGS = {
    **CONFIGS,
    **RELATIVES,
    "example": like_llama("helium", head_dim=16, attention_bias=True),
    "fallback": like_llama("starcoder2", sliding_window=9),
    "fallback_with_sinks": like_llama("granite_swa", sliding_window=9),
    "published_latent": like_llama("deepseek_v3", **DEEPSEEK | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}),
    "narrow_values": like_llama("deepseek_v3", **DEEPSEEK | {"v_head_dim": 16}),
}
ADAPTERS = {
    "lora": ("llama", {}),
    "dora_with_new_tokens": (
        "llama",
        {"use_dora": True, "resize": 136, "modules_to_save": ["embed_tokens", "lm_head"]},
    ),
    "lora_on_hybrid": ("qwen3_5_text", {}),
    "lora_on_latent": ("published_latent", {"target_modules": ["q_b_proj", "kv_b_proj", "o_proj"]}),
}


def other_weights(name, tmp_path):
    """A checkpoint of the same config as `name`."""
    return save_tiny(tmp_path / f"other-{name}", _CONFIGS[name], seed=1).folder


def with_modelopt_file(tmp_path):
    """A checkpoint whose format only hf_quant_config.json declares, which the hosts read too."""
    folder = Path(folder_of("fp8-tensor", tmp_path / "modelopt"))
    config, weights = read(folder)
    scales = {name.replace("weight_scale", "input_scale"): torch.tensor(0.05) for name in weights if "_scale" in name}
    del config["quantization_config"]
    declaration = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(declaration))
    return write(folder, config, weights | scales)


def folder_of(name, tmp_path):
    """`name` is a family, a quantised format of Llama, a kind of adapter, or a folder already."""
    if name == SMOL or isinstance(name, Path):
        return str(name)
    if name in FORMATS:
        base = save_tiny(tmp_path / "base", CONFIGS["gpt_oss" if name == "mxfp4" else "llama"])
        return str(quantise(base, name, tmp_path)[0])
    if name in ADAPTERS:
        family, settings = ADAPTERS[name]
        return str(save_adapter(folder_of(family, tmp_path), tmp_path / name, **settings).folder)
    if name in stateful.CONFIGS:
        return str(stateful.save_stateful(tmp_path / name, name).folder)
    if name in _CONFIGS:
        return str(save_tiny(tmp_path / name, _CONFIGS[name]).folder)
    if name in vision.FAMILIES:
        return str(vision.save_vision(tmp_path / name, name).folder)
    # A host would take the expected logits for weights.
    return str(shutil.copytree(GOLDEN / name, tmp_path / name, ignore=shutil.ignore_patterns("expected*")))


def python_of(environment):
    if not (python := ROOT / environment / "bin" / "python").exists():
        pytest.skip(f"{environment} is not installed")
    return python


def run_host(environment, script, jobs, tmp_path, **variables):
    """For each (name of a model, options of the host): its folder and its result. Then all that was printed."""
    python = python_of(environment)
    site, (jobs_file, results) = tmp_path / "site", (tmp_path / name for name in ("jobs.json", "results.json"))
    if any(name == "example" for name, _ in jobs):
        source = shutil.copytree(ROOT / "examples" / "family_plugin", tmp_path / "source")
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True
        )
    folders = [folder_of(name, tmp_path / str(index)) for index, (name, _) in enumerate(jobs)]
    jobs_file.write_text(json.dumps([[f, PROMPTS, job[1]] for f, job in zip(folders, jobs, strict=True)], default=str))
    done = subprocess.run(
        [python, ROOT / "tests" / "integrations" / script, jobs_file, results],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, site))), "TRITON_INTERPRET": "0"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1200,
        start_new_session=True,  # SGLang ends its whole tree of processes after an error.
    )
    print(done.stdout)
    found = json.loads(results.read_text()) if results.exists() else [None] * len(jobs)
    return list(zip(folders, found, strict=True)), done.stdout


def assert_ours(folder, result, cached=True, **options):
    """Both rounds, the second from the host's prefix cache. Here the example family runs on transformers' code."""
    assert isinstance(result, dict), result
    with modeling.from_pretrained(folder, device="cpu") as lm:
        ours = lm.complete(PROMPTS, max_new_tokens=12, ignore_eos=True, logprobs=True, **options)
    assert result["tokens"] == [[out.token_ids for out in ours]] * 2, folder
    np.testing.assert_allclose(result["logprobs"], [[out.logprobs for out in ours]] * 2, atol=2e-4, rtol=0)
    assert bool(result["cached"]) == cached
    assert re.search("not images|text-only models", str(result["with_image"])), result["with_image"]
