import gc
import json
import subprocess
import sys

import pytest
import torch

import modeling
from modeling import ModelingError, registry
from modeling.attention import Plan, copied, matched, rebound
from modeling.attention.backends.reference import TorchBackend
from modeling.cli import main
from modeling.devices.cpu import Cpu
from modeling.devices.cuda import Cuda
from tests.support.setups import load, needs_interpreter
from tests.support.tiny import GPT2, LLAMA, tokens


class NoRotary(TorchBackend):
    def __init__(self, excuse="it cannot rotate"):
        super().__init__()
        self.excuse = excuse

    def unsupported(self, spec, device, dtype):
        return [self.excuse] if spec.rotary else []


class Picky(Cpu):
    backends = ("no_rotary", "torch")


@pytest.fixture
def plug_ins(monkeypatch):
    for table in (registry.backends, registry.devices):
        monkeypatch.setattr(table, "entries", dict(table.entries))
    registry.register_backend("no_rotary", NoRotary)
    registry.register_device("picky", Picky)


def test_auto_moves_past_a_backend_that_refuses_and_says_why(plug_ins, llama):
    assert (
        "backend: torch (the first that fits on cpu; no_rotary refuses: it cannot rotate)"
        in load(llama.folder, device="picky").explain()
    )
    assert "backend: no_rotary" in modeling.from_config(GPT2, device="picky").explain()
    with pytest.raises(ModelingError, match="no_rotary refuses: not today"):
        load(llama.folder, attention="no_rotary", attention_options={"excuse": "not today"})


def test_a_backend_may_be_an_object_or_a_string_that_is_imported_when_chosen(plug_ins, llama):
    registry.register_backend("absent", "no_such_package:Backend")
    registry.register_backend("lazy", "modeling.attention.backends.reference:TorchBackend")
    for attention in ("lazy", TorchBackend()):
        assert load(llama.folder, attention=attention).complete([[5]], max_new_tokens=3)[0].token_ids == llama.greedy(
            [5], 3
        )
    with pytest.raises(ModelingError, match="no_such_package"):
        load(llama.folder, attention="absent")


def test_installed_packages_add_names_by_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "plug-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plug\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[modeling.devices]\nplugged = modeling.devices.cpu:Cpu\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.Registry("device", Cpu, {})["plugged"] is Cpu


BAD_OPTIONS = {
    "Unknown backend 'tritron'.*Known: .*torch, triton": {"attention": "tritron"},
    "Unknown pool.*paged": {"kv_pool": "ring"},
    "Unknown device.*cpu, cuda": {"device": "tpu"},
    "Unknown dtype": {"dtype": "int8"},
    "Did you mean 'chunk_tokens'": {"chunk_token": 5},
    "chunk_tokens must be at least 1": {"chunk_tokens": 0},
    "memory_fraction": {"memory_fraction": 1.5},
    "subfolder must be text": {"subfolder": 3},
    "revision must be": {"revision": 3},
    "attention_options for the backend 'torch'": {"attention": "torch", "attention_options": {"window": 3}},
    "contradicts": {"dtype": "float16", "torch_dtype": torch.float32},
    "spreads layers": {"device_map": {"a": 0, "b": "cpu"}},
    "local folder": {"revision": "v2"},
}


@pytest.mark.parametrize("message", BAD_OPTIONS)
def test_bad_load_options(llama, message):
    with pytest.raises(ModelingError, match=message):
        load(llama.folder, **BAD_OPTIONS[message])


def test_cards_below_sm80_fall_back_to_float16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.warns(UserWarning, match="sm75 has no bfloat16"):
        assert Cuda(0).choose_dtype(None, torch.bfloat16)[0] == torch.float16


def test_a_plan_field_must_say_how_it_is_refreshed():
    with pytest.raises(TypeError, match=r"Careless\.lengths needs a refresh class"):

        class Careless(Plan):
            lengths: torch.Tensor

    class Careful(Plan):
        page_size: int = matched()
        lengths: torch.Tensor = copied()
        note: str = rebound()

    captured, cpu = Careful(16, torch.zeros(2), "old"), torch.device("cpu")
    buffer = captured.lengths
    assert Careful(16, torch.ones(2), "new").place(cpu, captured) is captured
    assert captured.lengths is buffer and buffer.tolist() == [1, 1] and captured.note == "new"
    for changed in (Careful(8, torch.ones(2), ""), Careful(16, torch.ones(3), ""), Careful(16, None, "")):
        with pytest.raises(ValueError, match="captured"):
            changed.place(cpu, captured)


def test_importing_loads_neither_triton_nor_a_model():
    script = "import sys, modeling; print([m for m in sys.modules if m.startswith(('triton', 'modeling.models.'))])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_commands(llama, capsys):
    assert main(["list", "--json"]) == 0
    assert {"llama", "gpt2"} <= json.loads(capsys.readouterr().out)["models"].keys()
    assert main(["generate", str(llama.folder), "Hi", "--max-new-tokens", "9", "--device", "cpu"]) == 0
    assert (
        capsys.readouterr().out
        == load(llama.folder).chat([{"role": "user", "content": "Hi"}], max_new_tokens=9).text + "\n"
    )
    assert main(["generate", str(llama.folder), "Hi", "--attention", "none"]) == 1
    assert capsys.readouterr().err.startswith("modeling: Unknown backend 'none'")


@pytest.mark.gpu
def test_on_the_gpu_auto_picks_triton_and_close_returns_the_memory():
    def use():
        with modeling.from_config(LLAMA | {"head_dim": 128}, dtype="bfloat16", max_cache_tokens=1 << 18) as lm:
            assert "backend: triton" in lm.explain() and torch.cuda.memory_allocated() > 1 << 29
            lm.complete([tokens(20, 0)] * 3, max_new_tokens=5, repetition_penalty=1.1)
        return lm, torch.cuda.memory_allocated()

    # The first use also makes cuBLAS's workspaces, which belong to the process.
    gc.collect()
    start, (_first, before), (_second, after) = torch.cuda.memory_allocated(), use(), use()
    assert after == before < start + (1 << 28)


@needs_interpreter
def test_an_interpreter_that_cannot_run_on_this_numpy_says_so(llama, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.6.0")
    monkeypatch.setattr("numpy.__version__", "2.4.0")
    with pytest.raises(ModelingError, match="needs a numpy before"):
        load(llama.folder, attention="triton")
