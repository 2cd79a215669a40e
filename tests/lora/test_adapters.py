import json
import shutil

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

import modeling
from modeling import ModelingError
from tests.support.adapters import live_adapter, save_adapter
from tests.support.agreement import assert_close
from tests.support.setups import GPU_BFLOAT16, GPU_FLOAT32, INTERPRETED, QUEUED, TORCH, assert_idle, load
from tests.support.tiny import GPT2, LLAMA, Tiny, load_oracle, save_tiny, save_tokenizer, tokens

BASES = {
    "llama": LLAMA,
    "tied": LLAMA | {"tie_word_embeddings": True},
    "biased": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "gpt2": GPT2,
}
KINDS = {
    "plain": ("llama", {}),
    "two segments": ("llama", {"target_modules": ["q_proj", "v_proj", "up_proj"]}),
    "rslora": ("llama", {"r": 16, "lora_alpha": 16, "use_rslora": True, "alpha_pattern": {"v_proj": 3}}),
    "dora": ("biased", {"use_dora": True, "use_rslora": True}),
    "patterns": ("llama", {"rank_pattern": {r"1\.mlp\..*": 3, "k_proj": 7}, "alpha_pattern": {"proj": 1, "o_proj": 9}}),
    "regex": ("llama", {"target_modules": r".*1\.self_attn\.[qk]_proj|.*down_proj"}),
    "some layers": ("llama", {"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [1]}),
    "excluded": ("llama", {"target_modules": ["q_proj", "o_proj"], "exclude_modules": ["0.self_attn.q_proj"]}),
    "lora_bias": ("llama", {"lora_bias": True}),
    "trained biases": ("biased", {"target_modules": ["k_proj", "o_proj"], "bias": "all"}),
    "embedding and head": ("tied", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "embedding only": ("tied", {"target_modules": ["embed_tokens"]}),
    "embedding, kept tied": ("tied", {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
    "dora embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "saved head": ("tied", {"modules_to_save": ["lm_head"]}),
    "saved embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "saved, kept tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved parts": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm", "k_proj", "mlp"]}),
    "trainable tokens": ("llama", {"trainable_token_indices": [5, 100, 9]}),
    "tied trainable tokens": ("tied", {"trainable_token_indices": {"embed_tokens": [5, 100, 9]}}),
    "grown": ("llama", {"resize": 270}),
    "grown, tied, trained": ("tied", {"resize": 270, "trainable_token_indices": [265, 7]}),
    "shrunk": ("llama", {"resize": 200, "target_modules": ["embed_tokens", "lm_head"]}),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "wpe"]}),
    "gpt2 dora": ("gpt2", {"use_dora": True}),
}
PROMPT = [5, 100, 9, 7, *tokens(16, 0)]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: save_tiny(tmp_path_factory.mktemp(name), config) for name, config in BASES.items()}


@pytest.fixture(scope="module")
def lora(llama, tmp_path_factory):
    return save_adapter(llama.folder, tmp_path_factory.mktemp("lora"))


def logits(lm, prompt=PROMPT, **options):
    return lm(torch.tensor([prompt]), **options).logits[0]


def assert_continues(oracle, prompt, completion):
    assert (
        completion.token_ids == oracle.logits(prompt + completion.token_ids)[len(prompt) - 1 : -1].argmax(-1).tolist()
    )
    assert_close(torch.tensor(completion.logprobs), oracle.logprobs(prompt, completion.token_ids), bound=2e-4)


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_equals_peft_and_leaves_the_base_exact(kind, setup, bases, tmp_path):
    base, settings = bases[KINDS[kind][0]], KINDS[kind][1]
    peft, lm = save_adapter(base.folder, tmp_path, **settings), load(base.folder, setup)
    prompt, before = [*PROMPT, settings.get("resize", 260) - 5], logits(lm)
    assert (peft.logits(PROMPT)[:, :200] - before[:, :200].cpu()).abs().max() > 0.05
    for merge in (False, True):
        lm.load_adapter(tmp_path, merge=merge)
        assert_close(logits(lm, prompt), peft.logits(prompt))
        assert_continues(peft, prompt, lm.complete([prompt], max_new_tokens=3, ignore_eos=True, logprobs=True)[0])
        lm.set_adapter(None)
        assert torch.equal(logits(lm), before)


