"""The options and layouts that the one config of each family leaves out."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForImageTextToText

import modeling
from modeling import ModelingError
from modeling.layers import MixtureOfExperts, alibi_slopes
from tests.support.agreement import assert_close
from tests.support.families import CONFIGS, DBRX, GOLDEN, RELATIVES, Golden, like_llama, make, read, write
from tests.support.setups import load
from tests.support.stateful import CONFIGS as STATEFUL
from tests.support.tiny import randomise, save_tiny, tokens

IDS = tokens(40, seed=1)


def logits(folder, ids=IDS):
    with load(folder, chunk_tokens=17) as lm:
        return lm(torch.tensor([ids])).logits[0]


def renamed(weights, *pairs):
    for old, new in pairs:
        weights = {name.replace(old, new): value for name, value in weights.items()}
    return weights


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def golden_config(name):
    return read(GOLDEN / name)[0]


VARIANTS = {
    "mistral, no window": CONFIGS["mistral"] | {"sliding_window": None, "head_dim": 24},
    "qwen2, window unused": CONFIGS["qwen2"] | {"use_sliding_window": False, "tie_word_embeddings": True},
    "qwen3, biases": CONFIGS["qwen3"] | {"attention_bias": True},
    "qwen3_moe, dense layers": CONFIGS["qwen3_moe"]
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False},
    "cohere, plain heads": CONFIGS["cohere"] | {"use_qk_norm": False, "attention_bias": True},
    "dbrx, 2-norm": DBRX
    | {"attn_config": {"kv_n_heads": 1, "clip_qkv": 8.0, "rope_theta": 500.0}}
    | {"ffn_config": DBRX["ffn_config"] | {"moe_normalize_expert_weights": 2.0, "ffn_act_fn": {"name": "gelu"}}},
    "gpt_bigcode, all heads": CONFIGS["gpt_bigcode"] | {"multi_query": False, "activation_function": "gelu"},
    "deepseek_v2, lite": CONFIGS["deepseek_v2"]
    | {"q_lora_rank": None, "topk_method": "greedy", "attention_bias": True},
    "deepseek_v3, halves": CONFIGS["deepseek_v3"]
    | {"rope_interleave": False, "norm_topk_prob": False, "attention_bias": True},
}


@pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)
def test_variant_agrees_with_transformers(config, tmp_path):
    tiny = save_tiny(tmp_path, config)
    assert_close(logits(tiny.folder), tiny.logits(IDS))


@pytest.mark.parametrize(
    "config",
    [CONFIGS["llama"], RELATIVES["minimax_m2"], STATEFUL["qwen3_next"] | {"model_type": "qwen3_next"}],
    ids=lambda config: config["model_type"],
)
def test_proportional_rope_spans_the_whole_head(config, tmp_path):
    rope = {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    tiny = save_tiny(tmp_path, config | {"rope_parameters": rope})
    assert_close(logits(tiny.folder), tiny.logits(IDS))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_experts_load_in_the_layout_that_transformers_keeps_in_memory(name, tmp_path):
    tiny = make(name, tmp_path)
    config, on_disk = read(tmp_path)
    assert on_disk.keys() != tiny.oracle.state_dict().keys()
    assert_close(logits(write(tmp_path / "stacked", config, tiny.oracle.state_dict())), tiny.logits(IDS))


def test_the_text_part_of_a_multimodal_gemma3(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=dict(CONFIGS["gemma3_text"]),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        eos_token_id=[1, 106],
    )
    config.text_config.final_logit_softcapping = None
    oracle = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    randomise(oracle, 0)
    oracle.save_pretrained(tmp_path)
    exact = oracle(torch.tensor([IDS])).logits[0].detach()
    assert_close(logits(tmp_path), exact)
    assert_close(logits(write(tmp_path / "in memory", read(tmp_path)[0], oracle.state_dict())), exact)
    assert load(tmp_path).config.eos_token_id == [1, 106]


def test_dbrx_takes_its_rotary_base_from_attn_config(tmp_path):
    tiny = make("dbrx", tmp_path)
    config, weights = read(tmp_path)
    published = without(config, "rope_parameters") | {"attn_config": DBRX["attn_config"]}
    assert_close(logits(write(tmp_path / "published", published, weights)), tiny.logits(IDS))


def test_gemmas_gelu_is_the_tanh_form(tmp_path):
    tiny = make("gemma", tmp_path)
    config, weights = read(tmp_path)
    assert_close(logits(write(tmp_path / "old", config | {"hidden_act": "gelu"}, weights)), tiny.logits(IDS))


def test_gemma3_applies_the_cap_that_transformers_reads_and_drops(tmp_path):
    tiny = save_tiny(tmp_path, CONFIGS["gemma3_text"] | {"attn_logit_softcapping": 1.0})
    for layer in tiny.oracle.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda _, a, named: (a, named | {"softcap": 1.0}), with_kwargs=True)
    assert_close(logits(tmp_path), tiny.logits(IDS))


def test_deepseek_v2_renormalises_in_place_of_scaling(tmp_path):
    tiny = save_tiny(tmp_path, CONFIGS["deepseek_v2"] | {"norm_topk_prob": True})
    tiny.oracle.model.layers[1].mlp.gate.register_forward_hook(
        lambda _, __, out: (out[0], out[1] / out[1].sum(-1, keepdim=True), out[2])
    )
    assert_close(logits(tmp_path), tiny.logits(IDS))


def test_deepseek_v3_skips_its_draft_layer_and_no_other(tmp_path):
    tiny = make("deepseek_v3", tmp_path)
    config, weights = read(tmp_path)
    config["num_nextn_predict_layers"], weights["model.layers.2.enorm.weight"] = 1, torch.ones(64)
    assert_close(logits(write(tmp_path / "draft", config, weights)), tiny.logits(IDS))
    with pytest.raises(ModelingError, match=r"layers\.3\.enorm"):
        load(write(tmp_path / "more", config, weights | {"model.layers.3.enorm.weight": torch.ones(64)}))


def test_deepseek_moe_renormalised_and_without_shared_experts_is_mixtral(tmp_path):
    tiny = make("mixtral", tmp_path)
    config, weights = read(tmp_path)
    config = without(config, "architectures") | {"model_type": "deepseek", "norm_topk_prob": True}
    config |= {"n_routed_experts": 4, "moe_intermediate_size": 96}
    weights = renamed(weights, ("block_sparse_moe", "mlp"), ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj"))
    assert_close(logits(write(tmp_path / "deepseek", config, weights)), tiny.logits(IDS))


def test_deepseek_moe_layer_frequency():
    config = golden_config("deepseek_moe") | {"num_hidden_layers": 5, "moe_layer_freq": 2}
    layers = modeling.from_config(config, device="cpu", max_cache_tokens=16).model.layers
    assert [i for i, layer in enumerate(layers) if isinstance(layer.mlp, MixtureOfExperts)] == [2, 4]


def test_internlm2_has_biases_unless_it_says_otherwise(tmp_path):
    scaling = {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    tiny = save_tiny(tmp_path, like_llama("llama", attention_bias=True, **scaling))
    weights = read(tmp_path)[1]
    for layer in range(2):
        for kind in ("weight", "bias"):
            qkv = [weights.pop(f"model.layers.{layer}.self_attn.{x}_proj.{kind}").chunk(2) for x in "qkv"]
            by_kv_head = [part[head] for head in range(2) for part in qkv]
            weights[f"model.layers.{layer}.attention.wqkv.{kind}"] = torch.cat(by_kv_head)
    weights = renamed(
        weights,
        *[("self_attn.o_proj", "attention.wo"), ("embed_tokens", "tok_embeddings"), ("lm_head", "output")],
        *[("input_layernorm", "attention_norm"), ("post_attention_layernorm", "ffn_norm"), ("mlp", "feed_forward")],
        *[("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")],
    )
    config = like_llama("internlm2", **scaling)
    assert_close(logits(write(tmp_path / "internlm2", config, weights)), tiny.logits(IDS))


def test_exaone_is_tied_and_four_times_as_wide_unless_it_says_otherwise(tmp_path):
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    shared = {"rope_theta": 500.0, "rope_scaling": llama3 | {"original_max_position_embeddings": 64}}
    same = {"tie_word_embeddings": True, "intermediate_size": 256, "rms_norm_eps": 0.01, "hidden_act": "gelu"}
    tiny = save_tiny(tmp_path, like_llama("llama", **shared, **same))
    weights = renamed(
        read(tmp_path)[1],
        *[("model.embed_tokens", "transformer.wte"), ("model.norm", "transformer.ln_f")],
        *[("model.layers", "transformer.h"), ("input_layernorm", "ln_1"), ("post_attention_layernorm", "ln_2")],
        *[("self_attn", "attn.attention"), ("o_proj", "out_proj")],
        *[("gate_proj", "c_fc_0"), ("up_proj", "c_fc_1"), ("down_proj", "c_proj")],
    )
    config = without(like_llama("exaone", **shared), "num_hidden_layers") | {"intermediate_size": None}
    config |= {"num_layers": 2, "layer_norm_epsilon": 0.01, "activation_function": "gelu"}
    assert_close(logits(write(tmp_path / "exaone", config, weights)), tiny.logits(IDS))


def test_the_first_baichuan_does_not_normalise_its_head(tmp_path):
    golden = Golden("baichuan2_rope")
    config, weights = read(golden.folder)
    found = logits(write(tmp_path, without(config, "z_loss_weight"), weights), golden.ids)
    assert_close(found / weights["lm_head.weight"].norm(dim=1), golden.expected)


@pytest.mark.parametrize("heads", [1, 6, 32, 40])
def test_alibi_slopes_are_blooms(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    exact = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    torch.testing.assert_close(torch.tensor(alibi_slopes(heads)), exact)


def test_grok_under_mixtrals_names(tmp_path):
    golden = Golden("grok1")
    config, weights = read(golden.folder)
    config = without(config, "num_experts") | {"num_local_experts": 4, "model_type": "mixtral", "rope_theta": 1e4}
    weights = renamed(
        weights,
        *[(".scale", ".weight"), (".attn.", ".self_attn."), ("moe_block", "block_sparse_moe")],
        *[("linear_v", "w3"), ("linear_1", "w2"), ("linear", "w1")],
    )
    folder = write(tmp_path, config | {"architectures": ["Grok1ForCausalLM"]}, weights)
    assert_close(logits(folder, golden.ids), golden.expected)


def chatglm_by_definition(config, weights, ids):
    """Straight from the description of the format, with every switch."""
    weights, count = renamed(weights, ("transformer.", ""), ("encoder.", "")), len(ids)
    angles = torch.arange(count)[:, None] * (10000 * config.get("rope_ratio", 1)) ** (-torch.arange(4) / 4)

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(x, name):
        x = x if config["rmsnorm"] else x - x.mean(-1, keepdim=True)
        return F.rms_norm(x, [64], weights[f"{name}.weight"], 1e-5) + weights.get(f"{name}.bias", 0)

    def turn(x):
        pairs = torch.complex(x[..., 0:8:2], x[..., 1:8:2]) * torch.exp(1j * angles)
        return torch.cat([torch.view_as_real(pairs).flatten(-2), x[..., 8:]], -1)

    x, from_norm = weights["embedding.word_embeddings.weight"][ids], config["apply_residual_connection_post_layernorm"]
    for layer in ("layers.0", "layers.1"):
        y = norm(x, f"{layer}.input_layernorm")
        qkv = linear(y, f"{layer}.self_attention.query_key_value").view(count, -1, 16).transpose(0, 1)
        q, k, v = qkv.split([4, 2, 2]) if config["multi_query_attention"] else (qkv[0::3], qkv[1::3], qkv[2::3])
        mixed = F.scaled_dot_product_attention(turn(q), turn(k), v, is_causal=True, enable_gqa=True)
        x = (y if from_norm else x) + linear(mixed.transpose(0, 1).flatten(1), f"{layer}.self_attention.dense")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(y, f"{layer}.mlp.dense_h_to_4h").chunk(2, -1)
        x = (y if from_norm else x) + linear(F.silu(gate) * up, f"{layer}.mlp.dense_4h_to_h")
    return linear(norm(x, "final_layernorm") if config["post_layer_norm"] else x, "output_layer")


def test_chatglm_with_every_switch_thrown(tmp_path):
    golden = Golden("chatglm3")
    config, weights = read(golden.folder)
    assert_close(chatglm_by_definition(config, weights, golden.ids), golden.expected)

    config |= dict.fromkeys(["rmsnorm", "post_layer_norm", "multi_query_attention", "add_qkv_bias"], False)
    config |= {"add_bias_linear": True, "apply_residual_connection_post_layernorm": True, "rope_ratio": 50}
    torch.manual_seed(0)
    del weights["transformer.encoder.final_layernorm.weight"]
    for name in [name for name in weights if ".layers." in name and name.endswith("weight")]:
        if "query_key_value" in name:
            weights[name] = 0.2 * torch.randn(192, 64)
        weights[name.replace("weight", "bias")] = 0.2 * torch.randn(len(weights[name]))
    assert_close(logits(write(tmp_path, config, weights)), chatglm_by_definition(config, weights, IDS))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("chatglm3", {"quantization_bit": 4}, "quantization_bit"),
        ("chatglm3", {"pre_seq_len": 8}, "pre_seq_len"),
        ("chatglm3", {"position_encoding_2d": True}, "position_encoding_2d"),
        ("chatglm3", {"rope_ratio": 16, "_name_or_path": "THUDM/chatglm2-6b-32k"}, "rope_ratio"),
        ("baichuan2_rope", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_parameters"),
        ("internlm2", {"rope_scaling": {"type": "unheard of"}}, "unheard of"),
        ("internlm2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("deepseek_moe", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("deepseek_moe", {"num_experts_per_tok": 9}, "9 experts out of 8"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek_v3", {"n_group": 5}, "cannot form 5 groups"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"intermediate_size": 0}, "needs positive sizes"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("gpt_oss", {"hidden_act": "relu"}, "hidden_act"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("gpt_bigcode", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, changes, cause):
    with pytest.raises(ModelingError, match=cause):
        modeling.from_config((CONFIGS.get(name) or golden_config(name)) | changes, device="cpu")


def test_dynamic_rotary_scaling_ends_where_it_would_begin():
    with pytest.raises(ModelingError, match="context length of 256"):
        logits(GOLDEN / "internlm2", tokens(257, 0))
