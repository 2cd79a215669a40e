"""GPUs on which Triton cannot work, simulated at torch's and Triton's interfaces, and the option that turns it off."""

import os
import subprocess
import sys
import tomllib
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from modeling import ModelingError, registry
from modeling.kernels import availability
from modeling.loading.model_config import ModelConfig
from modeling.loading.plan import plan_load
from modeling.options.loading import LoadOptions
from tests.support.families import CONFIGS
from tests.support.setups import DEVICE, load, needs_triton
from tests.support.tiny import save_tiny, tokens

ROOT = Path(__file__).parents[2]
trial = availability.trial.__wrapped__


@pytest.fixture
def placed(monkeypatch):
    """Gives the placement of a bfloat16 checkpoint on a simulated GPU, and the warnings."""

    def on_card(family, capability, problem=None, **options):
        calls = {"is_available": True, "device_count": 1, "current_device": 0, "device": nullcontext()}
        for name, value in (calls | {"get_device_capability": capability}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
        monkeypatch.setattr(availability, "trial", lambda device: problem)
        settings = LoadOptions(**{"device": "cuda", **options})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            plan = plan_load(ModelConfig(CONFIGS[family] | {"dtype": "bfloat16"}), settings)
            kernels = {plan.device.kernels for _ in range(2)}.pop()
        backends = {group.backend_name for one in (plan, plan.drafter) if one for group in one.resolution.groups}
        return (kernels, *backends, plan.dtype), [str(warning.message) for warning in caught]

    return on_card


@needs_triton
def test_a_gpu_on_which_triton_works_gets_it(placed):
    assert placed("deepseek_v3", (8, 0)) == (("triton", "triton", torch.bfloat16), [])


@needs_triton
@pytest.mark.parametrize(("capability", "problem", "cause"), [((7, 5), None, "is sm75"), ((9, 0), "no gcc", "no gcc")])
def test_layers_and_attention_fall_back_with_one_warning(placed, capability, problem, cause):
    chosen, (warning,) = placed("deepseek_v3", capability, problem, dtype="float16")
    assert chosen == ("reference", "torch", torch.float16) and cause in warning and "triton=False" in warning
    with pytest.raises(ModelingError, match=cause):
        placed("llama", capability, problem, dtype="float16", attention="triton")


def test_the_option_turns_it_off_without_a_warning(placed):
    assert placed("llama", (9, 0), triton=False) == (("reference", "torch", torch.bfloat16), [])
    for attention, options in (("triton", {}), ("flashinfer", {}), ("hip_attention", {"kernels": "triton"})):
        with pytest.raises(ModelingError, match="triton=False"):
            placed("llama", (9, 0), triton=False, attention=attention, attention_options=options)


def test_a_drafter_inherits_the_option(placed, tmp_path):
    chosen, _ = placed("qwen3", (9, 0), triton=False, speculate=save_tiny(tmp_path, CONFIGS["qwen3"]).folder)
    assert chosen == ("reference", "torch", torch.bfloat16)


def test_dtypes_on_a_gpu_without_bfloat16(placed):
    for family, options, dtype, warned in [
        ("llama", {}, torch.float16, 1),
        ("gemma3_text", {}, torch.float32, 1),
        ("gemma3_text", {"dtype": "bfloat16"}, torch.bfloat16, 0),
    ]:
        chosen, caught = placed(family, (7, 5), triton=False, **options)
        assert (chosen[-1], len(caught)) == (dtype, warned)


@needs_triton
def test_the_trial(monkeypatch):
    assert trial(DEVICE) is None
    with monkeypatch.context() as patch:  # A vendor's build that lacks a part of Triton.
        patch.setitem(sys.modules, "modeling.kernels.triton.linear", None)
        assert "ModuleNotFoundError" in trial(DEVICE)
    monkeypatch.setattr("modeling.kernels.triton.norm.normalise", lambda x, norm: x)
    assert "wrong result" in trial(DEVICE)
    monkeypatch.setattr("triton.__version__", "3.3.1+vendor")
    assert "older than 3.6" in trial(DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_a_gpu_runs_without_triton(family, tmp_path):
    tiny, prompt = save_tiny(tmp_path, CONFIGS[family]), tokens(20, 0)
    lm = load(tiny.folder, {"device": "cuda", "dtype": torch.float32}, triton=False)
    assert "layer kernels: reference" in lm.explain() and "backend: torch" in lm.explain()
    assert lm.complete([prompt], max_new_tokens=4, ignore_eos=True)[0].token_ids == tiny.greedy(prompt, 4)


@pytest.mark.gpu
def test_a_gpu_without_a_c_compiler(llama, tmp_path):
    command = [sys.executable, "-m", "modeling", "generate", llama.folder, "Hi", "--max-new-tokens", "4"]
    environment = os.environ | {"CC": str(tmp_path / "no-compiler"), "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("run in plain torch") == 1, done.stderr


def test_installing_leaves_a_vendors_torch_and_triton_alone(monkeypatch):
    wanted = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert [
        str(requirement) for requirement in wanted if "torch" in requirement.name or "triton" in requirement.name
    ] == ["torch"]
    monkeypatch.setattr(torch, "__version__", "2.9.0+hpu")
    with pytest.warns(UserWarning, match=r"torch 2\.11 and later, not 2\.9\.0"):
        registry.find_device("cpu")
