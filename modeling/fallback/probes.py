"""Judges a config: whether its model code is right when a step's tokens, of many requests, run as one row.

That holds if tokens meet only in attention calls that an `AttentionSpec` describes, and positions come from outside.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modeling.attention import AttentionSpec
from modeling.fallback import sides, stand_ins
from modeling.fallback.errors import Refusal, refusing
from modeling.fallback.image_probes import ImageFindings, ImageProbe, takes_images
from modeling.fallback.interface import PROBE, RUN, Call, Handler, MaskRule, attending, select
from modeling.fallback.network import Halves, build, model_class, with_buffers
from modeling.fallback.probe_attention import by_specs, close, within_tokens
from modeling.layers.model import is_classifier
from modeling.layers.rotary import context_length

TOKENS = 12
_LONGEST_RULE = 1 << 18
_WIDEST_HIDDEN, _WIDEST_LAYER, _BUFFER_VALUES = 1 << 16, 1 << 21, 1 << 28
_NO_INTERFACE = "it does not call transformers' attention interface"
_UNDERSTOOD = {"scaling", "softcap", "s_aux", "sliding_window", "dropout", "is_causal"}
_PASSED_THROUGH = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}


class Findings(NamedTuple):
    specs: list[AttentionSpec]
    """One for each attention call, in order. A layer may make several."""
    body: str
    """The path of the module that returns the last hidden state."""
    output: type
    context: int
    callers: list[str]
    """For each spec, the path of the module that makes the call."""
    tower: tuple[str, ...] = ()
    """The paths of the modules and parameters that text never reaches."""
    images: ImageFindings | None = None
    """None unless it is an image-text model."""


@dataclass(frozen=True)
class _ByContent:
    content: str
    config: Any = field(compare=False)


def probe(config: Any) -> Findings:
    """A config that has passed is not probed again."""
    return _probe(_ByContent(config.to_json_string(use_diff=False), config))


@lru_cache(maxsize=16)
def _probe(key: _ByContent) -> Findings:
    with refusing("without transformers' own masks and cache"), torch.device("cpu"), torch.no_grad():
        _check_kind(key.config)
        with torch.autocast("cpu", enabled=False):
            return _Probe(key.config).run()


def _check_kind(config: Any) -> None:
    if "Classification" in str(config.architectures) and not is_classifier(config):
        raise Refusal("it classifies something else than whole sequences")
    if type(config) not in (auto := model_class(config))._model_mapping:
        raise Refusal(f"{auto.__name__} does not load it")
    if config.is_encoder_decoder:
        raise Refusal("it has an encoder")
    if config.model_type.endswith("_assistant"):
        raise Refusal("it drafts for another model, whose KV cache it reads")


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
        self.classifies = is_classifier(config)
        self.pad = next((pad for part in (config, self.text) if (pad := _pad_of(part)) is not None), None)

    def run(self) -> Findings:
        if getattr(self.network, "_is_stateful", False):  # Where a release has no such mark, the probes tell.
            raise Refusal("it keeps a recurrent or compressed state")
        if getattr(self.text, "attn_temperature_tuning", False):  # It starts too far in for a probe to see.
            raise Refusal("attn_temperature_tuning counts positions by itself")
        if getattr(self.text, "recurrent_kv_cache_mode", None) == "last_loop":  # It shows only with a cache.
            raise Refusal("with recurrent_kv_cache_mode='last_loop', a loop reads the KV cache of another")
        if not self.decoder._can_set_attn_implementation():
            raise Refusal(_NO_INTERFACE)
        _check_inputs(self.network)
        if self.classifies and not _has_plain_score(self.network):
            raise Refusal("its classification head is not one linear layer without a bias, named score")
        declared = _declared_context(self.text)
        stand_ins.fill(self.network, seed=0)
        with stand_ins.CheapProducts():
            (specs, callers), (body, output) = self._specs(declared or _LONGEST_RULE), self._body()
            halves = Halves(self.network, body, output)
            if not self._holds(partial(self._is_tokenwise, halves, TOKENS)):
                raise Refusal("it mixes tokens outside attention, or counts positions by itself")
            if not self._holds(partial(self._equals_eager, halves, specs)):
                raise Refusal("its own attention or positions give other logits than ours")
            if not declared:
                raise Refusal("its config names no context length")
            for context in (declared, *_trained_lengths(self.text)):
                if context <= declared and self._holds(partial(self._is_tokenwise, halves, context)):
                    findings = Findings(specs, body, output, context, callers)
                    return self._with_images(findings, halves) if takes_images(self.network) else findings
        raise Refusal("its RoPE depends on the longest request of a step")

    def _with_images(self, findings: Findings, halves: Halves) -> Findings:
        """Whatever keeps images out, the text still runs."""
        tower, specs = sides.tower_paths(self.network), findings.specs
        try:
            with refusing("on stand-ins for its tower's features"):
                images, specs = ImageProbe(halves, specs, tower, self.ids).run(self._holds)
        except Refusal as reason:
            images = ImageFindings(refusal=_without_frames(reason))
        try:
            with refusing("without its tower"):
                sides.remove_tower(self.network, tower)
                self._flat_logits(halves, within_tokens, self.ids, self.positions)
        except Refusal as reason:
            return findings._replace(images=ImageFindings(refusal=images.refusal or _without_frames(reason)))
        return findings._replace(specs=specs, tower=tower, images=images)

    def _holds(self, check: Callable[[], bool]) -> bool:
        """Rounding may change a near tie between experts. A fault shows with other weights too."""
        if check():
            return True
        stand_ins.fill(self.network, seed=1)
        return check()

    def _whole(self, attention: str, ids: Tensor) -> Tensor:
        select(self.network, attention)
        return self.network(input_ids=ids[None], use_cache=False).logits[0]

    def _specs(self, context: int) -> tuple[list[AttentionSpec], list[str]]:
        specs, window = list[AttentionSpec](), cache(partial(_window, context=context))
        callers, paths = list[str](), {module: path for path, module in self.network.named_modules()}

        def record(call: Call) -> Tensor:
            if not isinstance(call.mask, MaskRule):
                raise Refusal("it builds its attention masks by itself")
            specs.append(_spec(call, window(call.mask)))
            callers.append(paths[call.module])
            return within_tokens(call)

        select(self.network, PROBE)
        with attending(record):
            self.decoder(input_ids=self.ids[None], use_cache=False)
        if not specs:
            raise Refusal(_NO_INTERFACE)
        return specs, callers

    def _body(self) -> tuple[str, type]:
        """The last module to return a last hidden state, and the class of its output."""
        bodies: list[tuple[str, type]] = []

        def note(path: str, module: nn.Module, inputs: Any, output: Any) -> None:
            if path and getattr(output, "last_hidden_state", None) is not None:
                bodies.append((path, type(output)))

        with ExitStack() as hooks, attending(within_tokens):
            for path, module in self.network.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(note, path)))
            self._whole(RUN, self.ids)
        return bodies[-1]

    def _flat_logits(self, halves: Halves, handler: Handler, ids: Tensor, positions: Tensor) -> Tensor:
        """The logits when the tokens run as one row, with `handler` in place of attention."""
        select(self.network, RUN)
        with attending(handler):
            return halves.logits(halves.hidden(ids, positions))

    def _is_tokenwise(self, halves: Halves, context: int) -> bool:
        """Whether tokens keep their logits when reordered and put beside a distant one, with attention within each."""
        subset = torch.tensor([7, 2, 11, 0, 5, 6, 9])
        batched = self._flat_logits(halves, within_tokens, self.ids, self.positions)
        ids, positions = torch.cat([self.ids[:1], self.ids[subset]]), torch.cat([torch.tensor([context - 1]), subset])
        return close(self._flat_logits(halves, within_tokens, ids, positions)[1:], batched[subset])

    def _equals_eager(self, halves: Halves, specs: list[AttentionSpec]) -> bool:
        calls, attend = list[None](), by_specs(specs)

        def counted(call: Call) -> Tensor:
            calls.append(None)
            return attend(call)

        logits = self._flat_logits(halves, counted, self.ids, self.positions)
        if len(calls) != len(specs):
            return False
        if not self.classifies:
            return close(logits, self._whole("eager", self.ids))
        # A classifier must pool the last token that is not padding.
        padding = torch.tensor([] if self.pad is None else [self.pad], dtype=torch.long)
        lasts = [last for last in range(1, TOKENS, 2) if self.ids[last] != self.pad]
        pooled = [self._whole("eager", torch.cat([self.ids[: last + 1], padding])) for last in lasts]
        return close(logits[lasts], torch.stack(pooled))


def _without_frames(reason: Refusal) -> Refusal:
    """A copy that can be kept, since it does not hold on to the probed network."""
    return type(reason)(*reason.args)


def _check_inputs(network: Any) -> None:
    parameters = inspect.signature(network.forward).parameters
    required = {name for name, p in parameters.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD}
    if required - {"input_ids"} or "perceiver_embeddings" in parameters:
        raise Refusal("it cannot run on text alone")
    if not is_classifier(network.config) and not network.can_generate():
        raise Refusal("it does not generate text")
    if "self_conditioning_logits" in parameters:
        raise Refusal("it generates by diffusion")


def _pad_of(config: Any) -> int | None:
    return getattr(config, "pad_token_id", None)


def _has_plain_score(network: Any) -> bool:
    outside = [name for name, _ in network.named_parameters() if not name.startswith(f"{network.base_model_prefix}.")]
    return outside == ["score.weight"]


def _declared_context(config: Any) -> int | None:
    if getattr(config, "max_position_embeddings", None):
        return context_length(config)
    return getattr(config, "max_target_positions", None)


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
