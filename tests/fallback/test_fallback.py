"""The fallback through transformers' model code, on what users do with a model."""

import inspect
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import JambaForCausalLM
from transformers.models.gemma.modeling_gemma import GemmaAttention, GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmoe.modeling_olmoe import OlmoeExperts
from transformers.utils.deprecation import deprecate_kwarg

import modeling
from modeling import ModelingError
from modeling.cli import main
from modeling.fallback.probes import probe
from modeling.fallback.tiny_configs import tiny_config
from modeling.loading.model_config import ModelConfig
from modeling.options.loading import LoadOptions
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_agrees, assert_close
from tests.support.any_type import save_any
from tests.support.setups import GPU_BFLOAT16, GPU_FLOAT32, INTERPRETED, QUEUED, TORCH, load
from tests.support.tiny import save_tokenizer, tokens

PAIR = (tokens(20, 1), tokens(6, 2))
JAMBA_REASON = "recurrent" if getattr(JambaForCausalLM, "_is_stateful", False) else "mixes tokens outside attention"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    known = {}

    def make(name):
        if name not in known:
            known[name] = save_any(tmp_path_factory.mktemp(name), tiny_config(name))
        return known[name]

    return make


def scored(lm, **options):
    return torch.tensor(lm.score([PAIR], **options)[0].token_logprobs)


@pytest.mark.parametrize("setup", [TORCH, QUEUED, GPU_FLOAT32, GPU_BFLOAT16])
@pytest.mark.parametrize("name", ["gemma4_text", "olmoe", "llama"])
def test_agrees_with_transformers(name, setup, made, tmp_path):
    half = setup.get("dtype") == torch.bfloat16  # Its bound compares two errors, which takes many tokens.
    every_expert = name == "olmoe" and half  # Rounding flips close choices.
    tiny = save_any(tmp_path, tiny_config(name, num_experts_per_tok=8)) if every_expert else made(name)
    assert_agrees(tiny, setup, steps=48 if half else 4, implementation="transformers")


@pytest.mark.slow
@pytest.mark.parametrize("setup", [INTERPRETED])
def test_runs_on_the_triton_kernels_in_cuda_graphs(setup, tmp_path):
    tiny, prompt = save_any(tmp_path, tiny_config("olmoe", num_hidden_layers=1)), tokens(7, 1)
    with load(tmp_path, setup) as lm:
        (output,) = lm.complete([prompt], max_new_tokens=3, ignore_eos=True, logprobs=True)
        assert lm._engine.runner.graphs
    assert_close(torch.tensor(output.logprobs), tiny.logprobs(prompt, output.token_ids))


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("arcee", {}, True),
        ("olmoe", {}, True),
        ("arcee", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, False),
        ("jetmoe", {}, False),
        ("phimoe", {}, False),
        ("gpt2", {}, False),
    ],
    ids=["plain", "our experts", "reads a position", "reads its routes", "uploads frequencies", "indexes with a list"],
)
def test_code_that_waits_for_the_device_gets_no_cuda_graphs(name, changes, expected):
    model = ModelConfig(tiny_config(name, **changes).to_dict(), name).build(LoadOptions(implementation="transformers"))
    assert model.capturable is expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", {"Linear", "LlamaRMSNorm", "LlamaMLP", "LlamaAttention"}),
        ("helium", {"Linear", "HeliumMLP"}),  # Its norm and its RoPE are written in other ways.
    ],
)
def test_only_what_is_written_as_in_llama_is_fused(name, expected):
    model = ModelConfig(tiny_config(name).to_dict(), name).build(LoadOptions(implementation="transformers"))
    assert {type(module).__name__ for module in model.model.layers.modules() if "forward" in vars(module)} == expected


def test_experts_that_do_more_than_mixtrals_keep_their_own_code(made, monkeypatch):
    forward = inspect.unwrap(OlmoeExperts.forward)
    monkeypatch.setattr(OlmoeExperts, "forward", lambda *inputs: forward(*inputs).clamp(max=0.1))
    with load(made("olmoe").folder) as lm:
        assert_close(scored(lm), made("olmoe").logprobs(*PAIR))


