"""KV eviction: exact attention over the tokens that each KV head has kept, and the choice of those tokens."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from modeling import checks
from modeling.arrays import upload
from modeling.attention import AttentionSpec, Capture, ForwardBatch, LayerState, PerRequest, Plan, Spec, StatePart
from modeling.attention.backend import Compaction
from modeling.attention.backends.approximate import Approximate
from modeling.attention.backends.cpu import CpuBackend
from modeling.attention.backends.eviction.policies import Policy, PolicyFunction
from modeling.attention.backends.reference import TorchBackend
from modeling.attention.backends.reference.dense import plan_rope
from modeling.attention.plan import copied, rebound
from modeling.attention.specs.dense import UnnormedInputs
from modeling.attention.state import BestTokens
from modeling.errors import ModelingError
from modeling.kernels.reference.attention import store
from modeling.kernels.reference.rotary import CosSin, apply_rope

SCRATCH_ELEMENTS = {"cpu": 1 << 21, "accelerator": 1 << 26}
"""Layers and requests are compacted together, as far as their keys or their attention weights have so many elements."""


class EvictionPlan(Plan):
    dense: Any = copied()
    query_slots: Tensor | None = copied()
    """Where each new query goes among its row's newest. Those that are not among them go to the padding row."""
    cos_sin: CosSin | None = rebound()
    """For those queries, where torch stores them."""


