"""The CPU's defaults: float32 results from weights that stay in the 16 bits in which they were stored."""

import copy
import io
import subprocess
import sys

import pytest
import torch

import modeling
from modeling.devices import cpu
from modeling.kernels.availability import cpu_kernels_problem
from modeling.kernels.reference.narrow import NarrowWeight
from tests.support import families, stateful
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_agrees, assert_close
from tests.support.setups import load
from tests.support.tiny import GPT2, LLAMA, Tiny, load_oracle, save_tiny, tokens

pytestmark = pytest.mark.skipif(bool(cpu_kernels_problem()), reason="needs the CPU's kernels")
CPU, IDS = {"device": "cpu"}, tokens(21, seed=0)
WIDE_ENOUGH = {
    "qwen3_5_text": {"linear_value_head_dim": 16},
    "qwen3_next": {"linear_value_head_dim": 16},
    "bamba": {"mamba_d_state": 16},
    "mamba2": {"state_size": 16},
    "nemotron_h": {"mamba_head_dim": 16, "ssm_state_size": 16},
}
"""Sizes that the recurrent kernels take."""


def in_16_bits(tiny, dtype=torch.bfloat16):
    """The same folder with its matrices stored in `dtype`, and an oracle that computes in float32."""
    config, weights = families.read(tiny.folder)
    weights = {name: w.to(dtype) if w.is_floating_point() and w.dim() > 1 else w for name, w in weights.items()}
    families.write(tiny.folder, config, weights)
    return Tiny(tiny.folder, load_oracle(tiny.folder, config=tiny.oracle.config))


def narrow_names(lm):
    return {name for name, weight in lm.named_parameters() if isinstance(weight, NarrowWeight)}


def logits(lm):
    return lm(torch.tensor([IDS])).logits[0]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return in_16_bits(save_tiny(tmp_path_factory.mktemp("narrow"), LLAMA | {"tie_word_embeddings": True}))


def assert_agrees_and_stays_narrow(tiny):
    assert_agrees(
        tiny, CPU, length=270 if tiny.oracle.config.model_type == "deepseek_v4" else 40
    )  # Its pages are long.
    with load(tiny.folder, CPU) as lm:
        before = narrow_names(lm)
        lm.complete([IDS, IDS[:3]], max_new_tokens=3)
        assert before and narrow_names(lm) == before


@pytest.mark.parametrize(
    "name",
    [
        name
        if name in ("gemma2", "gpt_oss", "deepseek_v3", "gemma4_text")
        else pytest.param(name, marks=pytest.mark.slow)
        for name in families.CONFIGS | families.RELATIVES | families.VARIANTS
    ],
)
def test_a_family_stored_in_bfloat16_gives_float32_results(name, tmp_path):
    assert_agrees_and_stays_narrow(in_16_bits(families.make(name, tmp_path)))


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("qwen3_5_text", "mamba2", "lfm2") else pytest.param(name, marks=pytest.mark.slow)
        for name in stateful.CONFIGS | stateful.HYBRIDS
    ],
)
def test_a_stateful_family_stored_in_bfloat16_gives_float32_results(name, tmp_path):
    assert_agrees_and_stays_narrow(in_16_bits(stateful.save_stateful(tmp_path, name, **WIDE_ENOUGH.get(name, {}))))


def test_float16_and_transposed_weights_too(tmp_path):
    assert_agrees_and_stays_narrow(in_16_bits(save_tiny(tmp_path, GPT2), torch.float16))


def test_a_model_takes_the_memory_of_its_files_and_looks_like_float32(tiny):
    with load(tiny.folder, CPU) as lm:
        size = sum(weight.nbytes for weight in families.read(tiny.folder)[1].values())
        assert "layer kernels: cpu" in lm.explain() and "backend: cpu" in lm.explain()
        assert {(weight.dtype, weight.device.type) for weight in lm.model.parameters()} == {(torch.float32, "cpu")}
        assert lm.num_parameters() == tiny.oracle.num_parameters()
        lm.sleep()
        lm.wake()
        assert_close(logits(lm), tiny.logits(IDS))
        assert lm.get_memory_footprint() == size