def test_decorated_code_is_judged_by_what_is_inside(made, monkeypatch):
    """Later releases of transformers decorate these methods. Gemma's norm adds 1 to its weight, unlike Llama's."""
    for kind in (LlamaRMSNorm, GemmaRMSNorm, GemmaAttention):
        monkeypatch.setattr(kind, "forward", deprecate_kwarg("old", "99.0", new_name="new")(kind.forward))
    with load(made("gemma").folder, implementation="transformers") as lm:
        fused = {type(module).__name__ for module in lm.model.modules() if "forward" in vars(module)}
        assert "GemmaAttention" in fused and "GemmaRMSNorm" not in fused
        expected, calls, rotate = made("gemma").logprobs(*PAIR), [], lm.model.fusions.rotate
        vars(lm.model.fusions)["rotate"] = lambda *inputs: calls.append(1) or rotate(*inputs)
        assert_close(scored(lm), expected)
        assert calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["gemma4_text", "ctrl", "minimax_m2"])
def test_16_bit_error_is_near_that_of_transformers(name, dtype, made):
    tiny, ids = made(name), tokens(40, 1)
    with load(tiny.folder, dtype=dtype, implementation="transformers") as lm:
        assert_close(lm(torch.tensor([ids])).logits[0], tiny.logits(ids), tiny.logits(ids, dtype))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("phi", {}),
        ("gemma4_text", {"use_dora": True}),
        ("gpt2", {}),
        ("opt", {"target_modules": ["embed_tokens", "q_proj", "lm_head"]}),
        ("stablelm", {"modules_to_save": ["lm_head"]}),
        ("olmoe", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_adapters_agree_with_peft(name, settings, made, tmp_path):
    adapter = save_adapter(made(name).folder, tmp_path, **settings)
    with load(adapter.folder, implementation="transformers") as lm:
        assert_close(scored(lm), adapter.logprobs(*PAIR), bound=2e-4)
        lm.set_adapter(None)
        assert_close(scored(lm), made(name).logprobs(*PAIR))


@pytest.mark.parametrize("name", ["phi", "gpt2"])
def test_an_early_adapter_is_not_rounded_away_in_bfloat16(name, made, tmp_path):
    """Its update is far below the spacing of the weights. With the base's part taken out, it must be there whole."""
    folder = save_adapter(made(name).folder, tmp_path, lora_alpha=1e-3).folder
    with load(folder, implementation="transformers", dtype="bfloat16") as lm:
        adapters = lm._engine.runner.adapters
        ((slot, adapter),) = adapters.loaded.items()
        path, change = next(iter(adapter.changes.items()))
        layer, x = lm.model.get_submodule(path), torch.eye(change.down.shape[1], dtype=torch.bfloat16)
        update = (change.up.float() @ change.down.float()).T
        assert not adapter.parameters and ((layer.weight.T + update).bfloat16() == layer.weight.T).float().mean() > 0.9
        layer.register_forward_hook(lambda module, inputs, output: output * 0)
        with adapters.applied(slot):
            torch.testing.assert_close(lm.model.get_submodule(path)(x).float(), update, rtol=2e-2, atol=1e-8)


def test_sizes_that_no_probe_could_hold_are_refused_or_sampled():
    config = tiny_config("ministral").to_dict()
    with pytest.raises(ModelingError, match="hidden size of 1,048,576 is above the limit"):
        modeling.from_config(config | {"hidden_size": 2**20}, implementation="transformers", device="cpu")
    wide = config | {"sliding_window": 2**26, "layer_types": ["sliding_attention"] * config["num_hidden_layers"]}
    lm = modeling.from_config(wide, implementation="transformers", device="cpu", max_cache_tokens=256)
    assert {spec.window for spec in lm.model.specs} == {2**26}


def test_the_probes_multiply_with_only_a_part_of_each_weight():
    """Aria's experts are stored as [in, out], and used without a linear layer."""
    config = tiny_config("aria_text", num_hidden_layers=1, hidden_size=1024, intermediate_size=1024)
    with FlopCounterMode(display=False) as counter:
        probe(config)
    assert counter.get_total_flops() < 3e8  # Whole products take 1.2e9.


def test_weights_update_from_a_folder_and_from_a_state_dict(made, tmp_path):
    other = save_any(tmp_path, tiny_config("olmoe"))
    with torch.no_grad():
        for weight in other.oracle.parameters():
            weight.mul_(0.8)
    with load(made("olmoe").folder) as lm:
        lm.update_weights(other.oracle.state_dict())
        assert_close(scored(lm), other.logprobs(*PAIR))
        lm.update_weights(made("olmoe").folder)
        assert_close(scored(lm), made("olmoe").logprobs(*PAIR))


def test_speculation_keeps_the_tokens(made):
    prompt = tokens(6, 1) * 4
    with load(made("phi").folder, speculate="suffix", draft_tokens=3) as lm:
        assert lm.complete([prompt], max_new_tokens=24, ignore_eos=True)[0].token_ids == made("phi").greedy(prompt, 24)
        assert lm.stats.drafted_tokens > 0


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 16.0}, 64),
        ({"rope_type": "yarn", "factor": 16.0}, 1024),
    ],
)
def test_the_context_ends_where_rope_would_depend_on_other_requests(rope, context, tmp_path):
    rope = rope | {"rope_theta": 1e4, "original_max_position_embeddings": 64}
    tiny = save_any(tmp_path, tiny_config("arcee", rope_parameters=rope))
    with load(tmp_path) as lm:
        assert f"context of {context:,} tokens" in lm.explain()
        far = (tokens(context - 4, 3), tokens(4, 4))
        assert_close(torch.tensor(lm.score([PAIR, far])[0].token_logprobs), tiny.logprobs(*PAIR))


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("lfm2", {}, "mixes tokens outside attention"),
        ("bart", {}, "has an encoder"),
        ("phi", {"architectures": ["PhiForTokenClassification"]}, "something else than whole sequences"),
        ("cwm", {"architectures": ["CwmForSequenceClassification"]}, "ForSequenceClassification does not load it"),
        ("bert", {"architectures": ["BertForSequenceClassification"]}, "head is not one linear layer"),
        ("roberta", {}, "give other logits"),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1}, JAMBA_REASON),
        ("bloom", {}, "does not call transformers' attention interface"),
        ("falcon", {"alibi": True}, "(attention interface|mask)"),
        ("doge", {}, "reads its attention mask"),
        ("arcee", {"recurrent_kv_cache_mode": "last_loop"}, "reads the KV cache of another"),
        ("bert", {"is_decoder": False}, "neither causal nor a sliding window"),
        ("llama4_text", {"attention_chunk_size": 512}, "attn_temperature_tuning"),
        ("llama4_text", {"attention_chunk_size": 512, "attn_temperature_tuning": False}, "neither causal nor"),
    ],
)
def test_what_would_be_wrong_is_refused_from_the_config_alone(name, changes, reason):
    with pytest.raises(ModelingError, match=f"{name} cannot run here: .*{reason}"):
        modeling.from_config(tiny_config(name, **changes), device="cpu", implementation="transformers")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deterministic": True}, "deterministic=True does not work with the transformers implementation of phi"),
        ({"tensor_parallel": 2}, "tensor_parallel=2 does not work"),
        ({"implementation": "native"}, "Unknown model type 'phi'"),
        ({"implementation": "vllm"}, "implementation must be .auto."),
    ],
)
def test_options_are_honoured_or_refused(options, message, made):
    with pytest.raises(ModelingError, match=message):
        load(made("phi").folder, **options)


