"""The FP8 cache, against transformers with a cache that rounds what it is given."""

import pytest
import torch
from transformers import DynamicCache

import modeling
from modeling import ModelingError
from modeling.attention import AttentionInputs, AttentionSpec, ForwardBatch, LayerState
from modeling.attention.backends.reference import TorchBackend
from modeling.attention.backends.triton import TritonBackend
from modeling.attention.layer import stateful_layers
from modeling.attention.spec import RotarySpec
from modeling.attention.specs.latent import LatentInputs, LatentSpec
from modeling.options.loading import CACHE_DTYPES
from tests.support import stateful
from tests.support.families import make
from tests.support.setups import DEVICE, GPU, GPU_FLOAT32, TORCH, load, needs_interpreter
from tests.support.tiny import tokens

FP8 = ["fp8_e4m3", "fp8_e5m2"]
SIZES = [128, 64, 80, 256] if GPU else [32, 38]
ROTARY = RotarySpec(tuple(0.8**i for i in range(32 if GPU else 4)))


class RoundingCache(DynamicCache):
    def __init__(self, dtype):
        super().__init__()
        self.rounded = lambda values: values.to(dtype).float()

    def update(self, keys, values, *args, **kwargs):
        return super().update(self.rounded(keys), self.rounded(values), *args, **kwargs)


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("name", FP8)
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
def test_the_result_is_that_of_rounded_keys_and_values(family, name, setup, tmp_path):
    """A value within float32's error of a tie may round the other way, so the bound is a share of rounding's effect."""
    tiny, prompt = make(family, tmp_path), tokens(24, 1)
    with torch.no_grad():
        wanted = tiny.oracle(torch.tensor([prompt]), past_key_values=RoundingCache(CACHE_DTYPES[name])).logits[0]
    with load(tiny.folder, setup, kv_cache_dtype=name, chunk_tokens=7) as lm:
        found = lm(torch.tensor([prompt])).logits[0].cpu()
        assert {part.itemsize for layer in stateful_layers(lm.model) for part in layer.state.parts.values()} == {1}
    assert (found - wanted).norm() <= 0.25 * (tiny.logits(prompt) - wanted).norm()


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.float32, id="interpreted", marks=needs_interpreter),
        pytest.param(torch.float16, id="interpreted-float16", marks=needs_interpreter),
        pytest.param(torch.bfloat16, id="gpu-bfloat16", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("name", FP8)
@pytest.mark.parametrize(("kind", "size"), [*(("dense", size) for size in SIZES), ("latent", SIZES[0])])
def test_triton_agrees_with_torch(kind, size, name, dtype):
    (rank, length), stored = (512, 200) if GPU else (32, 20), CACHE_DTYPES[name]
    spec = AttentionSpec(8, 2, size, rotary=ROTARY, cache_dtype=stored)
    if kind == "latent":
        spec = LatentSpec(8, rank, size, size, ROTARY, 0.1, cache_dtype=stored)
    others = 40 if GPU else 1  # The GPU has another tile for many requests.
    calls = [([length] + [3] * others,) * 2, ([1] * (1 + others), [length + 1] + [4] * others)]
    calls += [([1, 1], [length + 2, 5]), ([1], [length + 3])]
    pages, outputs = torch.randperm((1 + others) * (length + 4), device=DEVICE).view(1 + others, -1), []
    for backend, computed in ((TritonBackend(), dtype), (TorchBackend(), torch.float32)):
        assert not backend.unsupported(spec, DEVICE, computed)
        backend.prepare([spec], DEVICE, computed)
        parts = {p.name: torch.full((pages.numel(), 1, *p.shape), torch.nan, device=DEVICE) for p in spec.state()}
        state, steps = LayerState(0, {key: part.to(stored) for key, part in parts.items()}), []
        torch.manual_seed(0)
        for new, lengths in calls:
            count, batch = sum(new), ForwardBatch.from_block_table(pages[: len(new)], new, lengths, 1)
            shapes = [(count, 8, size), (count, 2, size), (count, 2, size)]
            if kind == "latent":
                shapes = [(count, 8, spec.head_dim), (count, rank), (count, ROTARY.width), (8, 2 * size, rank)]
            inputs = [torch.randn(shape, device=DEVICE).to(dtype).to(computed) for shape in shapes]
            inputs = LatentInputs(*inputs[:3], inputs[3] / 32) if kind == "latent" else AttentionInputs(*inputs)
            steps.append(backend.run(spec, inputs, state, backend.plan(spec, batch)).float())
        outputs.append(steps)
    for found, wanted in zip(*outputs, strict=True):
        assert (found - wanted).norm() <= (1e-4 if dtype == torch.float32 else 1e-2) * wanted.norm()


@pytest.mark.parametrize(("name", "largest"), [("fp8_e4m3", 448), ("fp8_e5m2", 57344)])
def test_large_values_saturate(name, largest, llama):
    with load(llama.folder, kv_cache_dtype=name) as lm:
        lm.update_weights({"model.layers.0.self_attn.v_proj.weight": 1e6 * torch.randn(32, 64)})
        assert lm(torch.tensor([tokens(9, 1)])).logits.isfinite().all()
        assert next(iter(stateful_layers(lm.model))).state["values"].float().nan_to_num().abs().max() == largest


def test_recurrent_state_keeps_its_dtype_and_other_kinds_are_refused():
    def start(family):
        config = {"model_type": family, **stateful.CONFIGS[family]}
        return modeling.from_config(config, device="cpu", max_cache_tokens=256, kv_cache_dtype="fp8_e4m3")

    with start("qwen3_5_text") as lm:
        sizes = {
            (layer.spec.kind, p.itemsize) for layer in stateful_layers(lm.model) for p in layer.state.parts.values()
        }
    assert sizes == {("dense", 1), ("recurrent", 4)}
    for family, kind in (("deepseek_v32", "indexed"), ("deepseek_v4", "compressed")):
        with pytest.raises(ModelingError, match=f"kv_cache_dtype .* '{kind}'"):
            start(family)
