import copy
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import modeling
from modeling import ModelingError
from modeling.cache.layout import format_bytes
from tests.support.agreement import assert_agrees, assert_close
from tests.support.quantised import FP8_TABLE, configure, with_fp8_table
from tests.support.setups import CPU_BFLOAT16, GPU_BFLOAT16, GPU_FLOAT32, INTERPRETED, QUEUED, TORCH, load, on_gpu
from tests.support.stateful import CONFIGS, FAMILIES, NGRAMS, ONE_OF_EACH_KIND, save_stateful
from tests.support.tiny import Tiny, tokens


@pytest.mark.parametrize("setup", [QUEUED, GPU_FLOAT32])
@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_transformers(stateful, family, setup):
    """One prompt is past 256 tokens, and another decodes from 131 on."""
    assert_agrees(stateful(family), setup, length=263, chunk=67)


@pytest.mark.parametrize("setup", [CPU_BFLOAT16, GPU_BFLOAT16, on_gpu("float16", dtype=torch.float16)])
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_16_bit_error_is_near_that_of_transformers(stateful, family, setup):
    """Rounding flips close choices, in any implementation, so every expert and entry is chosen here."""
    changes = {"qwen3_5_text": {}, "deepseek_v32": {"index_topk": 512, "first_k_dense_replace": 2}}
    changes["qwen4_exp_text"] = {"indexer_budget": 512, "num_experts_per_tok": 4}
    tiny = stateful(family, **changes.get(family, {"index_topk": 128, "num_hash_layers": 3}))
    assert_agrees(tiny, setup, length=263, chunk=67, steps=32)


