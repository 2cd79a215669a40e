"""Devices and pools from other packages, and their authors' mistakes."""

import sys
from dataclasses import dataclass, replace

import pytest
import torch

import modeling
from modeling import ModelingError, registry
from modeling.attention import AttentionSpec
from modeling.attention.backends.reference import TorchBackend
from modeling.cache import Pool
from modeling.cli import main
from modeling.devices.cpu import Cpu
from modeling.kernels.reference import invariant, linear
from tests.support.setups import load


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes the modules of a package `vendor`. What the test registers is forgotten after it."""
    monkeypatch.syspath_prepend(tmp_path)
    for table in (registry.devices, registry.pools):
        monkeypatch.setitem(vars(table), "entries", dict(table.entries))
    (tmp_path / "vendor").mkdir()

    def write(**modules):
        for name, text in {"__init__": "", **modules}.items():
            (tmp_path / "vendor" / f"{name}.py").write_text(text)

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] == "vendor"]:
        del sys.modules[name]


def with_kernels(name):
    registry.register_device("mine", type("Mine", (Cpu,), {"kernels": name}))
    return {"device": "mine"}


def test_absent_twins_fall_back(llama, package):
    package(norm="def normalise(x, norm, residual=None): return 0 * x", linear="")
    lm = load(llama.folder, with_kernels("vendor"))
    assert "layer kernels: vendor" in lm.explain() and lm.model.lm_head.linear is linear.linear
    assert not lm(torch.tensor([[1, 2]])).logits.any()
    assert load(llama.folder, with_kernels("vendor"), deterministic=True).model.lm_head.linear is invariant.linear


@pytest.mark.parametrize(("name", "cause"), [("vendr", "vendr"), ("vendor", "no_sdk"), ("vendor.norm", "no_sdk")])
def test_kernels_that_cannot_be_imported_are_named(llama, package, name, cause):
    package(norm="import no_sdk")
    with pytest.raises(ModelingError, match=rf"kernels \({name}\) cannot be imported: .*{cause}"):
        load(llama.folder, with_kernels(name))


ASKS_ITS_SDK = """
from modeling.devices import Device
class Accelerator(Device):
    type, free_memory = "meta", None
    missing = classmethod(lambda cls: __import__("no_sdk"))
"""


@pytest.mark.parametrize("source", ["import no_sdk", "raise OSError('no_sdk.so is missing')", ASKS_ITS_SDK])
def test_a_device_whose_sdk_is_missing_is_passed_over(package, capsys, source):
    package(device=source)
    expected = registry.find_device("auto")[0].torch
    vars(registry.devices)["entries"] = {"accelerator": "vendor.device:Accelerator", **registry.devices.entries}
    assert registry.find_device("auto")[0].torch == expected
    with pytest.raises(ModelingError, match="no_sdk"):
        registry.find_device("accelerator")
    assert not main(["list"]) and "no_sdk" in capsys.readouterr().out


@dataclass(frozen=True)
class IntegerSpec(AttentionSpec):
    def state(self):
        return tuple(replace(part, dtype=torch.int8) for part in super().state())


def allocating(change):
    return {"allocate": lambda self, *arguments: change(Pool.allocate(self, *arguments))}


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        (
            allocating(lambda x: x.to(torch.int8)),
            "from the pool 'mine', is torch.int8",
        ),
        (allocating(lambda x: x.to(torch.float8_e5m2)), "kv_cache_dtype"),
        (allocating(lambda x: x[1:]), "has shape"),
        (allocating(lambda x: x[:1].expand_as(x)), "expanded view"),
        (allocating(lambda x: x.to("meta")), "is not on cpu"),
        (
            {"stored": lambda self, spec: replace(spec, cache_dtype=torch.int8)},
            "not read the torch.int8",
        ),
        ({"stored": lambda self, spec: IntegerSpec(**vars(spec))}, "not read the torch.int8"),
    ],
)
def test_storage_that_the_backend_would_misread_is_refused(llama, package, methods, message):
    registry.register_pool("mine", type("Mine", (Pool,), methods))
    with pytest.raises(ModelingError, match=message):
        load(llama.folder, kv_pool="mine")


def test_a_backend_says_which_further_dtypes_it_reads(llama, package):
    registry.register_pool("mine", type("Mine", (Pool,), allocating(lambda x: x.to(torch.int8))))
    backend = type("Reads", (TorchBackend,), {"reads": lambda self, dtype: True})()
    lm = modeling.from_pretrained(llama.folder, device="cpu", kv_pool="mine", attention=backend, max_cache_tokens=64)
    assert lm.model.layers[0].self_attn.attention.state["keys"].dtype == torch.int8


def test_a_pool_cannot_bring_fp8_to_a_backend_without_it(llama, package):
    stored = {"stored": lambda self, spec: replace(spec, cache_dtype=torch.float8_e4m3fn)}
    registry.register_pool("mine", type("Mine", (Pool,), stored))
    assert "in float8_e4m3fn" in load(llama.folder, kv_pool="mine").explain()
    with pytest.raises(ModelingError, match=r"does not read the torch\.float8_e4m3fn"):
        load(llama.folder, kv_pool="mine", attention="flat_paged")