@pytest.mark.parametrize("fault", ["lacks", "has no place"])
def test_a_missing_expert_and_a_stray_tensor_are_errors(fault, tmp_path):
    save_any(tmp_path, tiny_config("olmoe"))
    weights = load_file(tmp_path / "model.safetensors")
    taken = weights.pop(name := "model.layers.1.mlp.experts.3.up_proj.weight")
    if fault == "has no place":
        weights |= {name: taken, "model.layers.1.extra.weight": taken.clone()}
    save_file({key: value.clone() for key, value in weights.items()}, tmp_path / "other.safetensors")
    (tmp_path / "other.safetensors").replace(tmp_path / "model.safetensors")
    with pytest.raises(ModelingError, match=rf"lacks .*{name}" if fault == "lacks" else "extra.weight has no place"):
        load(tmp_path)


def test_explain_says_whose_code_runs(llama, made):
    assert "implementation: native" in load(llama.folder).explain()
    assert "implementation: transformers (as asked)" in load(llama.folder, implementation="transformers").explain()
    assert "implementation: transformers (phi has no native file)" in load(made("phi").folder).explain()


def test_the_commands(made, tmp_path, capsys):
    folder = made("phi").folder
    save_tokenizer(folder)
    save_adapter(folder, tmp_path / "run" / "checkpoint-1")
    (data := tmp_path / "data.txt").write_text("one two\nthree four\n")
    assert main(["sweep", str(tmp_path / "run"), str(data), "--device", "cpu"]) == 0
    assert main(["verify", str(folder), "--device", "cpu"]) == 0
    capsys.readouterr()
    assert main(["plan", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"] == made("phi").oracle.num_parameters()
