"""Compiles Triton kernels for Hopper on a machine with no card, in place of launching them.

    python -m tests.support.hopper CONFIG.json [DTYPE]

prints each kernel that the prefill and decode steps of that model compile. Give it few layers.
Other scripts can call `compile_instead_of_launching()` first, and then any kernel wrapper on CPU tensors.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

SHARED_MEMORY = 227 * 1024


def compile_instead_of_launching():
    os.environ.pop("TRITON_INTERPRET", None)
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from modeling.kernels.triton import launch

    launch._probe = lambda device: launch.Card(processors=132, hopper=True)
    target = GPUTarget("cuda", 90, 32)
    driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    run, compiled = JITFunction.run, {}

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in compiled:
            compiled[kernel.hash] = kernel
            print(f"{kernel.name}: {kernel.metadata.shared} bytes of shared memory", flush=True)
            assert kernel.metadata.shared <= SHARED_MEMORY

    JITFunction.run = compile_only
    return compiled


def compile_model(raw, dtype="bfloat16"):
    import torch

    from modeling import registry
    from modeling.attention import ForwardBatch
    from modeling.attention.backends import triton as backend
    from modeling.cache.layout import plan_layout
    from modeling.devices.cpu import Cpu
    from modeling.loading.binding import attach_storage, bind
    from modeling.loading.config import parse_config
    from modeling.loading.weights import allocate, build_empty
    from modeling.options import Options

    class Hopper(Cpu):
        kernels = "triton"

    backend.why_no_triton = lambda *_: []
    options, device = Options.parse({"attention": "triton", "dtype": dtype}), Hopper()
    model = build_empty(*parse_config(raw, "config"), "config")
    resolution = registry.resolve(model.specs, device, options)
    allocate(model, device.torch, options.dtype)
    bind(model, resolution, device, options.dtype)
    layout = plan_layout(resolution.parts, options.dtype, resolution.page_size, 1024, 1 << 34, 1024)
    attach_storage(model, resolution, layout, device)
    for new in ([5, 1], [1], [1, 1]):
        batch = ForwardBatch.from_block_table(torch.ones(len(new), 16), new, [9] * len(new), resolution.page_size)
        with torch.inference_mode():
            model.logits(model(torch.zeros(sum(new), dtype=torch.int32), batch)[:1])


if __name__ == "__main__":
    compile_instead_of_launching()
    compile_model(json.loads(Path(sys.argv[1]).read_text()), *sys.argv[2:])
