"""`Xpu` and `Hpu` without the hardware: against the signatures of `torch.xpu`, and Habana's documented calls."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from modeling import ModelingError, registry
from modeling.attention import AttentionSpec
from modeling.options.loading import LoadOptions

XPU_CALLS = {
    "is_available": True,
    "device_count": 2,
    "current_device": 0,
    "get_device_name": "Arc",
    "mem_get_info": (5, 9),
    "get_device_properties": SimpleNamespace(total_memory=9),
    "memory_reserved": 2,
    "is_bf16_supported": False,
    "graph_pool_handle": (0, 1),
} | dict.fromkeys(["empty_cache", "synchronize", "device", "current_stream", "Event", "XPUGraph", "graph"])


@pytest.mark.parametrize(("name", "advice"), [("xpu", "XPU build of torch"), ("hpu", "habana-torch-plugin")])
def test_an_absent_device_says_what_to_install(name, advice):
    with pytest.raises(ModelingError, match=advice):
        registry.find_device(name)


@pytest.mark.skipif(not hasattr(torch.xpu, "XPUGraph"), reason="this torch has no XPU graphs")
def test_xpu(monkeypatch):
    for name, value in XPU_CALLS.items():
        returns = {} if value is None else {"return_value": value}
        monkeypatch.setattr(torch.xpu, name, mock.create_autospec(getattr(torch.xpu, name), **returns))
    device, _ = registry.find_device("xpu:1")
    assert (device.name, device.free_memory()) == ("xpu:1 (Arc)", 5)
    assert device.collectives == torch.distributed.Backend.default_device_backend_map["xpu"]
    with pytest.warns(UserWarning, match="no bfloat16"):
        assert device.choose_dtype(None, torch.bfloat16)[0] == torch.float16
    torch.xpu.is_bf16_supported.assert_called_once_with(including_emulation=False)
    torch.xpu.mem_get_info.return_value = (9, 9)  # It has not seen the allocations.
    assert device.free_memory() == 7
    torch.xpu.mem_get_info.side_effect = RuntimeError("The device doesn't support querying the available free memory.")
    assert device.free_memory() == 7
    with device.active():
        assert device.capture(lambda: "result")() == "result"
        assert device.download(torch.ones(1))().item() == 1
    device.synchronize()
    device.release()
    torch.xpu.XPUGraph.return_value.replay.assert_called_once_with()
    torch.xpu.Event.return_value.synchronize.assert_called_once_with()
    with pytest.raises(ModelingError, match="no xpu:2"):
        registry.find_device("xpu:2")


def test_hpu(monkeypatch):
    internal, waits = SimpleNamespace(is_lazy=lambda: False), []
    hpu = SimpleNamespace(is_available=lambda: True, mem_get_info=lambda: (5, 9), synchronize=lambda: waits.append(1))
    monkeypatch.setitem(
        sys.modules, "habana_frameworks.torch", SimpleNamespace(utils=SimpleNamespace(internal=internal))
    )
    monkeypatch.setattr(torch, "hpu", hpu, raising=False)
    device, _ = registry.find_device("hpu")
    device.synchronize()
    assert (device.torch.type, device.free_memory(), device.collectives, waits) == ("hpu", 5, "hccl", [1])
    resolution = registry.resolve([AttentionSpec(4, 2, 64)], device, LoadOptions())
    assert (resolution.groups[0].backend_name, resolution.page_size) == ("flat_paged", 128)
    internal.is_lazy = lambda: True
    with pytest.raises(ModelingError, match="PT_HPU_LAZY_MODE=0"):
        registry.find_device("hpu")


def test_gaudis_bridge_beside_another_torch(monkeypatch):
    monkeypatch.setattr("modeling.devices.hpu._hpu", mock.Mock(side_effect=AssertionError("Compile-time 2.9")))
    assert registry.find_device("auto")[0].type != "hpu"
    with pytest.raises(ModelingError, match=r"built for another torch .*Compile-time 2\.9"):
        registry.find_device("hpu")
