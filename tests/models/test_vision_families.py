"""Each vision-language family against transformers: images of unequal size, beside text, in one batch."""

import functools

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from modeling.devices.cpu import Cpu
from modeling.engine.multimodal.inputs import vision_tower
from modeling.kernels.reference.packed import PackedWeight
from modeling.loading.model_config import ModelConfig
from modeling.loading.vision.tower import Tower
from tests.support.agreement import assert_close
from tests.support.families import read, without_choice, write
from tests.support.quantised import FP8, fp8
from tests.support.setups import (
    CPU_BFLOAT16,
    GPU_BFLOAT16,
    GPU_FLOAT32,
    INTERPRETED,
    OVERLAPPING,
    QUEUED,
    TORCH,
    assert_idle,
    load,
)
from tests.support.tiny import randomise, require_type, tokens
from tests.support.vision import (
    CONVERSATIONS,
    FAMILIES,
    SMALL,
    TALL,
    WIDE,
    assert_chats,
    config_of,
    load_oracle,
    save_vision,
    user,
)

NEW = 5
KINDS = ["idefics3", "qwen3_5", "gemma3", "mllama"]
"""One for each of the splice, M-RoPE beside recurrent state, bidirectional blocks and cross-attention."""


@pytest.fixture(scope="module")
def expected(vision):
    return functools.cache(lambda family: [vision(family).greedy(conversation, NEW) for conversation in CONVERSATIONS])


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_greedy_output(vision, expected, family, setup):
    tiny = vision(family)
    lm = load(tiny.folder, setup)
    assert_chats(lm, expected(family))
    assert_chats(lm, expected(family))

    # Mllama's processor takes no row without images, and Idefics3's takes no empty list of them.
    rows = [i for i in range(len(CONVERSATIONS)) if i != 1 or family != "mllama"]
    inputs = tiny.inputs(*(CONVERSATIONS[i] for i in rows)).to(lm.device)
    logits, output = lm(**inputs).logits.cpu(), lm.generate(**inputs, max_new_tokens=NEW, eos_token_id=None)
    for place, row in enumerate(rows):
        row_logits = tiny.logits(CONVERSATIONS[row])
        torch.testing.assert_close(logits[place, -len(row_logits) :], row_logits, atol=1e-4, rtol=1e-4)
        assert output[place, -NEW:].tolist() == expected(family)[row][0]


def test_llava_does_not_scale_the_logits_of_the_family_that_it_wraps(tmp_path):
    config = config_of("llava")
    config["text_config"] |= {"model_type": "cohere", "logit_scale": 0.5}
    oracle = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**config)).eval()
    randomise(oracle, 0)
    oracle.save_pretrained(tmp_path)
    prompt = torch.tensor([tokens(20, 0)])
    torch.testing.assert_close(load(tmp_path)(prompt).logits, oracle(prompt).logits, atol=1e-4, rtol=0)


def test_qwen3_vls_fp8_experts_as_published_stay_packed(vision, tmp_path):
    """Codes and scales are both stored as [experts, in, out]."""
    tiny = vision("qwen3_vl_moe")
    (config, weights), values = read(tiny.folder), {}
    for name, experts in tiny.oracle.state_dict().items():
        if ".experts." in name:
            stored, exact = zip(*(fp8("", expert, (16, 16)) for expert in experts), strict=True)
            weights[name] = torch.stack([expert[".weight"].mT for expert in stored])
            weights[f"{name}_scale_inv"] = torch.stack([expert[".weight_scale_inv"].mT for expert in stored])
            values[name.removeprefix("model.language_model.")] = torch.stack(exact)
    lm = load(write(tmp_path, config | {"quantization_config": FP8 | {"weight_block_size": [16, 16]}}, weights))
    assert values
    for name, exact in values.items():
        held = lm.model.get_parameter(name)
        assert isinstance(held, PackedWeight) and torch.equal(held.unpacked(), exact)


