"""Run a checkpoint here and in transformers, and name the first layer that departs."""

import argparse
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers
from packaging.version import Version
from torch import Tensor, nn

import modeling
from modeling import ModelingError, checks
from modeling.cli.flags import add_load_flags, load_options
from modeling.cli.printing import print_json
from modeling.layers import CausalLM
from modeling.layers.gated_residual import Streams
from modeling.layers.mlp import geglu_activation
from modeling.loading.config import for_transformers
from modeling.loading.model_config import ModelConfig
from modeling.loading.weight_files import is_adapter
from modeling.lora.base import model_or_adapter
from modeling.models import dbrx
from modeling.options.loading import LoadOptions

HALF_FACTOR = 1.5
"""In 16 bits, the error may be this many times that of transformers in the same dtype."""
TAIL = 16
"""The number of tokens that follow a cache hit, and the number that are then decoded."""
MAX_DEFAULT_TOKENS = 10_000
"""transformers' eager attention takes memory by the square of the length, so more must be asked for."""
_GROUP_KEYS = {"bamba": "mamba_n_groups", "granitemoehybrid": "mamba_n_groups", "mamba2": "n_groups"}
_WINDOW_KEYS = ("sliding_window", "sliding_window_size", "window_size", "attention_chunk_size")
_TOP_K_KEYS = ("index_topk", "indexer_budget")


class Trace(NamedTuple):
    """The [tokens, channels] activations of each stage of a model, at some positions of the input."""

    positions: Tensor
    stages: dict[str, Tensor]

    def between(self, start: int, stop: int) -> "Trace":
        kept = (self.positions >= start) & (self.positions < stop)
        return Trace(self.positions[kept], {name: values[kept] for name, values in self.stages.items()})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    parser.add_argument("--tokens", type=int, help="the length of the input (default 64, or past the widest window)")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="the relative error allowed (default 1e-4)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_load_flags(parser)


@contextmanager
def _watched(model: nn.Module, count: int) -> Iterator[dict[str, list[Tensor]]]:
    """Collects, step by step, what enters the first of the model's `count` layers and what leaves each."""
    layers = next((m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == count), None)
    if layers is None:
        raise ModelingError(f"{type(model).__name__} has no list of {count} layers to compare.")
    seen: dict[str, list[Tensor]] = defaultdict(list)

    def keep(name: str, value: Any) -> None:
        state = value.clone() if isinstance(value, Streams) else value[0] if isinstance(value, tuple) else value
        seen[name].append(state.to("cpu", torch.float32, copy=True).flatten())

    with ExitStack() as hooks, torch.no_grad():
        hooks.enter_context(layers[0].register_forward_pre_hook(lambda _, inputs: keep("embedding", inputs)))
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_hook(lambda _, __, out, i=index: keep(f"layer {i}", out)))
        yield seen


def _trace(model: nn.Module, count: int, call: Callable[[], Tensor]) -> Trace:
    """The trace of a call that returns the logits of the whole input."""
    with _watched(model, count) as seen:
        logits = call()[0].to("cpu", torch.float32)
    stages = {name: torch.cat(steps).view(len(logits), -1) for name, steps in seen.items()}
    return Trace(torch.arange(len(logits)), stages | {"logits": logits})


