"""The ways in which a model can run, for parametrising tests."""

import importlib.util
from dataclasses import replace

import pytest
import torch

import modeling
from modeling.attention.backends.reference import TorchBackend
from modeling.attention.layer import stateful_layers
from modeling.devices.cpu import Cpu
from modeling.kernels.portable import runs_hopper_kernels

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
needs_interpreter = pytest.mark.skipif(
    GPU or not importlib.util.find_spec("triton"), reason="needs Triton's interpreter"
)
needs_hopper = pytest.mark.skipif(not runs_hopper_kernels(DEVICE), reason="needs the kernels for an H100 or H200")


class QueuedCpu(Cpu):
    """Takes the runtime down its accelerator path: results come a step late."""

    asynchronous = True


class InterpretedGpu(QueuedCpu):
    """Also uses the Triton twins, and "graphs" that rerun their step on the captured buffers and plans."""

    graphs, pads_graphs, graph_backends = True, True, None
    kernels = "triton"

    def capture(self, work):
        return work


class Following(TorchBackend):
    """Lets verifications overlap, as the Triton backend does, by reading the lengths that the device has arrived at."""

    def follows_positions(self, spec):
        return True

    def plan(self, spec, batch, into=None):
        return super().plan(spec, replace(batch, kv_lens_host=batch.kv_lens.long().numpy()), into)


class OverlappingCpu(QueuedCpu):
    backends = ("following",)


modeling.registry.register_backend("following", Following)
modeling.registry.register_device("overlapping_cpu", OverlappingCpu)
modeling.registry.register_device("queued_cpu", QueuedCpu)
modeling.registry.register_device("interpreted_gpu", InterpretedGpu)


def on_gpu(name, **options):
    return pytest.param({"device": "cuda", **options}, id=f"gpu-{name}", marks=pytest.mark.gpu)


TORCH = pytest.param({"device": "cpu", "attention": "torch"}, id="torch")
QUEUED = pytest.param({"device": "queued_cpu", "attention": "torch"}, id="queued")
OVERLAPPING = pytest.param({"device": "overlapping_cpu"}, id="overlapping")
INTERPRETED = pytest.param(
    {"device": "interpreted_gpu", "attention": "triton"}, id="interpreted", marks=needs_interpreter
)
SLOWLY_INTERPRETED = pytest.param(*INTERPRETED.values, id="interpreted", marks=[needs_interpreter, pytest.mark.slow])
CPU_BFLOAT16 = pytest.param({"device": "cpu", "dtype": torch.bfloat16}, id="bfloat16")
GPU_FLOAT32 = on_gpu("float32", dtype=torch.float32)
GPU_BFLOAT16 = on_gpu("bfloat16", dtype=torch.bfloat16)
GPU_HALF = [
    GPU_BFLOAT16,
    on_gpu("float16", dtype=torch.float16),
    on_gpu("bfloat16-eager", dtype=torch.bfloat16, graphs=False),
    on_gpu("float16-eager", dtype=torch.float16, graphs=False),
]


def load(folder, setup=None, **options):
    """A model on a small pool that is full of NaN, so that any read of an unwritten slot shows."""
    lm = modeling.from_pretrained(folder, **{"device": "cpu", "max_cache_tokens": 2048, **(setup or {}), **options})
    for layer in stateful_layers(lm._engine.model):
        for part in layer.state.parts.values():
            if part.is_floating_point():
                part.fill_(torch.nan)
    return lm


def assert_idle(lm):
    """No request is left, and every page, row and lock is back."""
    with lm._engine.exclusive():
        scheduler = lm._engine.scheduler
        assert not scheduler.waiting and not scheduler.running.requests
        scheduler.cache.check()
        assert scheduler.cache.available == scheduler.cache.layout.pages
