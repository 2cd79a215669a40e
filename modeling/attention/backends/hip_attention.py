"""The `hip_attention` backend, which connects `modeling.hip` to the backend contract."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch

from modeling import checks, hip
from modeling.attention import AttentionInputs, AttentionSpec, ForwardBatch, LayerState, Plan, RotarySpec, Spec
from modeling.attention.backends.approximate import Approximate, CacheWrite
from modeling.attention.plan import copied, rebound
from modeling.attention.state import Fixed, PerRequest, StatePart
from modeling.errors import ModelingError
from modeling.hip.config import MOST_TOKENS, parse_stages
from modeling.kernels.reference.rotary import cos_sin

BANK_TOKENS = 1 << 15
EXTENDED_TOKENS = 1 << 22


class HipPlan(Plan):
    write: CacheWrite = copied()
    pages: torch.Tensor = copied()
    prompts: torch.Tensor = rebound()
    generated: torch.Tensor = copied()
    dense: Any = copied()
    """The exact backend's plan, if there are dense layers."""


def _tokens(name: str, value: object, default: int) -> int:
    """The number of tokens that an option asks for. It is False for 0, True for `default`, or a number."""
    tokens = default * value if isinstance(value, bool) else checks.integer(f"{name}, unless True or False,", value, 1)
    return int(checks.number(name, tokens, most=MOST_TOKENS))