@pytest.mark.parametrize("setup", [GPU_BFLOAT16])
def test_16_bit_error_with_recurrent_heads_of_the_published_size(stateful, setup):
    tiny = stateful("qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128)
    assert_agrees(tiny, setup, length=263, chunk=67, steps=32)


@pytest.mark.slow
@pytest.mark.parametrize("setup", [INTERPRETED])
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_triton_backend_with_padded_graph_steps(stateful, family, setup):
    tiny, prompts = stateful(family), [tokens(18, 1), tokens(1, 2), tokens(3, 3)]
    with load(tiny.folder, setup, chunk_tokens=13) as lm:
        outputs = lm.complete(prompts, max_new_tokens=4, ignore_eos=True, logprobs=True)
        assert lm._engine.runner.graphs
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_close(torch.tensor(output.logprobs), tiny.logprobs(prompt, output.token_ids))


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_decoding_crosses_group_and_page_boundaries(stateful, family, setup):
    tiny, prompts = stateful(family), [tokens(length, seed=length) for length in (1, 2, 124, 128, 251, 256)]
    with load(tiny.folder, setup, max_cache_tokens=4096) as lm:
        outputs = lm.complete(prompts, max_new_tokens=12, ignore_eos=True, logprobs=True)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_close(torch.tensor(output.logprobs), tiny.logprobs(prompt, output.token_ids))


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("chunk", [pytest.param(1, marks=pytest.mark.slow), 3, 64, 127, 129, 256])
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_chunks_may_be_cut_anywhere(stateful, family, chunk, setup):
    tiny, prompt = stateful(family), tokens(262, seed=chunk)
    with load(tiny.folder, setup, chunk_tokens=chunk) as lm:
        assert_close(lm(torch.tensor([prompt])).logits[0], tiny.logits(prompt))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_text", {"attention_bias": True, "tie_word_embeddings": True, "linear_conv_kernel_dim": 2}),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}),
        ("qwen3_next", {"decoder_sparse_step": 2, "norm_topk_prob": True, "mlp_only_layers": []}),
        ("qwen4_text", {"attention_bias": True, "tie_word_embeddings": True, "indexer_compress_ratio": 1}),
        ("qwen4_moe_text", NGRAMS | {"ple_layer_ids": [1, 2], "ngram_size": 5, "ple_conv_kernel_size": 2}),
        ("qwen4_exp_text", {"indexer_compress_ratio": 3, "indexer_budget": 21, "eos_token_id": [9, 2]}),
        ("deepseek_v4", {"scoring_func": "sigmoid", "mlp_bias": True, "hc_mult": 1, "hc_sinkhorn_iters": 1}),
        ("deepseek_v4", {"compress_ratios": [0, 0, 0], "sliding_window": 128}),
    ],
)
def test_config_options_are_honoured(family, changes, tmp_path):
    tiny, prompt = save_stateful(tmp_path, family, **changes), tokens(150, seed=1)
    with load(tiny.folder, chunk_tokens=70) as lm:
        assert_close(lm(torch.tensor([prompt])).logits[0], tiny.logits(prompt))


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_tied_index_scores_go_to_the_earliest_entry(stateful, family, monkeypatch):
    """With two heads a quarter of the scores are 0. The oracle gets a stable sort in place of its top-k."""
    tiny, prompt = stateful(family, index_n_heads=2), tokens(90, seed=1)
    unstable = tiny.logits(prompt)

    def stable_topk(scores, count, dim):
        return torch.return_types.topk([x[..., :count] for x in scores.sort(dim=dim, descending=True, stable=True)])

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "topk", lambda x, k, dim=-1: stable_topk(x, k, dim))
        exact = tiny.logits(prompt)
    assert (exact - unstable).abs().max() > 0.1
    with load(tiny.folder, chunk_tokens=17) as lm:
        assert_close(lm(torch.tensor([prompt])).logits[0], exact)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_multimodal_checkpoint_loads_as_its_text_part(stateful, family, tmp_path):
    tiny, prompt = stateful(f"{family}_text"), tokens(20, seed=1)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model(family, text_config=tiny.oracle.config.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = tiny.oracle.model, tiny.oracle.lm_head
    whole.save_pretrained(tmp_path)
    with load(tmp_path) as lm:
        assert_close(lm(torch.tensor([prompt])).logits[0], tiny.logits(prompt))


def with_weights(tiny, folder, weights):
    shutil.copy(tiny.folder / "config.json", folder)
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
def test_an_ngram_table_stays_in_host_memory_and_in_fp8(stateful, setup, tmp_path):
    tiny, prompt = stateful("qwen4_exp_text"), tokens(20, seed=1)
    weights, exact = with_fp8_table(load_file(tiny.folder / "model.safetensors")), copy.deepcopy(tiny.oracle)
    table = exact.model.layers[0].ple.ple_embedding.ngram_embedding.weight.data
    table.copy_((table / 0.003).to(torch.float8_e4m3fn).float() * 0.003)
    folder = with_weights(tiny, tmp_path, weights)
    for changes in ({}, {"quantization_config": FP8_TABLE}):
        configure(folder, **changes)
        with load(folder, setup) as lm:
            assert_close(lm(torch.tensor([prompt])).logits[0], Tiny(folder, exact).logits(prompt))
            assert [weight.is_cpu for weight in lm.parameters() if weight.shape == table.shape] == [True]
            assert f"tables in host memory: {format_bytes(table.numel())}" in lm.explain()


def test_ngrams_start_anew_after_the_end_of_a_text(stateful):
    tiny, prompt = stateful("qwen4_exp_text"), [9, 5, 6, 7, 9, 9, 8, 9, 5, 6, 7, 8]
    with load(tiny.folder, chunk_tokens=5) as lm:
        assert_close(lm(torch.tensor([prompt])).logits[0], tiny.logits(prompt))


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
def test_qwen4_with_quantised_weights(stateful, setup):
    tiny, prompt = stateful("qwen4_exp_text", indexer_budget=64), tokens(20, seed=1)
    with load(tiny.folder, setup, quantize="int8") as lm, load(tiny.folder, setup) as plain:
        for name, weight in lm.model.named_parameters():
            plain.model.get_parameter(name).copy_(weight.to(weight.dtype))
        found, exact = (m.complete([prompt], max_new_tokens=4, logprobs=True)[0].logprobs for m in (lm, plain))
        assert "quantised: " in lm.explain() and found == pytest.approx(exact, abs=2e-4)


def test_a_hook_on_a_block_of_qwen4_sees_its_streams(stateful):
    tiny, prompt, seen = stateful("qwen4_exp_text"), tokens(20, seed=1), []
    with load(tiny.folder) as lm:
        for layers, run in ((lm.model.layers, lm), (tiny.oracle.model.layers, tiny.oracle)):
            with layers[1].register_forward_hook(lambda _, __, output: seen.append(output.reshape(20, -1))):
                run(torch.tensor([prompt]))
    assert_close(*seen)


def as_published(weights):
    """DeepSeek's own files have no prefix, other names at the top, and a draft layer."""
    top = {r"^model\.": "", r"^embed_tokens": "embed", r"^hc_head\.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm"}
    for old, new in top.items():
        weights = {re.sub(old, new, name): tensor for name, tensor in weights.items()}
    return weights | {"mtp.0.norm.weight": torch.ones(64)}


@pytest.mark.parametrize("names", ["published", "modules"])
def test_v4_loads_under_each_of_its_sets_of_names(stateful, names, tmp_path):
    tiny, prompt = stateful("deepseek_v4"), tokens(20, seed=1)
    saved = load_file(tiny.folder / "model.safetensors")
    weights = as_published(saved) if names == "published" else tiny.oracle.state_dict()
    assert ("layers.1.attn.indexer.compressor.ape" in weights) == (names == "published")
    with load(with_weights(tiny, tmp_path, weights)) as lm:
        assert_close(lm(torch.tensor([prompt])).logits[0], tiny.logits(prompt))


@pytest.mark.parametrize("expert", [-1, 4])
def test_a_routing_table_with_an_unknown_expert_is_refused(stateful, expert, tmp_path):
    tiny = stateful("deepseek_v4")
    weights = load_file(tiny.folder / "model.safetensors")
    next(table for name, table in weights.items() if name.endswith("tid2eid"))[7, 1] = expert
    with pytest.raises(ModelingError, match=r"tid2eid.*not among the 4"):
        load(with_weights(tiny, tmp_path, weights))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3_5_text", {"linear_num_value_heads": 3}, "2 key heads do not divide 3"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 0}, "convolution"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act"),
        ("deepseek_v32", {"index_topk": 0}, "top_k"),
        ("deepseek_v32", {"index_head_dim": 4}, "8 rotary channels do not fit"),
        ("deepseek_v4", {"index_head_dim": 4}, "8 rotary channels do not fit"),
        ("deepseek_v4", {"sliding_window": 0}, "window"),
        ("deepseek_v4", {"compress_rate_hca": 0}, "ratio"),
        ("deepseek_v4", {"o_groups": 3}, "3 equal groups"),
        ("deepseek_v4", {"hc_sinkhorn_iters": 0}, "Sinkhorn"),
        ("deepseek_v4", {"n_shared_experts": 2}, "n_shared_experts"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(family, changes, cause):
    with pytest.raises(ModelingError, match=cause):
        modeling.from_config({"model_type": family, **CONFIGS[family], **changes}, device="cpu")
