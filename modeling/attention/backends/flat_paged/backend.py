"""Dense attention in static, bucketed shapes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from modeling.attention import AttentionInputs, AttentionSpec, Backend, ForwardBatch, LayerState, Plan, Spec, rebound
from modeling.attention.backends.flat_paged.config import FlatPagedConfig
from modeling.attention.backends.flat_paged.processor import DecodeMetadata, MetadataProcessor, PromptMetadata
from modeling.attention.backends.reference.dense import apply_rope_and_store, plan_rope
from modeling.errors import unknown
from modeling.kernels.reference.flat_paged import attend_blocks, attend_prompts
from modeling.kernels.reference.rotary import CosSin

MAX_GRAPHS = 4096
"""torch would otherwise stop compiling a function after its eighth shape."""


class FlatPlan(Plan):
    slots: Tensor = rebound()
    cos_sin: CosSin | None = rebound()
    prompts: list[PromptMetadata] = rebound()
    decode: DecodeMetadata | None = rebound()


def _compiled(function: Callable[..., Tensor], compiler: Any) -> Callable[..., Tensor]:
    compiled = torch.compile(function, backend=compiler, dynamic=False, fullgraph=True)

    @functools.wraps(function)
    def call(*arguments: Any) -> Tensor:
        with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS, accumulated_recompile_limit=MAX_GRAPHS):
            return compiled(*arguments)

    return call


class FlatPagedBackend(Backend[AttentionSpec]):
    """Bucketed shapes with biases built on the CPU, for Gaudi. It is exact, and runs on any device.

    `compiler` is a backend of `torch.compile`; on an HPU it defaults to Habana's. The other options are the fields of
    `FlatPagedConfig`.
    """

    def __init__(self, compiler: str | Callable[..., Any] | None = None, **config: Any) -> None:
        for name in config.keys() - (known := {field.name for field in fields(FlatPagedConfig)}):
            raise unknown("option of flat_paged", name, {"compiler", *known})
        self.config = FlatPagedConfig(**config)
        self._compiler = compiler
        self._processor = MetadataProcessor(self.config)
        self._attend_prompts: Callable[..., Tensor] = attend_prompts
        self._attend_blocks: Callable[..., Tensor] = attend_blocks

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        if isinstance(spec, AttentionSpec):
            return []
        return [f"it has no {spec.kind} layers" + (', except with kv_pool="mha"' if spec.as_dense() else "")]

    def page_size(self, spec: AttentionSpec) -> int:
        return self.config.page_size

    def prepare(self, specs: Sequence[Spec], device: torch.device, dtype: torch.dtype) -> None:
        if compiler := self._compiler or ("hpu_backend" if device.type == "hpu" else None):
            if isinstance(compiler, str) and compiler not in (known := torch.compiler.list_backends(())):
                raise unknown("compiler", compiler, known)
            self._attend_prompts = _compiled(attend_prompts, compiler)
            self._attend_blocks = _compiled(attend_blocks, compiler)

    def plan(self, spec: AttentionSpec, batch: ForwardBatch, into: FlatPlan | None = None) -> FlatPlan:
        table, device = batch.table_for(spec.lifetime), batch.device
        prompts, decode = self._processor.process(
            batch.q_lens_host, batch.kv_lens_host, table.pages_host, table.starts_host, table.page_size, spec.window
        )
        return FlatPlan(
            slots=table.slots.long(),
            cos_sin=plan_rope(spec.rotary, batch, self),
            prompts=[prompt.place(device) for prompt in prompts],
            decode=decode.place(device) if decode else None,
        ).place(device, into)

    def run(self, spec: AttentionSpec, inputs: AttentionInputs, state: LayerState, plan: FlatPlan) -> Tensor:
        q, k = apply_rope_and_store(inputs, state, plan.slots, plan.cos_sin)
        pool = (state["keys"], state["values"])
        slopes = self.constant(spec.alibi, q.device) if spec.alibi else None
        scoring = (spec.scale, spec.soft_cap, slopes, inputs.sinks)
        out = q.new_empty(len(q) + 1, spec.heads, spec.value_dim)
        for part in plan.prompts:
            new = (x.index_select(0, part.tokens.flatten()).unflatten(0, part.tokens.shape) for x in (q, k, inputs.v))
            layout = (part.block_list, part.context_lens, part.attn_bias, part.kernel_window)
            out[part.targets] = self._attend_prompts(*new, *pool, *layout, *scoring)
        if decode := plan.decode:
            blocks = (decode.block_list, decode.block_mapping, decode.block_distances, decode.attn_bias)
            out[decode.targets] = self._attend_blocks(q.index_select(0, decode.tokens), *pool, *blocks, *scoring)
        return out[:-1]