@pytest.mark.parametrize(
    "setup",
    [TORCH, QUEUED, pytest.param(*INTERPRETED.values, marks=[*INTERPRETED.marks, pytest.mark.slow]), GPU_FLOAT32],
)
def test_adapters_mix_in_one_batch(setup, llama, lora, tmp_path):
    oracles = {
        None: llama,
        "lora": lora,
        "dora": save_adapter(llama.folder, tmp_path / "d", 1, use_dora=True, target_modules=["v_proj", "lm_head"]),
        "embedding": save_adapter(llama.folder, tmp_path / "e", 2, r=9, target_modules=["embed_tokens", "q_proj"]),
        "grown": save_adapter(
            llama.folder, tmp_path / "g", 3, resize=270, modules_to_save=["post_attention_layernorm"]
        ),
    }
    lm, names = load(llama.folder, setup, chunk_tokens=64), list(oracles)
    for name in names[1:]:
        lm.load_adapter(oracles[name].folder, name)
    for round, order in enumerate((names, names[::-1])):
        before = lm.stats
        outputs = lm.complete(
            [PROMPT] * 5, adapter=order, max_new_tokens=[4, 2, 4, 3, 4], ignore_eos=True, logprobs=True
        )
        for name, output in zip(order, outputs, strict=True):
            assert_continues(oracles[name], PROMPT, output)
        assert lm.stats.steps - before.steps <= 5
        assert lm.stats.reused_tokens == round * 5 * (len(PROMPT) - 1)
    for name, score in zip(names, lm.score([(PROMPT, [8, 9])] * 5, adapter=names), strict=True):
        assert_close(torch.tensor(score.token_logprobs), oracles[name].logprobs(PROMPT, [8, 9]))
    assert bool(lm._engine.runner.graphs) == (setup["device"] in ("cuda", "interpreted_gpu"))

    lm.unload_adapter("lora")
    outputs = lm.complete([PROMPT] * 2, adapter=["dora", None], max_new_tokens=2, ignore_eos=True, logprobs=True)
    assert_continues(oracles["dora"], PROMPT, outputs[0])
    assert_idle(lm)


@pytest.mark.parametrize("setup", [pytest.param({"dtype": torch.bfloat16}, id="cpu"), GPU_BFLOAT16])
@pytest.mark.parametrize("dora", [False, True])
def test_bfloat16_is_as_close_as_peft(setup, dora, llama, tmp_path):
    exact, lm = save_adapter(llama.folder, tmp_path, use_dora=dora), load(llama.folder, setup)
    rival = Tiny(tmp_path, PeftModel.from_pretrained(load_oracle(llama.folder, torch.bfloat16), tmp_path).to(lm.device))
    lm.load_adapter(tmp_path)
    assert_close(logits(lm), exact.logits(PROMPT), rival.logits(PROMPT))
    (out,) = lm.complete([PROMPT], max_new_tokens=100, ignore_eos=True, logprobs=True)
    assert_close(torch.tensor(out.logprobs), *(model.logprobs(PROMPT, out.token_ids) for model in (exact, rival)))


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
def test_an_adapter_replaced_under_its_name_gets_no_stale_cache(setup, llama, tmp_path):
    lm, pair = load(llama.folder, setup), (tokens(38, 1), [8, 9])
    for seed in (1, 2):
        peft = save_adapter(llama.folder, tmp_path, seed)
        lm.load_adapter(tmp_path, "same")
        for _ in ("cold", "cached"):
            assert_close(torch.tensor(lm.score([pair])[0].token_logprobs), peft.logprobs(*pair))
    assert lm.adapters == ["same"] and lm.stats.reused_tokens == 2 * 37