def test_qwen3_vls_experts_as_published(vision, tmp_path):
    tiny, prompt = vision("qwen3_vl_moe"), torch.tensor([tokens(20, 0)])
    config, weights = read(tiny.folder)
    state = tiny.oracle.state_dict()
    write(tmp_path, config, weights | {name: x.mT for name, x in state.items() if ".experts." in name})
    torch.testing.assert_close(load(tmp_path)(prompt).logits, tiny.oracle(prompt).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("setup", [QUEUED])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_accelerator_gives_the_tower_several_images_a_call(vision, expected, family, setup, monkeypatch):
    lm, calls = load(vision(family).folder, setup), []
    features = lm.model.vision.features
    monkeypatch.setattr(lm.model.vision, "features", lambda *given: calls.append(given) or features(*given))
    assert_chats(lm, expected(family))
    assert (len(calls) < lm.stats.computed_images) == (family != "mistral3")


@pytest.mark.parametrize("setup", [QUEUED, GPU_FLOAT32])
@pytest.mark.parametrize("family", [*KINDS, "qwen4_exp", "qwen3_vl", "mistral3", "gemma4"])
def test_chunks_preemption_and_cache_hits_fall_anywhere(vision, expected, family, setup):
    tiny = vision(family)
    longest = tiny.inputs(CONVERSATIONS[0]).input_ids.shape[1]
    lm = load(tiny.folder, setup, chunk_tokens=5 if longest < 200 else 23, max_cache_tokens=longest + NEW)
    assert_chats(lm, expected(family))

    inputs, whole = tiny.inputs(CONVERSATIONS[2]).to(lm.device), tiny.logits(CONVERSATIONS[2])
    first = int((inputs.input_ids[0] == tiny.oracle.config.image_token_id).nonzero()[0])
    for position in (first + 2, first - 1, first + 3, first + 1):  # Each finds the last in the cache, and ends early.
        found = lm(**inputs, logits_to_keep=torch.tensor([position])).logits[0, 0].cpu()
        torch.testing.assert_close(found, whole[position], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", KINDS)
def test_preempted_requests_resume(vision, family):
    tiny, conversations = vision(family), [user(SMALL, "A"), user("B", TALL), user(WIDE)]
    roomy = load(tiny.folder).chat(conversations, max_new_tokens=40, ignore_eos=True)
    lm = load(tiny.folder, max_cache_tokens=tiny.inputs(*conversations).attention_mask.sum().item() + 10)
    assert lm.chat(conversations, max_new_tokens=40, ignore_eos=True) == roomy and lm.stats.preemptions
    assert_idle(lm)


@pytest.mark.parametrize("family", KINDS)
def test_ten_questions_run_the_tower_and_the_images_tokens_once(vision, family):
    tiny = vision(family)
    lm, questions = load(tiny.folder), [user(WIDE, f"{i}?") for i in range(10)]
    alone = load(tiny.folder)
    alone.chat(questions[0], max_new_tokens=1)
    lm.chat(questions[:5], max_new_tokens=1)
    for question in questions[5:]:
        lm.chat(user(WIDE.copy(), question[0]["content"][1]["text"]), max_new_tokens=1)
    assert lm.stats.computed_images == alone.stats.computed_images > 0
    assert lm.stats.computed_tokens == alone.stats.computed_tokens + 9 * len("0?_assistant:")


@pytest.mark.slow
@pytest.mark.parametrize("setup", [INTERPRETED])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "mllama"])
def test_decoding_with_images_replays_graphs(vision, family, setup):
    tiny, conversations = vision(family), [user(SMALL, "?"), user("!")]
    lm = load(tiny.folder, setup)
    assert_chats(lm, [tiny.greedy(conversation, NEW) for conversation in conversations], conversations)
    decoding = [key for key in lm._engine.runner.graphs if key.mode.name == "DECODE"]
    assert any(any(key.extension_inputs) for key in decoding) == (family != "gemma3") and decoding


@pytest.mark.parametrize("setup", [OVERLAPPING, GPU_FLOAT32])
@pytest.mark.parametrize("family", ["qwen2_5_vl", *KINDS[1:]])
def test_speculation_and_sleep_change_nothing(vision, expected, family, setup):
    tiny = vision(family)
    lm = load(tiny.folder, setup, speculate="suffix", draft_tokens=2)
    for _ in range(2):  # The second time, the drafter knows the outputs.
        assert_chats(lm, expected(family))
        lm.sleep()
        assert not any(
            parameter.untyped_storage().nbytes() for parameter in vision_tower(lm._engine_even_asleep).parameters()
        )
        lm.wake()
    assert lm.stats.accepted_tokens


@pytest.mark.parametrize("family", ["gemma3", "mllama"])
def test_deterministic_results_do_not_depend_on_the_batch(vision, family):
    lm, options = load(vision(family).folder, deterministic=True), {"max_new_tokens": 2, "logprobs": True}
    together = lm.chat(CONVERSATIONS[1:4], **options)
    lm.flush_cache()
    assert [lm.chat(conversation, **options) for conversation in CONVERSATIONS[1:4]] == together
    assert together[1].logprobs == pytest.approx(vision(family).greedy(CONVERSATIONS[2], 2)[1], abs=1e-4)


@pytest.mark.parametrize("setup", [CPU_BFLOAT16, GPU_BFLOAT16])
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_as_close_as_transformers(family, setup, tmp_path):
    """Rounding flips close choices, in any implementation, so every expert and key is chosen here."""
    config = config_of(family)
    text = without_choice(config["text_config"])
    text |= {key: 512 for key in ("index_topk", "indexer_budget") if key in text}
    tiny = save_vision(tmp_path, family, config=config | {"text_config": text})
    inputs = tiny.inputs(CONVERSATIONS[0]).to(setup["device"])
    actual = load(tiny.folder, setup)(**inputs).logits[0]
    if family == "lfm3_vl":  # transformers leaves it to the caller to cast this tower's pixels.
        inputs = inputs.to(torch.bfloat16)
    with torch.no_grad():
        rival = load_oracle(tiny.folder, torch.bfloat16).to(setup["device"])(**inputs).logits[0]
    assert_close(actual, tiny.logits(CONVERSATIONS[0]), rival.float().cpu())


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_that_leaves_everything_to_its_defaults_can_be_built(family):
    """But for the indexer of `qwen4_exp`, which has no defaults, and without which transformers builds nothing."""
    require_type(family)
    text = {key: value for key, value in FAMILIES[family].text.items() if key.startswith("indexer")}
    text = text | {"indexer_head_dim": 256} if family == "qwen4_exp" else {}
    model = ModelConfig({"model_type": family, "vision_config": {}, "text_config": text}, "It").build()
    network = Tower(model.vision, None, Cpu(), torch.float32).network
    assert {name for name, _ in network.named_children()} == set(model.vision.modules)


@pytest.mark.parametrize("family", ["qwen3_vl", "mllama"])
def test_a_draft_model_sees_only_the_placeholders(vision, expected, family):
    lm = load(vision(family).folder, speculate=vision(family).folder, draft_tokens=2)
    assert_chats(lm, expected(family))
    assert 0 < lm.stats.accepted_tokens < lm.stats.drafted_tokens
