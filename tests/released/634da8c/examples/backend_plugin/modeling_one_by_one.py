"""A backend from another package: torch's attention, one request at a time."""

import torch
import torch.nn.functional as F

from modeling.attention import AttentionInputs, AttentionSpec, Backend, ForwardBatch, LayerState, MetadataView, Spec


class OneByOne(Backend):
    """Attention with RoPE and sliding windows, one request at a time."""

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        if not isinstance(spec, AttentionSpec):
            return [f"it has no {spec.kind} layers"]
        return [f"it has no {name}" for name in ("soft_cap", "sinks", "alibi") if getattr(spec, name)]

    def plan(self, spec: AttentionSpec, batch: ForwardBatch, into: None = None) -> tuple[ForwardBatch, MetadataView]:
        return batch, MetadataView.of(spec, batch)

    def run(
        self, spec: AttentionSpec, inputs: AttentionInputs, state: LayerState, plan: tuple[ForwardBatch, MetadataView]
    ) -> torch.Tensor:
        (q, k, v, _), (batch, view) = inputs, plan
        if spec.rotary:
            q, k = spec.rotary.apply(q, batch.positions), spec.rotary.apply(k, batch.positions)
        places = view.slot_mapping // batch.table.page_size, view.slot_mapping % batch.table.page_size
        state["keys"][places], state["values"][places] = k, v

        outputs, requests = [], q.split(view.q_seq_lens_host.tolist())
        for query, pages, length in zip(requests, view.block_table, view.kv_seq_lens_host_values, strict=True):
            keys, values = (state[name][pages].flatten(0, 1)[:length].transpose(0, 1) for name in ("keys", "values"))
            visible = torch.ones(len(query), length, dtype=torch.bool, device=q.device).tril(length - len(query))
            visible = visible.triu(length - len(query) - spec.window + 1) if spec.window else visible
            out = F.scaled_dot_product_attention(
                query.transpose(0, 1), keys, values, visible, scale=spec.scale, enable_gqa=True
            )
            outputs.append(out.transpose(0, 1))
        return torch.cat(outputs)
