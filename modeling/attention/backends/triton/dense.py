"""Dense attention (MHA and GQA) on the Triton kernels."""

import torch
from torch import Tensor

from modeling.attention import AttentionInputs, AttentionSpec, Backend, Capture, ForwardBatch, LayerState, Plan
from modeling.attention.backends import longrope
from modeling.attention.backends.triton.work import Work, plan_unsplit_work, plan_work
from modeling.attention.plan import copied, matched
from modeling.attention.specs.dense import UnnormedInputs
from modeling.kernels.triton.attention import paged
from modeling.kernels.triton.attention.prefill import attend_many
from modeling.kernels.triton.attention.rotary import Rotary, apply_rope, apply_rope_and_store
from modeling.kernels.triton.launch import gpu_info

MAX_HEAD_DIM = 512
MAX_GROUP = 128
MAX_WIDE_GROUP = 32
"""The most query heads on a KV head, for heads of more than 256 channels."""
VERIFY_ROWS = 32
"""The tokens of a verification share a read of the keys, up to so many query heads in all."""
MAX_FUSED_REQUESTS = 16
"""Up to so many decoding requests, the attention kernel also applies RoPE and writes the KV cache."""


def has_e4m3(device: torch.device) -> bool:
    return device.type != "cuda" or not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= (8, 9)


class DensePlan(Plan):
    positions: Tensor = copied()
    slots: Tensor = copied()
    pages: Tensor = copied()
    work: Work = copied()
    frequencies: Tensor | None = copied()
    long: Tensor | None = copied()
    rope_positions: Tensor | None = copied()
    axes: Tensor | None = copied()
    slopes: Tensor | None = copied()
    tiles: tuple[paged.Tile, paged.Tile] = matched()
    """The tiles of the prefill kernel and of the decode kernel."""
    one_kernel: bool = matched()
    """The decode kernel also applies RoPE and writes the KV cache."""


def rotary_of(spec: AttentionSpec, plan: DensePlan) -> Rotary | None:
    if spec.rotary is None or plan.frequencies is None:
        return None
    rotary = spec.rotary
    return Rotary(plan.frequencies, rotary.mscale, rotary.adjacent, rotary.offset, plan.long, plan.axes)


def _rope_positions(plan: DensePlan) -> Tensor:
    return plan.positions if plan.rope_positions is None else plan.rope_positions


def _rotates_whole_heads(spec: AttentionSpec) -> bool:
    return spec.rotary is not None and spec.rotary.width == spec.head_dim


def _decodes_in_one_kernel(spec: AttentionSpec, batch: ForwardBatch) -> bool:
    """Whether `paged.attend` can take the step's `NewTokens`, and that is faster."""
    few = batch.decode and len(batch.q_lens_host) <= MAX_FUSED_REQUESTS and batch.shared is None
    plain = not (spec.invariant or spec.cache_dtype or spec.soft_cap or spec.alibi)
    fits = spec.head_dim == spec.value_dim in (32, 64, 128) and spec.heads <= 16 * spec.kv_heads
    return few and plain and fits and _rotates_whole_heads(spec)