def _trace_generation(lm: Any, prompt: list[int], count: int) -> tuple[list[int], Trace]:
    """The prompt with `count` sampled tokens, and the trace of the positions that the KV cache did not supply."""
    positions: list[int] = []

    def every_token(model: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return inputs[0], replace(inputs[1], only_last_read=False)

    def after_step(model: Any, inputs: tuple[Any, ...], hidden: Tensor) -> None:
        positions.extend(inputs[1].positions.tolist())
        seen["logits"].append(model.logits(hidden).to("cpu", torch.float32))

    with (
        _watched(lm.model, lm.model.config.num_hidden_layers) as seen,
        lm.model.register_forward_pre_hook(every_token),
        lm.model.register_forward_hook(after_step),
    ):
        (output,) = lm.complete([prompt], max_new_tokens=count, temperature=1.0, seed=0, ignore_eos=True)
    ids = prompt + output.token_ids
    rows = {position: row for row, position in enumerate(positions) if position < len(ids) - 1}  # not rejected drafts
    stages = {name: torch.cat(steps).view(len(positions), -1)[list(rows.values())] for name, steps in seen.items()}
    return ids, Trace(torch.tensor(list(rows)), stages)


def _in_steps(lm: Any, ids: list[int], tail: int) -> tuple[list[int], dict[str, Trace]]:
    """Prefill in chunks, go on from the cached prefix, and decode. The last `tail` ids become the decoded ones."""
    cached, prompt = len(ids) - 2 * tail, len(ids) - tail
    passes = {"chunked prefill": _trace_generation(lm, ids[:cached], 1)[1]}
    ids, trace = _trace_generation(lm, ids[:prompt], tail)
    if trace.positions.min() > 0:
        passes["cache hit"] = trace.between(0, prompt)
    return ids, passes | {"decoding": trace.between(prompt, len(ids))}


def _windows(model: CausalLM) -> set[int]:
    """The model's window sizes. They come from the config too, since the specs lack one that the family left out."""
    sizes = [getattr(model.config, key, None) for key in (*_WINDOW_KEYS, *_TOP_K_KEYS)]
    sizes += [spec.traits.window for spec in model.specs]
    return {size for size in sizes if isinstance(size, int) and 0 < size < model.context_length}


def _default_count(model: CausalLM) -> int:
    """Enough to go well past each window, and to leave a whole page in the prefix cache."""
    reaches = [*_windows(model), *(spec.page_size for spec in model.specs)]
    reaches += model.longrope_thresholds(model.context_length)
    counts = [reach + max(TAIL, reach // 8) + 2 * TAIL for reach in reaches]
    return min(max([64, *(count for count in counts if count <= MAX_DEFAULT_TOKENS)]), model.context_length)


def _correct(oracle_config: Any, config: Any) -> list[str]:
    """Where transformers is known to differ from the publisher's code, mend its config or at least say so."""
    kind = config.model_type
    if kind == "dbrx" and oracle_config.rope_parameters != dbrx.rotary_parameters(config):
        oracle_config.rope_parameters = dbrx.rotary_parameters(config)
        return ["transformers was given attn_config.rope_theta, which it would ignore."]
    if kind == "gemma" and oracle_config.hidden_act != geglu_activation(config):
        oracle_config.hidden_act = geglu_activation(config)
        return [f"transformers was given the activation {oracle_config.hidden_act}, with which Gemma was trained."]
    old = Version(transformers.__version__) < Version("5.27")
    groups = _GROUP_KEYS.get(kind)
    ignored = {
        "the groups of the gated norm": old and groups and getattr(config, groups) > 1,
        "time_step_limit": old and kind == "nemotron_h",
        "norm_topk_prob": kind == "deepseek_v2" and config.norm_topk_prob,
        "attn_logit_softcapping": kind == "gemma3_text" and config.attn_logit_softcapping,
    }
    return [f"transformers ignores {key}, so a difference is expected." for key, is_set in ignored.items() if is_set]


def _error(found: Tensor, exact: Tensor) -> float:
    """The RMS error relative to each token's size, since a few tokens are thousands of times larger than the others."""
    relative = (found - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)
    return float(relative.square().mean().sqrt())


def _compare(found: Trace, exact: Trace, baseline: Trace, tolerance: float) -> list[dict[str, Any]]:
    """Each stage's error and its bound. `baseline` is transformers in our dtype: its error on all tokens counts too."""
    stages, rows = [], found.positions
    for name, values in exact.stages.items():
        error = _error(found.stages[name], values[rows])
        baseline_values = baseline.stages[name]
        noise = (
            0
            if baseline is exact
            else max(_error(baseline_values, values), _error(baseline_values[rows], values[rows]))
        )
        bound = max(tolerance, HALF_FACTOR * noise)
        stages.append({"name": name, "error": error if math.isfinite(error) else None, "bound": bound})
    return stages


def _first_departure(stages: list[dict[str, Any]]) -> dict[str, Any] | None:
    return next((stage for stage in stages if stage["error"] is None or stage["error"] > stage["bound"]), None)


def verify(name: str, count: int | None, tolerance: float, load_keywords: dict[str, Any]) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING

    from modeling.fallback.network import auto_class

    options = LoadOptions(**load_keywords)
    source = model_or_adapter(name, options)
    dtype = options.dtype or torch.float32
    if load_keywords.get("graphs"):
        raise ModelingError("verify reads each layer's output, so it cannot run with --graphs.")
    if is_adapter(source):
        raise ModelingError(f"{source} is an adapter. verify compares whole checkpoints.")
    raw = source.json("config.json")
    empty = ModelConfig(raw, str(source)).build(options)
    config, raw = empty.config, for_transformers(raw)
    if raw.get("model_type") not in CONFIG_MAPPING or config.model_type not in CONFIG_MAPPING:
        raise ModelingError(f"transformers has no code for {config.model_type} models, so there is nothing to compare.")
    count, layers = count or _default_count(empty), empty.config.num_hidden_layers
    if count > empty.context_length:
        raise ModelingError(f"--tokens is {count}, more than the model's context length of {empty.context_length}.")

    print(f"Running {source} here, on {count} tokens.", file=sys.stderr)
    load_keywords = {"max_cache_tokens": 2 * count + 256, **load_keywords, "graphs": False, "dtype": dtype}
    tokens = torch.randint(empty.vocab_size, (count,), generator=torch.Generator().manual_seed(0)).tolist()
    # With LongRoPE, the shortest pass must lie on the same side of the trained length as the whole input.
    capacity = [(count - length - 1) // 2 for length in empty.longrope_thresholds(count)]
    tail = min(TAIL, count // 4, *capacity)
    passes = dict[str, Trace]()
    if tail > 1:
        chunk = min((count - 2 * tail) // 3 + 1, load_keywords.get("chunk_tokens") or count)
        chunked: dict[str, Any] = {**load_keywords, "chunk_tokens": chunk}
        with modeling.from_pretrained(name, **chunked) as lm:
            tokens, passes = _in_steps(lm, tokens, tail)
    with modeling.from_pretrained(name, **load_keywords) as lm:
        ids, device = torch.tensor([tokens]), lm.device
        found = _trace(lm.model, layers, lambda: lm(ids).logits)

    oracle_config = CONFIG_MAPPING[raw["model_type"]].from_dict(raw)
    notes = _correct(oracle_config, config)
    notes += [f"Not checked: {kind}." for kind in ("chunked prefill", "cache hit", "decoding") if kind not in passes]
    notes += [f"Not checked: the window of {size}. Raise --tokens." for size in _windows(empty) if size >= count]
    auto = auto_class(oracle_config)

    def in_transformers(dtype: torch.dtype) -> Trace:
        print(f"Running it in transformers, in {dtype}.", file=sys.stderr)
        settings = {"dtype": dtype, "device_map": device, "attn_implementation": "eager", "trust_remote_code": False}
        try:
            oracle = auto.from_pretrained(source.folder, config=oracle_config, use_kernels=False, **settings).eval()
            return _trace(oracle.get_decoder(), layers, lambda: oracle(ids.to(device), use_cache=False).logits)
        except Exception as error:  # transformers and the packages that it needs fail in many ways
            raise ModelingError(f"transformers cannot run {source}: {error}") from error

    exact = in_transformers(torch.float32)
    baseline = exact if dtype == torch.float32 else in_transformers(dtype)
    stages, rows = _compare(found, exact, baseline, tolerance), []
    for kind, trace in passes.items():
        pass_stages = _compare(trace, exact, baseline, tolerance)
        shown = _first_departure(pass_stages) or pass_stages[-1]
        rows.append(shown | {"name": f"{shown['name']} ({kind})"})
    first = (_first_departure(stages + rows) or {}).get("name")
    return {"model": str(source), "stages": stages, "passes": rows, "first_departure": first, "notes": notes}


def run(arguments: argparse.Namespace) -> int:
    count = None if arguments.tokens is None else checks.integer("--tokens", arguments.tokens, least=1)
    found = verify(arguments.model, count, checks.positive("--tolerance", arguments.tolerance), load_options(arguments))
    first = found["first_departure"]
    if arguments.json:
        print_json(found)
    else:
        print(f"{'':<28}{'error':>12}{'bound':>12}")
        for stage in found["stages"] + found["passes"]:
            error = "not finite" if stage["error"] is None else f"{stage['error']:.2e}"
            print(f"{stage['name']:<28}{error:>12}{stage['bound']:>12.2e}")
        print(*found["notes"], f"First to depart: {first}." if first else "Agrees with transformers.", sep="\n")
    return 1 if first else 0
