"""Judges a config: whether its model code is right when a step's tokens, of many requests, run as one row.

That holds if tokens meet only in attention calls that an `AttentionSpec` describes, and positions come from outside.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modeling.attention import AttentionSpec
from modeling.errors import ModelingError
from modeling.fallback import stand_ins
from modeling.fallback.interface import PROBE, RUN, Call, Handler, MaskRule, attending, select
from modeling.fallback.network import Halves, build, with_buffers
from modeling.layers.rotary import context_length

TOKENS = 12
TOLERANCE = 2e-4
_LONGEST_RULE = 1 << 18
_WIDEST_HIDDEN, _WIDEST_LAYER, _BUFFER_VALUES = 1 << 16, 1 << 21, 1 << 28
_NO_INTERFACE = "it does not call transformers' attention interface"
_UNDERSTOOD = {"scaling", "softcap", "s_aux", "sliding_window", "dropout", "is_causal"}
_PASSED_THROUGH = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}


class Refusal(ModelingError):
    """Why the fallback cannot run a model, as a clause."""


class Findings(NamedTuple):
    specs: list[AttentionSpec]
    """One for each attention call, in order. A layer may make several."""
    body: str
    """The path of the module that returns the last hidden state."""
    output: type
    context: int


@dataclass(frozen=True)
class _ByContent:
    content: str
    config: Any = field(compare=False)


def probe(config: Any) -> Findings:
    """A config that has passed is not probed again."""
    return _probe(_ByContent(config.to_json_string(use_diff=False), config))


@lru_cache(maxsize=16)
def _probe(key: _ByContent) -> Findings:
    try:
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            return _Probe(key.config).run()
    except Refusal:
        raise
    except ImportError as error:
        raise Refusal(f"it needs another package ({' '.join(str(error).split()):.200})") from error
    except Exception as error:  # Model code that needs a real mask or cache fails in many ways.
        if MaskRule.__name__ in str(error):
            raise Refusal("it reads its attention mask") from error
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise Refusal(f"its code fails without transformers' own masks and cache ({cause:.200})") from error


def _check_size(config: Any) -> None:
    """The probes hold a model's computed buffers and a few tokens' activations, before anyone knows that it fits."""
    network = build(config, torch.float32)
    if (width := network.get_input_embeddings().weight.shape[-1]) > _WIDEST_HIDDEN:
        raise Refusal(f"its hidden size of {width:,} is above the limit of {_WIDEST_HIDDEN:,}")
    linears = (module for module in network.modules() if isinstance(module, nn.Linear))
    if (width := max((max(module.weight.shape) for module in linears), default=0)) > _WIDEST_LAYER:
        raise Refusal(f"it has a layer of {width:,} channels, above the limit of {_WIDEST_LAYER:,}")
    if (size := sum(buffer.numel() for buffer in network.buffers())) > _BUFFER_VALUES:
        raise Refusal(f"its buffers hold {size:,} values, above the limit of {_BUFFER_VALUES:,}")


class _Probe:
    def __init__(self, config: Any) -> None:
        _check_size(config)
        self.network = with_buffers(config, torch.float32, experts_implementation="eager")
        self.text = config.get_text_config()
        # A multimodal wrapper's masks also describe image blocks, which ties them to the length of the input.
        self.decoder = self.network if self.text is config else self.network.get_decoder()
        rows = min(len(self.network.get_input_embeddings().weight), 128)
        self.ids = torch.randint(rows, (TOKENS,), generator=torch.Generator().manual_seed(0))
        self.positions = torch.arange(TOKENS)

    def run(self) -> Findings:
        if getattr(self.network, "_is_stateful", False):  # Where a release has no such mark, the probes tell.
            raise Refusal("it keeps a recurrent or compressed state")
        if getattr(self.text, "attn_temperature_tuning", False):  # It starts too far in for a probe to see.
            raise Refusal("attn_temperature_tuning counts positions by itself")
        if getattr(self.text, "recurrent_kv_cache_mode", None) == "last_loop":  # It shows only with a cache.
            raise Refusal("with recurrent_kv_cache_mode='last_loop', a loop reads the KV cache of another")
        if not self.decoder._can_set_attn_implementation():
            raise Refusal(_NO_INTERFACE)
        declared = _declared_context(self.text)
        stand_ins.fill(self.network, seed=0)
        with stand_ins.CheapProducts():
            specs, (body, output) = self._specs(declared), self._body()
            halves = Halves(self.network, body, output)
            if not self._holds(partial(self._is_tokenwise, halves, TOKENS)):
                raise Refusal("it mixes tokens outside attention, or counts positions by itself")
            if not self._holds(partial(self._equals_eager, halves, specs)):
                raise Refusal("its own attention or positions give other logits than ours")
            for context in (declared, *_trained_lengths(self.text)):
                if context <= declared and self._holds(partial(self._is_tokenwise, halves, context)):
                    return Findings(specs, body, output, context)
        raise Refusal("its RoPE depends on the longest request of a step")

    def _holds(self, check: Callable[[], bool]) -> bool:
        """Rounding may change a near tie between experts. A fault shows with other weights too."""
        if check():
            return True
        stand_ins.fill(self.network, seed=1)
        return check()

    def _whole(self, attention: str) -> Tensor:
        select(self.network, attention)
        return self.network(input_ids=self.ids[None], use_cache=False).logits[0]

    def _specs(self, context: int) -> list[AttentionSpec]:
        specs, window = list[AttentionSpec](), cache(partial(_window, context=context))

        def record(call: Call) -> Tensor:
            if not isinstance(call.mask, MaskRule):
                raise Refusal("it builds its attention masks by itself")
            specs.append(_spec(call, window(call.mask)))
            return _within_tokens(call)

        select(self.network, PROBE)
        with attending(record):
            self.decoder(input_ids=self.ids[None], use_cache=False)
        if not specs:
            raise Refusal(_NO_INTERFACE)
        return specs

    def _body(self) -> tuple[str, type]:
        """The last module to return a last hidden state, and the class of its output."""
        bodies: list[tuple[str, type]] = []

        def note(path: str, module: nn.Module, inputs: Any, output: Any) -> None:
            if path and getattr(output, "last_hidden_state", None) is not None:
                bodies.append((path, type(output)))

        with ExitStack() as hooks, attending(_within_tokens):
            for path, module in self.network.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(note, path)))
            self._whole(RUN)
        return bodies[-1]

    def _flat_logits(self, halves: Halves, handler: Handler, ids: Tensor, positions: Tensor) -> Tensor:
        """The logits when the tokens run as one row, with `handler` in place of attention."""
        select(self.network, RUN)
        with attending(handler):
            return halves.logits(halves.hidden(ids, positions))

    def _is_tokenwise(self, halves: Halves, context: int) -> bool:
        """Whether tokens keep their logits when reordered and put beside a distant one, with attention within each."""
        subset = torch.tensor([7, 2, 11, 0, 5, 6, 9])
        batched = self._flat_logits(halves, _within_tokens, self.ids, self.positions)
        ids, positions = torch.cat([self.ids[:1], self.ids[subset]]), torch.cat([torch.tensor([context - 1]), subset])
        return _close(self._flat_logits(halves, _within_tokens, ids, positions)[1:], batched[subset])

    def _equals_eager(self, halves: Halves, specs: list[AttentionSpec]) -> bool:
        remaining = iter(specs)
        logits = self._flat_logits(halves, lambda call: _by_spec(next(remaining), call), self.ids, self.positions)
        return next(remaining, None) is None and _close(logits, self._whole("eager"))


def _declared_context(config: Any) -> int:
    if getattr(config, "max_position_embeddings", None):
        return context_length(config)
    if not (length := getattr(config, "max_target_positions", None)):
        raise Refusal("its config names no context length")
    return length


def _trained_lengths(config: Any) -> list[int]:
    """The lengths past which dynamic and LongRoPE scaling choose their frequencies by a step's largest position."""
    settings = getattr(config, "rope_parameters", None) or {}
    kinds = [settings, *(rope for rope in settings.values() if isinstance(rope, dict))]
    return sorted({length for rope in kinds if (length := rope.get("original_max_position_embeddings"))}, reverse=True)


