"""Random sequences that are fed to one layer of a sparse backend, on scattered pages of a pool full of rubbish."""

from dataclasses import replace

import numpy as np
import torch

from modeling.attention import AttentionInputs, Fixed, ForwardBatch, LayerState
from modeling.cache import Pool
from modeling.cache.layout import Layout

PAGE = 64


def channel_file(spec, layers=1, kind="qk", seed=0):
    generator = torch.Generator().manual_seed(seed)
    orders = torch.rand(layers, spec.heads, spec.head_dim, generator=generator).argsort(2)
    return {f"model.layers.{i}.self_attn.{kind}_proj": order.tolist() for i, order in enumerate(orders)}


def random_inputs(spec, lengths, dtype=torch.float32, coarse=False):
    """q, k and v for each sequence. `coarse` ones give exact dot products in any dtype and order, and many ties."""
    generator = torch.Generator().manual_seed(0)
    shapes = (spec.heads, spec.head_dim), (spec.kv_heads, spec.head_dim), (spec.kv_heads, spec.value_dim)
    drawn = [[torch.randn(length, *shape, generator=generator) for shape in shapes] for length in lengths]
    return [[((2 * x).round() / 2 if coarse else x).to(dtype) for x in own] for own in drawn]


class Layer:
    """Sequence i has a prompt of `prompts[i]` tokens, and generates the rest of its inputs."""

    def __init__(self, backend, spec, inputs, prompts, device="cpu"):
        self.backend, self.spec, self.inputs, self.prompts = backend, spec, inputs, np.array(prompts)
        self.device, dtype, generator = torch.device(device), inputs[0][0].dtype, torch.Generator().manual_seed(1)
        assert not backend.unsupported(spec, self.device, dtype)
        backend.prepare([spec], self.device, dtype)
        width = max(len(q) for q, _, _ in inputs) // PAGE + 1
        self.table = torch.randperm(len(inputs) * width, generator=generator).view(-1, width).to(device)
        layout = Layout(backend.state(spec), dtype, PAGE, self.table.numel(), requests=len(inputs))
        parts = {p.name: Pool().allocate(p, layout.shape(p), p.dtype or dtype, self.device) for p in layout.parts}
        for part in layout.parts:
            if parts[part.name].is_floating_point() or not isinstance(part.lifetime, Fixed):
                parts[part.name].fill_(torch.nan if parts[part.name].is_floating_point() else 1 << 30)
        self.state, self.done = LayerState(0, parts), np.zeros(len(inputs), np.int64)
        self.sinks = torch.randn(spec.heads, generator=generator).to(device, dtype) if spec.sinks else None

    def step(self, counts):
        """The float32 outputs of the next tokens of each sequence."""
        live, first, self.done = np.flatnonzero(counts), self.done, self.done + counts
        batch = ForwardBatch.from_block_table(
            self.table[live], (self.done - first)[live], self.done[live], PAGE, live + 1
        )
        plan = self.backend.plan(self.spec, replace(batch, prompt_lens_host=self.prompts[live]))
        new = (torch.cat([self.inputs[i][part][first[i] : self.done[i]] for i in live]) for part in range(3))
        given = AttentionInputs(*(x.to(self.device) for x in new), self.sinks)
        return self.backend.run(self.spec, given, self.state, plan).float().cpu()

    def play(self, steps):
        return torch.cat([self.step(counts) for counts in steps])