def test_sampling_and_penalties_reach_a_grown_vocabulary(llama, tmp_path):
    peft, lm = save_adapter(llama.folder, tmp_path, resize=400), load(llama.folder)
    lm.complete([PROMPT], max_new_tokens=2, repetition_penalty=1.5)
    lm.load_adapter(tmp_path)
    adapted, base = lm.complete(
        [PROMPT] * 2,
        adapter=["default", None],
        temperature=5,
        top_p=0.99,
        seed=1,
        presence_penalty=1,
        max_new_tokens=30,
    )
    assert max(adapted.token_ids) >= 260 > max(base.token_ids)
    options = {"repetition_penalty": 1.7, "max_new_tokens": 8}
    assert torch.equal(
        lm.generate(torch.tensor([[399, 5]]), **options), peft.oracle.generate(torch.tensor([[399, 5]]), **options)
    )
    with pytest.raises(ModelingError, match="token id 399"):
        lm.complete([[399]], adapter=None)


@pytest.mark.parametrize("form", ["saved", "live", "compiled"])
def test_tensors_in_memory(form, bases):
    live = live_adapter(bases["tied"].folder, use_dora=True, modules_to_save=["lm_head"])
    tensors = live.state_dict() if form == "live" else get_peft_model_state_dict(live)
    if form == "compiled":
        tensors = {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}
    lm, expected = load(bases["tied"].folder), Tiny(None, live).logits(PROMPT)
    with pytest.raises(ModelingError, match="config="):
        lm.load_adapter(tensors)
    lm.load_adapter(tensors, config=live.peft_config["default"])
    for tensor in tensors.values():
        tensor.zero_()
    assert_close(logits(lm), expected)