class Dense(Backend[AttentionSpec]):
    def __init__(self) -> None:
        self._dtype = torch.float32

    def unsupported(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        size, group = max(spec.head_dim, spec.value_dim), spec.heads // spec.kv_heads
        max_group = MAX_WIDE_GROUP if size > 256 else MAX_GROUP
        limits = {
            f"heads of size {size} exceed {MAX_HEAD_DIM}": size > MAX_HEAD_DIM,
            f"{group} query heads on a KV head exceed {max_group}": group > max_group,
            f"the score scale {spec.scale} is negative": spec.scale < 0,
            "this GPU has no e4m3 instructions": spec.cache_dtype == torch.float8_e4m3fn and not has_e4m3(device),
        }
        return [reason for reason, holds in limits.items() if holds]

    def unsupported_images(self, spec: AttentionSpec) -> list[str]:
        return []

    def capture(self, spec: AttentionSpec) -> Capture:
        return Capture.ALWAYS

    def follows_positions(self, spec: AttentionSpec) -> bool:
        return not spec.invariant

    def fuses_qk_norm(self, spec: AttentionSpec) -> bool:
        return _rotates_whole_heads(spec)

    def prepare(self, specs: object, device: torch.device, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def context_length(self, spec: AttentionSpec, trained: int) -> int:
        return longrope.context_length(spec, trained)

    def plan(self, spec: AttentionSpec, batch: ForwardBatch, into: DensePlan | None = None) -> DensePlan:
        table, device, group = batch.table_for(spec.lifetime), batch.device, spec.heads // spec.kv_heads
        size = max(spec.head_dim, spec.value_dim)
        blocks = batch.images.blocks_host if spec.bidirectional else None
        rotary, long = spec.rotary, longrope.long_tokens(spec.rotary, batch)
        axes = rotary.axes if rotary and batch.images.rope_positions is not None else None
        one_kernel = long is None and not axes and _decodes_in_one_kernel(spec, batch)
        if spec.invariant:
            prefill_tile = decode_tile = paged.invariant_tile(group, size, self._dtype, device)
            work = plan_unsplit_work(batch, table, spec.window, prefill_tile.rows // group, blocks)
        elif into is not None and into.work.still_fits(batch, table):
            work, (prefill_tile, decode_tile) = into.work, into.tiles
        else:
            requests = len(batch.q_lens_host)
            prefill_tile = paged.choose_tile(group, size, self._dtype, device, False, requests)
            rows = max(min(group * (len(batch.positions) // requests), VERIFY_ROWS), group) if batch.verify else group
            decode_tile = paged.choose_tile(rows, size, self._dtype, device, True, requests)
            if spec.cache_dtype:
                decode_tile = paged.fp8_tile(decode_tile, size, self._dtype, device, requests)
            elif one_kernel and self._dtype.itemsize == 2 and gpu_info(device).hopper:
                decode_tile = paged.new_tokens_tile(requests)
            slots = max(gpu_info(device).sms * decode_tile.resident // spec.kv_heads, 1)
            prefill_tokens, verify_tokens = prefill_tile.rows // group, decode_tile.rows // group
            work = plan_work(batch, table, spec.window, prefill_tokens, slots, not spec.alibi, blocks, verify_tokens)
        frequencies = self.constant(rotary.frequencies + (rotary.long_frequencies or ()), device) if rotary else None
        return DensePlan(
            positions=batch.positions,
            slots=table.slots,
            pages=table.pages,
            work=work,
            frequencies=frequencies,
            long=None if long is None else torch.from_numpy(long).int(),
            rope_positions=batch.images.rope_positions if axes else None,
            axes=self.constant(axes, device) if axes else None,
            slopes=self.constant(spec.alibi, device) if spec.alibi else None,
            tiles=(prefill_tile, decode_tile),
            one_kernel=one_kernel,
        ).place(device, into)

    def run(
        self, spec: AttentionSpec, inputs: AttentionInputs | UnnormedInputs, state: LayerState, plan: DensePlan
    ) -> Tensor:
        (q, k, v, sinks), norm = inputs[:4], inputs.norm if isinstance(inputs, UnnormedInputs) else None
        rotary, keys, values = rotary_of(spec, plan), state["keys"], state["values"]
        if plan.one_kernel and rotary and keys.dtype == values.dtype == q.dtype:
            return self.attend(spec, q, state, plan, sinks, paged.NewTokens(k, v, plan.slots, rotary, norm))
        return self.attend(spec, self.store(spec, inputs, state, plan), state, plan, sinks)

    def store(
        self, spec: AttentionSpec, inputs: AttentionInputs | UnnormedInputs, state: LayerState, plan: DensePlan
    ) -> Tensor:
        """Write the rotated keys and the values to the KV cache. Returns the rotated queries."""
        cache, norm = (state["keys"], state["values"]), inputs.norm if isinstance(inputs, UnnormedInputs) else None
        return apply_rope_and_store(*inputs[:3], *cache, _rope_positions(plan), plan.slots, rotary_of(spec, plan), norm)

    def rotate(self, spec: AttentionSpec, q: Tensor, plan: DensePlan) -> Tensor:
        return q if (rotary := rotary_of(spec, plan)) is None else apply_rope(q, _rope_positions(plan), rotary)

    def attend(
        self,
        spec: AttentionSpec,
        q: Tensor,
        state: LayerState,
        plan: DensePlan,
        sinks: Tensor | None = None,
        new: paged.NewTokens | None = None,
        block: paged.BlockMask | None = None,
    ) -> Tensor:
        """Attention of rotated queries over keys that are already stored, or with `new` of a whole decode step."""
        out = q.new_empty(q.shape[0], spec.heads, spec.value_dim)
        scoring = paged.Scoring(spec.scale, spec.window, spec.soft_cap, plan.slopes, sinks, block)
        prefill, decode, shared, spans = plan.work.lists()
        prefill_tile, decode_tile = plan.tiles
        partials = paged.new_partials(spans, plan.work.partial_rows, spec.heads, spec.value_dim)
        keys, values = state["keys"], state["values"]
        tensors, beside = (q, keys, values, out), False
        for items in filter(len, (prefill, shared)):
            beside = attend_many(*tensors, items, plan.pages, scoring, prefill_tile, partials)
        if len(decode):
            paged.attend(*tensors, decode, plan.pages, scoring, decode_tile, partials, plan.positions, new, beside)
        if len(spans):
            paged.merge(out, partials, sinks)
        return out