def _tables(rotary: RotarySpec, size: int, positions: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The cosines, sines and partner channels of `hip.RopeTables`."""
    frequencies, channel = torch.tensor(rotary.frequencies), torch.arange(rotary.width)
    rope = cos_sin(torch.arange(positions), frequencies, rotary.mscale, rotary.adjacent, rotary.offset)
    cos, sin, partner = torch.ones(positions, size), torch.zeros(positions, size), torch.arange(size)
    rotated = slice(rotary.offset, rotary.offset + rotary.width)
    cos[:, rotated], sin[:, rotated] = rope.cos[:, 0], rope.sin[:, 0]
    partner[rotated] = rotary.offset + (channel ^ 1 if rotary.adjacent else channel.roll(rotary.width // 2))
    return cos, sin, partner


class HipAttention(Approximate):
    """Hierarchically pruned attention (HiP), in prefill and in decode."""

    exact_options: ClassVar[Mapping[str, Any]] = {
        "sink_tokens": 3,
        "window": 5,
        "stages": [{"chunk": 8, "keep": 256}, {"chunk": 2, "keep": 128}],
    }
    exact_tokens = 136

    def __init__(
        self,
        sink_tokens: int = hip.Config.sink_tokens,
        window: int = hip.Config.window,
        stages: Sequence[Mapping[str, int]] | None = None,
        dense_layers: int = 0,
        offload: bool | int = False,
        extend_context: bool | int = False,
        kernels: str = "auto",
    ) -> None:
        super().__init__(kernels)
        try:
            self.config = hip.Config(sink_tokens, window, hip.Config.stages if stages is None else parse_stages(stages))
        except ValueError as error:
            raise ModelingError(f"Bad attention_options for hip_attention: {error}") from error
        self._dense_layers = checks.integer("dense_layers", dense_layers, least=0)
        self._bank_tokens = _tokens("offload", offload, BANK_TOKENS)
        self._extended = _tokens("extend_context", extend_context, EXTENDED_TOKENS)
        self._rope_tables: dict[Spec, hip.RopeTables] = {}
        if self._extended and self._dense_layers:
            raise ModelingError("extend_context needs dense_layers=0: a dense layer cannot pass the trained length.")

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        if self._extended and isinstance(spec, AttentionSpec) and not spec.rotary:
            return ["extend_context needs rotary positions"]
        return super().unsupported(spec, device, dtype)

    def _unsupported(self, spec: AttentionSpec, device: torch.device) -> list[str]:
        reaches_host = device.type == "cpu" or (device.type == "cuda" and self._triton)
        limits = {
            "offload needs the Triton kernels on a CUDA device": self._bank_tokens and not reaches_host,
            f"the score scale {spec.scale} is negative": spec.scale < 0,
        }
        return [reason for reason, holds in limits.items() if holds]

    def context_length(self, spec: Spec, trained: int) -> int:
        trained = super().context_length(spec, trained)
        if self._extended and self.approximates(spec) and self.config.most_attended > trained:
            raise ModelingError(
                f"With extend_context a query takes up to {self.config.most_attended:,} positions, but the model has "
                f"{trained:,}. Lower sink_tokens, window or the last stage's keep."
            )
        return self._extended or trained

    def page_size(self, spec: Spec) -> int:
        return hip.BLOCK if self.approximates(spec) else 1

    def extra_state(self, spec: Any) -> tuple[StatePart, ...]:
        if not self.approximates(spec):
            return ()
        masks = StatePart("masks", self.config.mask_offsets[-1:], PerRequest(False), torch.int32)
        rows = self._bank_tokens
        bank = (
            *(StatePart(f"bank_{part.name}", (rows, 1, *part.shape), Fixed()) for part in spec.state()),
            StatePart("bank_table", (), dtype=torch.int32),
            StatePart("bank_owners", (rows + 1,), Fixed(), torch.int32),
            StatePart("bank_used", (rows + 1,), Fixed(), torch.int32),
            StatePart("bank_counts", (3,), Fixed(), torch.int64),
        )
        return (masks, *bank) if rows else (masks,)

    def state(self, spec: Spec) -> tuple[StatePart, ...]:
        on_host = bool(self._bank_tokens) and self.approximates(spec)
        return (*(replace(part, on_host=on_host) for part in spec.state()), *self.extra_state(spec))

    def prepare(self, specs: Sequence[Any], device: torch.device, dtype: torch.dtype) -> None:
        super().prepare(specs, device, dtype)
        if self._dense_layers > len(specs):
            raise ModelingError(f"dense_layers is {self._dense_layers}, but the model has {len(specs)} layers.")
        for spec in set(filter(self.approximates, specs)) if self._extended else ():
            cos, sin, partner = _tables(spec.rotary, spec.head_dim, self.config.most_attended)
            self._rope_tables[spec] = hip.RopeTables(cos.to(device, dtype), sin.to(device, dtype), partner.to(device))

    def _plan(self, spec: AttentionSpec, batch: ForwardBatch, into: HipPlan | None) -> HipPlan:
        table, steps = batch.table, batch.decode_steps()
        blocks = hip.plan_blocks(
            self.config, batch.q_lens_host, batch.kv_lens_host, table.starts_host, batch.rows_host, steps
        )
        dense = self._exact.plan(spec, batch, into and into.dense) if self._dense_layers else None
        return HipPlan(CacheWrite(batch.positions, table.slots), table.pages, *blocks, dense).place(batch.device, into)

    def _run(self, spec: AttentionSpec, inputs: AttentionInputs, state: LayerState, plan: HipPlan) -> torch.Tensor:
        if state.layer < self._dense_layers:
            return self._exact.run(spec, inputs, state, plan.dense)
        q = self._write(inputs, state, plan.write, None if self._extended else spec.rotary)
        bank = None
        if self._bank_tokens:
            bank = hip.Bank(*(state[f"bank_{name}"] for name in hip.Bank._fields))
            bank = bank._replace(table=bank.table.view(-1))
            bank.forget(plan.write.slots)
        scoring = hip.Scoring(
            spec.scale, spec.soft_cap, self._slopes(spec, q.device), inputs.sinks, self._rope_tables.get(spec)
        )
        cache, blocks = hip.Cache(state["keys"], state["values"], plan.pages), hip.Blocks(plan.prompts, plan.generated)
        return hip.attend(q, cache, blocks, state["masks"], self.config, scoring, bank, self._triton)