class Eviction(Approximate):
    """Each KV head keeps the `budget` tokens that `policy` scores best, and the pages of the others are freed."""

    exact_options: ClassVar[Mapping[str, Any]] = {"budget": 16384}
    exact_tokens = 16384

    def __init__(
        self,
        policy: str | PolicyFunction = "snapkv",
        budget: int = 2048,
        policy_options: Mapping[str, Any] = MappingProxyType({}),
        kernels: str = "auto",
    ) -> None:
        super().__init__(kernels)
        self._budget = int(checks.number("budget", checks.integer("budget", budget, least=1), most=1 << 30))
        self._policy = Policy(policy, policy_options, self._budget)
        if kernels == "auto":
            self._backends[False] = CpuBackend()

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        if self._backends[False].unsupported(spec, device, dtype):  # Then all layers do without the CPU's kernels.
            self._backends[False] = TorchBackend()
        return super().unsupported(spec, device, dtype)

    def _unsupported(self, spec: AttentionSpec, device: torch.device) -> list[str]:
        return ["ALiBi needs each key's distance, which a compacted cache does not show"] * bool(spec.alibi)

    def state(self, spec: Any) -> tuple[StatePart, ...]:
        if not self.approximates(spec):
            return self._exact.state(spec)
        parts = (*spec.state(), StatePart("positions", (spec.kv_heads, 1), dtype=torch.int32))
        queries = StatePart("queries", (self._policy.window, spec.heads, spec.head_dim), PerRequest(recurrent=False))
        kept = tuple(replace(part, lifetime=BestTokens(self._budget)) for part in parts)
        return (*kept, queries) if self._policy.window else kept

    def capture(self, spec: Spec) -> Capture:
        return self._exact.capture(spec) if self._triton else Capture.NEVER

    def fuses_qk_norm(self, spec: Spec) -> bool:
        stores_in_torch = self._policy.window and not self._triton
        return not stores_in_torch and self._exact.fuses_qk_norm(spec)

    def prepare(self, specs: Sequence[Any], device: torch.device, dtype: torch.dtype) -> None:
        super().prepare(specs, device, dtype)
        self._ops = importlib.import_module(
            f"modeling.kernels.{'triton.sparse' if self._triton else 'reference'}.eviction"
        )
        for spec in set(filter(self.approximates, specs)):
            self._try_policy(spec, device, dtype)

    def _try_policy(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> None:
        """So that a mistake in it is reported at load, and not when some request first passes the budget."""
        shape, window = (2, spec.kv_heads, min(self._budget, 4096 + self._policy.window) + 1), self._policy.window
        sizes: dict[str, tuple[int, ...]] = {"keys": (*shape, spec.head_dim), "values": (*shape, spec.value_dim)}
        sizes["queries"] = (*shape[:2], spec.heads // spec.kv_heads, window, spec.head_dim)
        tensors = {name: torch.ones(size, dtype=dtype, device=device) for name, size in sizes.items()}
        tensors["positions"] = torch.arange(shape[2], dtype=torch.int32, device=device).repeat(*shape[:2], 1)
        try:
            self._best(spec, tensors)
        except ModelingError:
            raise
        except Exception as error:  # The user's function may raise anything.
            raise ModelingError(f"The policy {self._policy.name} failed on a trial: {error!r}") from error

    def _plan(self, spec: AttentionSpec, batch: ForwardBatch, into: EvictionPlan | None) -> EvictionPlan:
        if batch.table.evicted_host is None and batch.kv_lens_host.max() > self._budget:
            raise ModelingError(
                f"A request has passed the budget of {self._budget} tokens, but its engine does not compact the KV "
                "cache. Load the model with from_pretrained to use attention='eviction'."
            )
        query_slots, cos_sin = None, None
        if window := self._policy.window:
            q_lens, ends, positions = batch.q_lens_host, batch.kv_lens_host, batch.positions_host()
            rows = batch.rows_host.repeat(q_lens) * (positions >= ends.repeat(q_lens) - window)
            query_slots = torch.from_numpy(rows * window + positions % window)
            cos_sin = None if self._triton else plan_rope(spec.rotary, batch, self)
        dense = self._exact.plan(spec, batch, into and into.dense)
        return EvictionPlan(dense, query_slots, cos_sin).place(batch.device, into)

    def _run(self, spec: AttentionSpec, inputs: Any, state: LayerState, plan: EvictionPlan) -> Tensor:
        if plan.query_slots is not None:
            self._store_queries(spec, inputs, state["queries"], plan.query_slots, plan)
        return self._exact.run(spec, inputs, state, plan.dense)

    def _store_queries(
        self, spec: AttentionSpec, inputs: Any, queries: Tensor, slots: Tensor, plan: EvictionPlan
    ) -> None:
        if self._triton and spec.rotary:
            from modeling.attention.backends.triton.dense import rotary_of
            from modeling.kernels.triton.attention import rotary as fused

            rope = rotary_of(spec, plan.dense)
            assert rope
            norm = inputs.norm if isinstance(inputs, UnnormedInputs) else None
            fused.apply_rope(inputs.q, plan.dense.positions, rope, norm, (queries, slots))
        else:
            store(queries, slots, apply_rope(inputs.q, plan.cos_sin) if plan.cos_sin else inputs.q)

    def compact(self, spec: AttentionSpec, states: Sequence[LayerState], compaction: Compaction) -> None:
        requests, held = compaction.slots.shape
        widest = max(spec.kv_heads * spec.head_dim, spec.heads * self._policy.window)
        is_cpu = states[0]["keys"].is_cpu
        together = max(SCRATCH_ELEMENTS["cpu" if is_cpu else "accelerator"] // (held * widest), 1)
        num_requests, num_layers = max(together // len(states), 1), min(together, len(states))
        for first in range(0, requests, num_requests):
            chosen = Compaction(*(column[first : first + num_requests] for column in compaction))
            for layer in range(0, len(states), num_layers):
                self._compact(spec, states, range(layer, min(layer + num_layers, len(states))), chosen)

    def _compact(
        self, spec: AttentionSpec, states: Sequence[LayerState], layers: range, compaction: Compaction
    ) -> None:
        budget, window, device = self._budget, self._policy.window, states[0]["keys"].device
        rows, slots_host, lengths = compaction
        held = slots_host.shape[1]
        # A position is stored only by a compaction. The tokens that have come since are still in their places.
        in_place = lengths[:, None] + np.arange(-held, 0)
        in_place[lengths > held, :budget] = -1
        query_slots = rows[:, None] * window + (lengths[:, None] + np.arange(window)) % max(window, 1)
        packed = upload(np.concatenate([slots_host, in_place, query_slots], 1).astype(np.int32), device)
        slots, new_positions, newest = packed.split([held, held, window], 1)

        caches = {name: tuple(state[name] for state in states) for name in states[0].parts}
        tensors = {
            name: self._ops.gather_heads(caches[name], layers, slots) for name in ("keys", "values", "positions")
        }
        new_positions = new_positions.repeat(len(layers), 1)[:, None]
        tensors["positions"] = torch.where(new_positions < 0, tensors["positions"][..., 0], new_positions)
        if window:
            queries = self._ops.gather_heads(caches["queries"], layers, newest)
            tensors["queries"] = queries.unflatten(1, (spec.kv_heads, -1))
        kept = self._best(spec, tensors)
        tensors["positions"] = tensors["positions"][..., None]
        for name in ("keys", "values", "positions"):
            self._ops.scatter_heads(caches[name], layers, slots[:, -budget:], tensors[name], kept)

    def _best(self, spec: AttentionSpec, tensors: Mapping[str, Tensor]) -> Tensor:
        """[B, KV heads, budget]: the indices of the tokens to keep, rising. Of two equal scores the older one wins."""
        keys, given = tensors["keys"], dict(tensors)
        if "attention" in self._policy.tensors:
            given["attention"] = _attention_weights(spec, tensors["queries"], keys, tensors["positions"])
        for name in {"keys", "values", "positions"} & set(self._policy.tensors):
            given[name] = tensors[name].clone()  # It may work in place, and these go back to the KV cache.
        scores = self._policy(given, (keys.shape[0], keys.shape[1], keys.shape[2]))
        return scores.argsort(dim=-1, descending=True, stable=True)[..., : self._budget].sort().values


def _attention_weights(spec: AttentionSpec, queries: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
    """[B, KV heads, group, window, N], for the queries of the newest `window` tokens."""
    window, rows, columns = queries.shape[3], queries.flatten(0, 1).flatten(1, 2), keys.flatten(0, 1).mT
    if keys.is_cuda and keys.itemsize == 2:
        scores = torch.bmm(rows, columns, out_dtype=torch.float32)
    else:
        scores = rows.float() @ columns.float()
    scores = scores.view(*queries.shape[:4], -1).mul_(spec.scale)
    if spec.soft_cap:
        scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
    ages = (positions[..., -1:] - positions[..., -window:])[:, :, None, None]
    is_later = ages < torch.arange(window - 1, -1, -1, device=keys.device)[:, None]
    scores[..., -window:].masked_fill_(is_later, -torch.inf)
    return scores.softmax(-1)