NOISE = 1e-3 * torch.randn(64, 96, generator=torch.Generator().manual_seed(0))
WRITES = {
    "in place": lambda weight: weight.add_(NOISE),
    "through .data": lambda weight: weight.data.add_(NOISE),
    "to .data": lambda weight: setattr(weight, "data", weight + NOISE),
    "through a view": lambda weight: weight.view(-1)[100:].add_(NOISE.view(-1)[100:]),
    "by index": lambda weight: weight.__setitem__(slice(3, 50), weight[3:50] + NOISE[3:50]),
    "as out=": lambda weight: torch.add(weight.clone(), NOISE, out=weight),
    "among others": lambda weight: torch._foreach_add_([weight], [NOISE]),
    "through numpy": lambda weight: weight.detach().numpy().__iadd__(NOISE.numpy()),
}


@pytest.mark.parametrize("how", WRITES)
@torch.no_grad()
def test_a_write_to_a_weight_is_not_rounded(how, tiny):
    changed = Tiny(tiny.folder, copy.deepcopy(tiny.oracle))
    WRITES[how](changed.oracle.model.layers[0].mlp.down_proj.weight)
    with load(tiny.folder, CPU) as lm:
        before, pair = narrow_names(lm), (IDS[:15], IDS[15:])
        lm.score([pair])
        WRITES[how](lm.model.layers[0].mlp.down_proj.weight)
        assert_close(torch.tensor(lm.score([pair])[0].token_logprobs), changed.logprobs(*pair))
        assert before - narrow_names(lm) == {"layers.0.mlp.down_proj.weight"}


def test_weights_can_be_read_copied_and_saved(tiny):
    model, expected = modeling.load_model(tiny.folder, **CPU), tiny.oracle.model.layers[1].mlp.down_proj.weight
    torch.save(copy.deepcopy(model).layers[1].mlp.down_proj.weight, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), expected)
    assert torch.equal(model.state_dict()["layers.1.mlp.down_proj.weight"], expected)
    assert model.lm_head.weight is model.embed_tokens.weight


def test_an_update_widens_only_the_weights_that_need_it(tiny):
    changed = Tiny(tiny.folder, copy.deepcopy(tiny.oracle))
    with load(tiny.folder, CPU) as lm, torch.no_grad():
        before = narrow_names(lm)
        changed.oracle.model.layers[1].self_attn.o_proj.weight.neg_()
        changed.oracle.model.layers[0].self_attn.k_proj.weight.add_(NOISE[:32, :64])
        lm.update_weights(changed.oracle.state_dict())
        assert_close(logits(lm), changed.logits(IDS))
        assert before - narrow_names(lm) == {"layers.0.self_attn.qkv_proj.weight"}
        lm.sleep(keep_weights=False)
        lm.wake()
        lm.update_weights(tiny.folder)
        assert_close(logits(lm), tiny.logits(IDS))


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"use_dora": True}, {"target_modules": ["embed_tokens", "v_proj"]}, {"modules_to_save": ["lm_head"]}],
    ids=str,
)
def test_adapters_are_exact_and_leave_the_base_narrow(settings, merge, tiny, tmp_path):
    adapter = save_adapter(tiny.folder, tmp_path, **settings)
    with load(tiny.folder, CPU) as lm:
        before = narrow_names(lm)
        lm.load_adapter(adapter.folder, merge=merge)
        assert_close(logits(lm), adapter.logits(IDS))
        assert lm.complete([IDS], max_new_tokens=4, ignore_eos=True)[0].token_ids == adapter.greedy(IDS, 4)
        assert narrow_names(lm) == before


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "250000 100000\n"}, [2]),
        ({"cpu.max": "50000 100000\n"}, [1]),
        ({"cpu.max": "max 100000\n"}, []),
        ({"cpu.max": "6400000 100000\n"}, []),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, [4]),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_threads_follow_a_containers_quota(files, threads, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(cpu, "_CGROUP", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    cpu._follow_cpu_quota.__wrapped__()
    assert chosen == threads


@pytest.mark.slow
def test_without_llvmlite_plain_torch_runs(tiny):
    script = (
        "import sys; sys.modules['llvmlite'] = None; import modeling\n"
        f"lm = modeling.from_pretrained({str(tiny.folder)!r}, device='cpu')\n"
        f"print(lm.explain(), lm.complete([{IDS}], max_new_tokens=4, ignore_eos=True)[0].token_ids)"
    )
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "layer kernels: reference" in printed and "llvmlite cannot be used" in printed
    assert str(tiny.greedy(IDS, 4)) in printed
