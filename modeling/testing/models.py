"""A tiny model on a backend in the runtime, against the same model on the definitions of its layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from modeling.api.load import from_config
from modeling.arrays import ceil_div
from modeling.attention import AttentionSpec, Backend, ForwardBatch, LayerState, Spec, StatefulLayer
from modeling.attention.hosting import attach_state, smallest_page, state_parts
from modeling.attention.kinds import kind_of
from modeling.attention.specs.variants import DenseWrapperSpec
from modeling.cache.layout import Layout
from modeling.layers import Norm
from modeling.loading.binding import materialise
from modeling.loading.model_config import ModelConfig
from modeling.loading.plan import plan_load
from modeling.options.loading import LoadOptions
from modeling.testing.cases import cases_of, in_float64, map_tensors
from modeling.testing.scenario import Mismatch

FLOAT32_BOUND = 1e-4
ROUNDING_MARGIN = 4
"""In 16 bits, the mean error may be this many times the error that the model has with exact attention."""
NEW_TOKENS = 8


class _Defined(Backend):
    """A backend that runs each layer's float64 definition on one whole sequence, and stores nothing."""

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return []

    def prepare(self, specs: object, device: torch.device, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def plan(self, spec: Spec, batch: ForwardBatch, into: None = None) -> Tensor:
        return batch.positions.long()

    def run(self, spec: Spec, inputs: Any, state: LayerState, plan: Tensor) -> Tensor:
        return cases_of(spec).define(spec, map_tensors(in_float64, inputs), plan).to(self._dtype).contiguous()


def specs_of(config: Mapping[str, Any]) -> list[Spec]:
    return ModelConfig(config).build().specs


def _randomise(model: nn.Module) -> None:
    """Give `model` weights with which attention is far from uniform. Every dtype holds them exactly."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            noise = torch.randn(parameter.shape, generator=generator)
            owner = model.get_submodule(name.rpartition(".")[0])
            neutral = 1 - owner.offset if isinstance(owner, Norm) and name.endswith("weight") else 0
            values = noise * parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else neutral + 0.2 * noise
            parameter.copy_((values * 256).round().bfloat16() / 256)
    for block in model.modules():
        children = dict(block.named_children())
        if "q_norm" in children and isinstance(layer := children.get("attention"), StatefulLayer):
            spec = layer.spec.dense if isinstance(layer.spec, DenseWrapperSpec) else layer.spec
            if isinstance(spec, AttentionSpec) and spec.scale == 1:
                block.get_parameter("q_norm.weight").div_(4)  # Unscaled scores would make each softmax pick one key.


def _defined_logprobs(config: Mapping[str, Any], dtype: torch.dtype, sequences: list[list[int]]) -> Tensor:
    """[sequences * NEW_TOKENS, vocabulary], for each one's last tokens."""
    defined = all(kind_of(spec).cases and cases_of(spec).features for spec in specs_of(config))
    options = LoadOptions(device="cpu", dtype=dtype, attention=_Defined() if defined else "torch")
    model = materialise(plan_load(ModelConfig(config), options))
    _randomise(model)
    rows, size = [], smallest_page(model)
    table = 1 + torch.arange(ceil_div(max(map(len, sequences)), size))[None]
    if not defined:
        layout = Layout((), dtype, size, pages=table.numel(), window_pages=table.numel(), requests=1)
        storage = [
            {p.name: torch.zeros(layout.shape(p), dtype=p.dtype or dtype) for p in parts}
            for parts in state_parts(model)
        ]
        attach_state(model, storage, size)
    for ids in sequences:
        batch = ForwardBatch.from_block_table(table, [len(ids) - 1], [len(ids) - 1], size, rows=[1])
        rows.append(model.logits(model(torch.tensor(ids[:-1]), batch)[-NEW_TOKENS:]))
    return torch.cat(rows).float().log_softmax(-1)


@torch.no_grad()
def check_model(backend: Backend, config: Mapping[str, Any], device: str, dtype: torch.dtype) -> float:
    """Chunked prefill, cache hits and decoding, in CUDA graphs where the device has them. Returns the error."""
    ids = torch.randint(config["vocab_size"], (400,), generator=torch.Generator().manual_seed(0)).tolist()
    rounds = [[ids[:110], ids[:70] + ids[200:220], ids[300:301]], [ids[:100] + ids[310:315], ids[320:340]]]
    with from_config(
        config, attention=backend, device=device, dtype=dtype, max_cache_tokens=4096, chunk_tokens=64
    ) as lm:
        _randomise(lm.model)
        lm.flush_cache()
        options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "top_logprobs": 8}
        results = [pair for prompts in rounds for pair in zip(prompts, lm.complete(prompts, **options), strict=True)]
    sequences = [prompt + out.token_ids for prompt, out in results]
    tops = [top for _, out in results for top in out.top_logprobs or ()]
    tokens = torch.tensor([list(top) for top in tops])
    logprobs = torch.tensor([list(top.values()) for top in tops])

    exact = _defined_logprobs(config, torch.float32, sequences).gather(1, tokens)
    error, bound = float((logprobs - exact).abs().max()), FLOAT32_BOUND
    if dtype != torch.float32:
        rounded = _defined_logprobs(config, dtype, sequences).gather(1, tokens)
        error, bound = float((logprobs - exact).abs().mean()), ROUNDING_MARGIN * float((rounded - exact).abs().mean())
    if not error <= bound:
        raise Mismatch(f"log-probabilities are off by {error:.1e}, with a bound of {bound:.1e}")
    return error