def test_from_pretrained_finds_the_base_and_the_added_tokens(llama, tmp_path):
    base = shutil.copytree(llama.folder, tmp_path / "base")
    peft, tokenizer = save_adapter(base, tmp_path / "run" / "checkpoint-4", resize=261), save_tokenizer(tmp_path / "t")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(peft.folder)
    (peft.folder / "training_args.bin").write_bytes(b"not weights")
    lm = modeling.from_pretrained(peft.folder)
    assert lm.score([("", "<new>")])[0].logprob == pytest.approx(peft.logprobs([1], [260]).item(), abs=1e-4)
    assert len(lm.score([("", "<new>")], adapter=None)[0].token_logprobs) == 5
    assert "adapter 'default' (active)" in lm.explain()
    lm.close()

    with pytest.raises(ModelingError, match=r"checkpoint-4.*modeling sweep"):
        modeling.from_pretrained(tmp_path / "run")
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(ModelingError, match=r"adapter for the base .*base="):
        modeling.from_pretrained(peft.folder)
    assert_close(logits(load(peft.folder, base=moved)), peft.logits(PROMPT))
    with pytest.warns(UserWarning, match="was trained on .*base, but is applied to .*moved"):
        load(moved).load_adapter(peft.folder)
    shutil.copy(moved / "model.safetensors", peft.folder)
    with pytest.raises(ModelingError, match="both full weights"):
        modeling.from_pretrained(peft.folder)


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        *[({"init_lora_weights": name}, None, name) for name in ("pissa", "pissa_niter_4", "olora", "loftq")],
        *[
            ({name: [[0, 1]]}, None, name)
            for name in ("layer_replication", "alora_invocation_tokens", "from_the_future")
        ],
        ({"target_parameters": ["input_layernorm.weight"]}, None, "target_parameters"),
        ({"use_qalora": True}, None, "use_qalora"),
        ({"peft_type": "IA3"}, None, "IA3"),
        ({"task_type": "SEQ_CLS"}, None, "SEQ_CLS"),
        ({"task_type": "TOKEN_CLS"}, None, "TOKEN_CLS"),
        ({"r": 8}, None, r"shape \[4, \d+\].*\[8, \d+\]"),
        ({"lora_alpha": "6"}, None, "lora_alpha"),
        ({"use_dora": True}, None, "lacks the tensor for use_dora"),
        ({"target_modules": ["q_proj"]}, None, "does not target"),
        ({"target_modules": "("}, None, "regular expression"),
        ({"modules_to_save": ["lm_head"]}, None, "lm_head in modules_to_save"),
        ({}, lambda t: {k: v for k, v in t.items() if ".1." not in k}, "layers.1.*fewer layers"),
        ({}, lambda t: {k: v for k, v in t.items() if "v_proj" not in k}, "targets .*v_proj"),
        ({}, lambda t: t | {k.replace(".1.", ".2."): v.clone() for k, v in t.items()}, r"layers\.2.* has no place"),
        ({}, lambda t: t | {f"{Q}.lora_C.weight": torch.ones(1)}, "lora_C.weight has no place"),
        ({}, lambda t: t | {f"{Q}.lora_magnitude_vector": torch.ones(64)}, "does not call for"),
        ({}, lambda t: {k: v for k, v in t.items() if k != f"{Q}.lora_B.weight"}, "lacks the tensor for lora_B"),
        ({}, lambda t: t | {f"{Q}.lora_A.weight": torch.ones(4, 32)}, r"q_proj.lora_A.weight has shape \[4, 32\]"),
        ({}, lambda t: t | {f"{Q}.lora_A.weight": torch.full((4, 64), torch.nan)}, "lora_A.weight holds NaN"),
        ({}, lambda t: t | {f"{Q}.lora_A.weight": torch.ones(4, 64, dtype=torch.int8)}, "int8"),
        ({}, lambda t: t | {"base_model.model.lm_head.weight": torch.ones(300, 64)}, "no embed_tokens.weight"),
        ({}, lambda t: {}, "no tensors"),
    ],
)
def test_what_does_not_fit_is_refused_by_name_and_changes_nothing(settings, change, message, llama, lora, tmp_path):
    folder, lm = shutil.copytree(lora.folder, tmp_path / "bad"), load(llama.folder)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    if change:
        save_file(change(load_file(lora.folder / weights.name)), weights)
    lm.load_adapter(lora.folder)
    with pytest.raises(ModelingError, match=message):
        lm.load_adapter(folder)
    assert_close(logits(lm), lora.logits(PROMPT))


@pytest.mark.parametrize("setup", [GPU_FLOAT32])
def test_nan_is_found_on_the_device(setup, llama, lora):
    tensors = load_file(lora.folder / "adapter_model.safetensors")
    tensors[f"{Q}.lora_B.weight"][3, 1] = torch.nan
    with pytest.raises(ModelingError, match="holds NaN"):
        load(llama.folder, setup).load_adapter(tensors, config=lora.folder)


def test_names(llama, lora):
    lm = load(llama.folder)
    lm.load_adapter(lora.folder, "tuned")
    for call, message in [
        (lambda: lm.set_adapter("tunde"), "Did you mean 'tuned'"),
        (lambda: lm.score([([5], [6])], adapter=["tuned", None]), "2 names for 1"),
        (lambda: lm.unload_adapter(None), "Unknown adapter"),
        (lambda: lm.load_adapter(llama.folder), "update_weights"),
    ]:
        with pytest.raises(ModelingError, match=message):
            call()
    stream = lm.stream("Hi", ignore_eos=True)
    next(stream)
    lm.unload_adapter("tuned")
    with pytest.raises(ModelingError, match="unloaded"):
        list(stream)
    assert lm.active_adapter is None
    assert_close(logits(lm), llama.logits(PROMPT))
    assert_idle(lm)