def _window(rule: MaskRule, context: int) -> int | None:
    length = 2 * rule.size + 3 if rule.size else min(context, _LONGEST_RULE)
    queries = torch.tensor([0, 1, length // 2 - 1, length // 2, length // 2 + 1, length - 2, length - 1])[:, None]
    # In a very wide window, the keys are those around its edges and a spread of the others.
    edges = (torch.cat([queries, queries - (rule.size or 0)]) + torch.arange(-2, 3)).flatten().clamp(0, length - 1)
    keys, zero = torch.cat([torch.arange(0, length, -(-length // _LONGEST_RULE)), edges]), torch.tensor(0)
    expected = (keys <= queries) & (keys > queries - (rule.size or length))
    if not (rule.allows(zero, zero, queries, keys) == expected).all():
        raise Refusal("its attention is neither causal nor a sliding window")
    return rule.size


def _spec(call: Call, window: int | None) -> AttentionSpec:
    keywords = {key: value for key, value in call.keywords.items() if value is not None and value is not False}
    if unknown := sorted(
        key for key in keywords.keys() - _UNDERSTOOD - _PASSED_THROUGH if not key.startswith("output_")
    ):
        raise Refusal(f"its attention takes {unknown[0]}, which ours does not")
    if not len(call.q) == len(call.k) == TOKENS:
        raise Refusal("its attention has other queries or keys than one for each token")
    (_, heads, size), (_, kv_heads, value_size) = call.q.shape, call.v.shape
    scale, cap = float(keywords.get("scaling", 0)), keywords.get("softcap")
    return AttentionSpec(heads, kv_heads, size, value_size, scale, window, cap, sinks="s_aux" in keywords)


def _for_each_head(call: Call) -> tuple[Tensor, Tensor]:
    repeats = call.q.shape[1] // call.k.shape[1]
    return call.k.repeat_interleave(repeats, 1), call.v.repeat_interleave(repeats, 1)


def _within_tokens(call: Call) -> Tensor:
    k, v = _for_each_head(call)
    return v + stand_ins.fold(call.q + k, v.shape[-1]).tanh()


def _by_spec(spec: AttentionSpec, call: Call) -> Tensor:
    k, v = _for_each_head(call)
    scores = torch.einsum("qhd,khd->hqk", call.q, k) * spec.scale
    scores = spec.soft_cap * (scores / spec.soft_cap).tanh() if spec.soft_cap else scores
    back = torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)
    scores = scores.masked_fill((back < 0) | (back >= (spec.window or TOKENS)), -torch.inf)
    if spec.sinks:
        scores = torch.cat([scores, call.keywords["s_aux"].view(-1, 1, 1).expand(-1, TOKENS, 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :TOKENS], v).contiguous()


def _close(actual: Tensor, expected: Tensor) -> bool:
    """Whether the error is small beside how much the tokens differ from each other, which a common bias would hide."""
    return bool((actual - expected).norm() <= TOLERANCE * (expected - expected.mean(0)).norm())
