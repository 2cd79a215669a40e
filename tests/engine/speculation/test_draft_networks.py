"""Equal output cannot reveal a broken drafter, so these compare the logits that drafts are taken from."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import modeling
from modeling import ModelingError
from modeling.engine.speculation.speculator import Speculator
from modeling.loading.drafters import networks
from tests.support import families
from tests.support.agreement import assert_close
from tests.support.draft_heads import EAGLE3, EAGLE3_TARGET, MTP_FAMILIES, Eagle3, draft_logits, with_head
from tests.support.drafts import OPTIONS, assert_same_outputs, recorded_drafts
from tests.support.quantised import FP8_TABLE, with_fp8_table
from tests.support.setups import GPU_FLOAT32, INTERPRETED, OVERLAPPING, load
from tests.support.stateful import CONFIGS
from tests.support.tiny import LLAMA, load_oracle, save_tiny, save_tokenizer, tokens

HEADS = ["eagle3-llama", "eagle3-qwen3", "eagle3-flat", *MTP_FAMILIES]


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    return functools.cache(lambda name: with_head(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_the_definition_of_eagle3_gives_the_logits_of_speculators(name):
    definition, stored = Eagle3(EAGLE3 / name), load_file(EAGLE3 / name / "expected.safetensors")
    features, ids = definition.fuse(stored["taps"][:8]), stored["input_ids"]
    for step in range(3):
        states, logits = definition.step(ids[: 8 + step], features)
        assert_close(logits[-1].float(), stored["logits"][step, 7])
        features = torch.cat([features, states[-1:]])


def test_the_definition_of_mtp_gives_the_logits_of_transformers(headed):
    from transformers.modeling_layers import MtpModel

    target, _, definition = headed("deepseek_v3")
    model, ids = load_oracle(target.folder), torch.tensor([tokens(12, 0)])
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{model.config.num_hidden_layers}.*"]
    with torch.no_grad():
        hidden, positions = model.model(ids[:, :-1]).last_hidden_state, torch.arange(1, 12)[None]
        _, logits, _ = MtpModel.from_pretrained(model)(ids[:, 1:], hidden, torch.ones_like(positions), positions, None)
    assert_close(draft_logits(definition, tokens(12, 0), 1), logits[0])


def test_the_definition_of_qwen4s_mtp_gives_the_logits_of_transformers(headed):
    from transformers.modeling_layers import MtpModel

    target, _, definition = headed("qwen4_moe_text")
    model = load_oracle(
        target.folder, config=AutoConfig.from_pretrained(target.folder, mtp_layer_types=["indexed_attention"])
    )
    ids, positions = torch.tensor([tokens(22, 0)]), torch.arange(1, 22)[None]
    streams = definition.features(tokens(22, 0)[:-1])[None]
    with torch.no_grad():
        _, logits, _ = MtpModel.from_pretrained(model)(ids[:, 1:], streams, torch.ones_like(positions), positions, None)
    assert_close(draft_logits(definition, tokens(22, 0), 1), logits[0])


def test_mtp_beside_an_ngram_table_in_fp8(headed, tmp_path):
    config, weights = families.read(headed("qwen4_exp_text").target.folder)
    folder = families.write(tmp_path, config | {"quantization_config": FP8_TABLE}, with_fp8_table(weights))
    lm, prompts = load(folder, speculate="mtp", draft_tokens=2), [tokens(9, 0)]
    assert_same_outputs(lm.complete(prompts, **OPTIONS), load(folder).complete(prompts, **OPTIONS))
    assert lm.stats.drafted_tokens


def check_head(headed, setup, prompts):
    target, speculate, definition = headed
    expected = load(target.folder).complete(prompts, **OPTIONS)
    lm = load(target.folder, setup, speculate=speculate, draft_tokens=3, chunk_tokens=16)
    for ids, drafts, logits in recorded_drafts(lm, prompts, expected):
        exact = draft_logits(definition, ids, len(drafts))
        assert drafts == [definition.target_id(place) for place in exact.argmax(1)]
        if logits is not None:
            assert_close(logits, exact)
    return lm


@pytest.mark.parametrize("setup", [OVERLAPPING, GPU_FLOAT32])
@pytest.mark.parametrize("name", HEADS)
def test_draft_logits_after_chunks_prefix_hits_and_accepted_drafts(headed, name, setup):
    lm = check_head(headed(name), setup, [tokens(21, 0) + tokens(seed, seed) for seed in (1, 2, 3)])
    assert lm.stats.reused_tokens or name == "deepseek_v4"
    assert ("MTP head" if name in MTP_FAMILIES else "EAGLE-3 head") in lm.explain()


@pytest.mark.slow
@pytest.mark.parametrize("setup", [INTERPRETED])
def test_a_head_in_cuda_graphs(headed, setup):
    lm = check_head(headed("eagle3-llama"), setup, [tokens(3, 0), tokens(4, 1)])
    assert lm._engine.extension(Speculator).drafter.graphs


@pytest.mark.parametrize("setup", [GPU_FLOAT32])
def test_a_coarse_lm_head_leaves_the_drafts_as_they_are(headed, setup, monkeypatch):
    """In a vocabulary of 128, every token is a candidate."""
    monkeypatch.setattr(networks, "MIN_COARSE_VALUES", 0)
    lm = check_head(headed("glm4_moe"), setup, [tokens(3, 0), tokens(4, 1)])
    coarse, exact = lm._engine.extension(Speculator).drafter.network.model.coarse_head.weight, lm.model.lm_head.weight
    assert 0 < (coarse - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("setup", [OVERLAPPING, GPU_FLOAT32])
@pytest.mark.parametrize("kind", ["llama", "windowed", "qwen3_5_text"])
def test_a_small_model_drafts_as_it_would_decode(stateful, kind, setup, tmp_path):
    config = LLAMA | {"vocab_size": 128}
    target, windowed = save_tiny(tmp_path / "target", config), {"model_type": "mistral", "sliding_window": 6}
    small = stateful(kind) if "qwen" in kind else save_tiny(tmp_path, config | (windowed if kind != "llama" else {}), 1)
    prompts = [tokens(21, 0) + tokens(seed, seed) for seed in (1, 2, 3)]
    lm = load(target.folder, setup, speculate=small.folder, draft_tokens=3, chunk_tokens=16)
    for ids, drafts, logits in recorded_drafts(lm, prompts, load(target.folder).complete(prompts, **OPTIONS)):
        exact = small.logits(ids + drafts[:-1])[len(ids) - 1 :]
        assert drafts == exact.argmax(1).tolist()
        if logits is not None:
            assert_close(logits, exact)


def test_from_config_gives_a_drafter_random_weights_too(tmp_path):
    shutil.copy(EAGLE3 / "llama" / "config.json", tmp_path)
    lm = modeling.from_config(EAGLE3_TARGET, device="cpu", speculate=tmp_path, draft_tokens=2)
    lm.complete([[5, 6]], max_new_tokens=6, ignore_eos=True)
    assert lm.stats.drafted_tokens


def changed_head(head, folder, **changes):
    shutil.copytree(head.speculate, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return head._replace(speculate=folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "phi3"},
        {"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False},
        {"sliding_window": 4, "use_sliding_window": False},
        {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
        {"rope_parameters": {"rope_type": "mrope", "rope_theta": 500.0, "mrope_section": [2, 3, 3]}},
    ],
)
def test_what_specforge_copies_from_the_target_leaves_its_head_as_trained(headed, changes, tmp_path):
    check_head(changed_head(headed("eagle3-flat"), tmp_path / "head", **changes), {}, [tokens(9, 0), tokens(7, 1)])


@pytest.mark.parametrize(
    ("target", "ids", "inputs"),
    [
        (EAGLE3_TARGET, [1, 2, 5], (2, 3, 6)),
        (EAGLE3_TARGET, [2, 4, 6], (2, 4, 6)),
        (families.CONFIGS["deepseek_v3"], [1, 2, 3], (2, 3, 4)),
        (families.CONFIGS["deepseek_v3"], [2, 3, 4], (2, 3, 4)),
    ],
)
def test_layer_ids_and_uneven_heads_read_as_in_sglang(headed, target, ids, inputs, tmp_path):
    changes = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 16}
    head = changed_head(
        headed("eagle3-flat"), tmp_path / "head", **changes, eagle_config={"eagle_aux_hidden_state_layer_ids": ids}
    )
    sizes = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 6}
    lm = modeling.from_config(target | sizes, device="cpu", speculate=head.speculate, draft_tokens=2)
    lm.complete([[5, 6]], max_new_tokens=6, ignore_eos=True)
    assert lm.stats.drafted_tokens and lm._engine.extension(Speculator).drafter.network.model.aux_layer_ids == inputs


def test_the_older_names_of_the_norms_before_fc(headed, tmp_path):
    head = headed("eagle3-qwen3")
    config, weights = families.read(head.speculate)
    config["use_aux_norm"] = config.pop("fc_norm")
    for index, level in enumerate(("low", "mid", "high")):
        weights[f"aux_norm_{level}.weight"] = weights.pop(f"fc_norm.{index}.weight")
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_head(head._replace(speculate=tmp_path), {}, [tokens(9, 0), tokens(7, 1)])


def test_an_mtp_file_that_the_index_leaves_out(tmp_path):
    head = with_head(tmp_path, "glm4_moe")
    folder = head.target.folder
    config, weights = families.read(folder)
    of_head = [name for name in weights if name.startswith(f"model.layers.{config['num_hidden_layers']}.")]
    save_file({name: weights.pop(name).clone() for name in of_head}, folder / "mtp.safetensors")
    save_file(weights, folder / (shard := "model-00001-of-00001.safetensors"))
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(weights, shard)}))
    check_head(head, {}, [tokens(9, 0), tokens(7, 1)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, r"layers \[1, 2, 9\], but the model has 6"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, r"fc.weight has shape \[32, 96\]"),
        ({"target_hidden_size": 64}, "hidden size 64"),
        ({"speculators_model_type": "peagle"}, "of the kind peagle"),
        ({"norm_output": "yes"}, "norm_output must be True or False"),
        ({"transformer_layer_config": None}, "must be objects"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(headed, changes, message, tmp_path):
    head = changed_head(headed("eagle3-llama"), tmp_path / "head", **changes)
    with pytest.raises(ModelingError, match=message):
        load(head.target.folder, speculate=head.speculate)


def test_a_head_for_one_residual_stream_is_refused_by_a_model_with_several(headed):
    config = CONFIGS["qwen4_exp_text"] | {"model_type": "qwen4_exp_text", "num_hidden_layers": 6, "layer_types": None}
    config |= {key: EAGLE3_TARGET[key] for key in ("hidden_size", "vocab_size")}
    with pytest.raises(ModelingError, match="one residual stream"):
        modeling.from_config(config, device="cpu", speculate=headed("eagle3-llama").speculate)


def test_other_refusals(llama, stateful, headed, tmp_path):
    head = headed("eagle3-llama")
    other = save_tiny(tmp_path, LLAMA)
    tokenizer = save_tokenizer(other.folder)
    tokenizer.add_tokens([f"word{i}" for i in range(20)])
    tokenizer.save_pretrained(other.folder)
    for folder, options, message in [
        (llama.folder, {"speculate": "mtp"}, "not implemented for llama"),
        (stateful("qwen3_next").folder, {"speculate": "mtp"}, "no usable MTP head"),
        (llama.folder, {"speculate": "sufix"}, "Did you mean 'suffix'"),
        (llama.folder, {"speculate": True}, "speculate must be text"),
        (llama.folder, {"speculate": other.folder}, "another vocabulary"),
        (head.target.folder, {"speculate": head.speculate, "implementation": "transformers"}, "a native model file"),
        (llama.folder, {"draft_tokens": 2}, "needs speculate="),
        (llama.folder, {"speculate": "suffix", "draft_tokens": 17}, "at most 16"),
        (llama.folder, {"speculate": "suffix", "attention": "hip_attention"}, "would change the output"),
    ]:
        with pytest.raises(ModelingError, match=message):
            load(folder, **options)
    with pytest.raises(ModelingError, match="speculate is an option"):
        modeling.load_model(llama.folder, speculate="suffix")
