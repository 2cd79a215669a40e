"""Work that reaches every kernel, in the published sizes of heads and states. Nothing is computed: see `cards.py`."""

from functools import partial

import numpy as np
import torch

import modeling
from modeling.attention.backends import triton as backend
from modeling.attention.backends.double_sparsity.channels import key
from modeling.devices.cpu import Cpu
from modeling.engine.step import StepPlan
from modeling.hip.inputs import Cache
from modeling.hip.kernels import attention, pruning
from modeling.hip.offload import Bank
from modeling.kernels.reference.lora import LoRAWeights, TokenAdapters
from modeling.kernels.reference.quantisation import Scheme
from modeling.kernels.reference.rounding import Rounding
from modeling.kernels.reference.sampling import SETTINGS

SMALL = {"vocab_size": 4096, "hidden_size": 512, "num_hidden_layers": 1, "max_position_embeddings": 8192}
SMALL |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
LLAMA = {"model_type": "llama", "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
LLAMA |= {"head_dim": 128}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
DEEPSEEK = EXPERTS | {"n_routed_experts": 16, "q_lora_rank": 256}
V3 = DEEPSEEK | {"model_type": "deepseek_v3", "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 2, "intermediate_size": 256, "num_local_experts": 8}
OLMO = {"intermediate_size": 1024, "num_attention_heads": 4}
GLM5 = DEEPSEEK | {"model_type": "glm5_next_text", "intermediate_size": 1024, "layer_types": ["full_attention"]}
STEPS = ((1, 1), (4, 4), (16, 16), (48, 48), (300, 2))
"""Tokens and requests."""
NO_E4M3 = ("sm80", "sm86")


class Compiling(Cpu):
    kernels = "triton"
    step_tokens = None


def model(config, target, steps=STEPS, context=0, verifying=(), **options):
    if options.get("kv_cache_dtype") == "fp8_e4m3" and target in NO_E4M3:
        options["kv_cache_dtype"] = "fp8_e5m2"
    backend.why_no_triton = lambda *_: []
    Scheme.held_on = lambda scheme, _: scheme.for_hopper() if target == "sm90" else scheme
    options = {"dtype": "bfloat16", "attention": "triton", "max_cache_tokens": 8192} | options
    with modeling.from_config(SMALL | config, device="compiling", **options) as lm, torch.inference_mode():
        engine = lm._engine
        for tokens, requests in steps:
            requests = min(requests, engine.layout.requests)
            zeros, counts = np.zeros(requests, np.int64), (tokens + np.arange(requests)) // requests
            plan = StepPlan(zeros, zeros, zeros + context, counts, requests * (tokens == requests), np.arange(requests))
            engine.runner.dummy_run(plan, engine.scheduler.running)
            engine.runner._tokens.put_sampled(torch.tensor([0]), torch.zeros(1, dtype=torch.int32))
        for requests in verifying:
            zeros = np.zeros(requests, np.int64)
            plan = StepPlan(zeros, zeros, zeros + context, zeros + 8, requests, np.arange(requests), verify_width=8)
            engine.runner.dummy_run(plan._replace(drafts=np.zeros((requests, 7), np.int32)), engine.scheduler.running)


def sparse(name, settings, target, **config):
    """A whole request, since only one that has a prompt decodes sparsely."""
    backend.why_no_triton = lambda *_: []
    attention.has_large_tiles = pruning.has_large_tiles = lambda _: target in ("sm90", "sm100")
    Bank.admit, Cache.slots = lambda *_: None, lambda *_: torch.zeros(1)  # They index by what was never computed.
    options = {"attention": name, "attention_options": settings | {"kernels": "triton"}, "max_cache_tokens": 8192}
    with modeling.from_config(SMALL | LLAMA | config, device="compiling", dtype="bfloat16", **options) as lm:
        lm._engine.runner.sampler.draw = lambda scores, *_: scores.new_zeros(len(scores), dtype=torch.int32)
        lm.complete([[1] * 2000], max_new_tokens=2)


def portable_gemm(target):
    """Other GPUs reach it with any packed weight."""
    if target == "sm90":
        model(LLAMA, target, steps=[(48, 48)], dtype="float32", quantize="int8")


def single_kernels(target):
    from modeling.kernels.reference.activation import Activation
    from modeling.kernels.triton import elementwise, linear, logits, lora, rescoring, rope_tables, rounding, sampling
    from modeling.kernels.triton.attention.decode_work import plan_decode
    from modeling.kernels.triton.attention.open_blocks import open_blocks

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    indices = empty(8, dtype=torch.int32)
    open_blocks(empty(8, 64, 8, 128), empty(8, 64, dtype=torch.int32), indices, indices, 64)
    linear.linear(empty(8192, 4096), empty(28672, 4096), activation=Activation("silu", gated=True))
    lora.add_lora(empty(1, 4096), empty(1, 4096), LoRAWeights(empty(16, 4096), empty(4096, 16), None, None))
    for tokens, rank, mixed in ((8, 16, False), (8, 256, False), (8, 256, True), (600, 48, False), (600, 256, True)):
        change = LoRAWeights(empty(rank, 4096), empty(4096, rank))
        adapters = TokenAdapters(empty(tokens, dtype=torch.int32), empty(4, dtype=torch.int32), 128) if mixed else None
        lora.lora_linear(lambda x: x, empty(tokens, 4096), change, adapters, Activation("silu", gated=True))
    elementwise.soft_cap(empty(2, 262144), 30.0)
    plan_decode(empty(8, dtype=torch.int32), 256, 128, 66)
    rope_tables.rotate_by_tables(empty(2, 32, 128), empty(2, 8, 128), empty(2, 128), empty(2, 128))
    logits.summarise(empty(2, 128256))
    rescoring.rescore(empty(2, 248320), empty(2, 4096), empty(248320, 4096))
    sampling.apply_bitmask(empty(2, 128256), empty(2, 4008, dtype=torch.int32))
    history, rows = empty(4, 128256, dtype=torch.int32), empty(2, dtype=torch.int32)
    sampling.penalise(empty(4, 128256), history, rows, empty(4, 3, dtype=torch.float32), rows[:, None])
    for declared in (
        Rounding("int8", symmetric=False),
        Rounding("e4m3", max_peak=1200.0),
        Rounding("e4m3", group=128, scale_format="power of two"),
        Rounding("e2m1", group=16, scale_format="e4m3", calibrated=((0.5, 0.0), (2.0, 0.0))),
    ):
        rounding.fake_quantise(empty(2, 14336), declared, None, rows)
    sampling.warp(empty(2, 128256), empty(2, len(SETTINGS), dtype=torch.float32), True)


modeling.registry.register_device("compiling", Compiling)
FEW = ((1, 1), (300, 2))
PACKED = (*STEPS[:2], (48, 48), (200, 2), (2100, 1))
CASES = {
    "llama": partial(model, LLAMA, verifying=(1, 4)),
    "float32": partial(model, LLAMA, steps=FEW, dtype="float32"),
    "float32-packed-mla": partial(model, V3, steps=FEW, dtype="float32", quantize="int8"),
    "deterministic": partial(model, LLAMA, steps=FEW, deterministic=True),
    "fp8-cache": partial(model, LLAMA, steps=FEW, kv_cache_dtype="fp8_e4m3"),
    **{name: partial(model, LLAMA, steps=PACKED, quantize=name) for name in ("int8", "fp8", "int4", "nf4")},
    "nvfp4": partial(model, LLAMA | {"quantization_config": {"quant_algo": "NVFP4"}}, steps=PACKED),
    "mxfp4": partial(model, GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}),
    "fp8-block": partial(model, V3 | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}),
    "gemma2": partial(model, {"model_type": "gemma2", "intermediate_size": 1024}),
    "gemma4": partial(
        model,
        {
            "model_type": "gemma4_text",
            "intermediate_size": 1024,
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "vocab_size_per_layer_input": 4096,
        },
    ),
    "qwen3_next": partial(
        model, EXPERTS | {"model_type": "qwen3_next", "num_hidden_layers": 4, "num_experts": 16}, verifying=(1,)
    ),
    "qwen4": partial(
        model,
        EXPERTS
        | {"model_type": "qwen4_exp_text", "num_hidden_layers": 4, "num_experts": 16, "hidden_size": 2048}
        | {"shared_expert_intermediate_size": 256}
        | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048}
        | {"indexer_compress_ratio": 4, "ple_layer_ids": [2], "ngram_vocab_size_base": 1000, "eos_token_id": 0},
        steps=((1, 1), (16, 16), (300, 2)),
        context=4096,
        verifying=(1,),
    ),
    "deepseek_v32": partial(model, V3 | {"model_type": "deepseek_v32"}, context=4096),
    "deepseek_v4": partial(
        model, DEEPSEEK | {"model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128]}
    ),
    "nemotron_h": partial(
        model, {"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "num_hidden_layers": 2}, verifying=(1,)
    ),
    "kimi_linear": partial(
        model, {"model_type": "kimi_linear", "intermediate_size": 1024, "layer_types": ["linear_attention"]}
    ),
    "olmo_hybrid": partial(model, {"model_type": "olmo_hybrid", "num_hidden_layers": 2} | OLMO, steps=STEPS[-1:]),
    "glm5_next": partial(model, GLM5, steps=(STEPS[0], STEPS[-1]), context=4096),
    "double_sparsity": partial(
        sparse, "double_sparsity", {"channels": {key(0, "qk"): [[*range(128)]] * 8}, "threshold": 16}
    ),
    "hip": partial(sparse, "hip_attention", {}),
    "hip-offload": partial(sparse, "hip_attention", {"offload": 4096, "extend_context": True}),
    "eviction": partial(sparse, "eviction", {"budget": 512}, num_hidden_layers=3, model_type="qwen3"),
    "single": single_kernels,
    "portable-gemm": portable_gemm,
    "lfm2": partial(
        model,
        {
            "model_type": "lfm2",
            "intermediate_size": 1024,
            "num_hidden_layers": 2,
            "layer_types": ["conv", "full_attention"],
        },
        steps=FEW,
    ),
}
