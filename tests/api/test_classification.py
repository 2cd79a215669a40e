"""Reward models and classifiers, made and judged by transformers, peft and TRL."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import modeling
from modeling import ModelingError
from tests.support import stateful
from tests.support.families import CONFIGS
from tests.support.setups import GPU_FLOAT32, TORCH, load
from tests.support.tiny import LLAMA, randomise, require_type, save_tokenizer, tokens

INPUTS = [tokens(30, 0), tokens(3, 1), [*tokens(30, 0)[:20], 7], [*tokens(5, 2), 3, 3], [3], tokens(30, 0)]
"""3 is the pad token."""


def save_classifier(folder, config, labels):
    config = AutoConfig.for_model(**config | {"pad_token_id": 3}, num_labels=labels)
    model = AutoModelForSequenceClassification.from_config(config, attn_implementation="eager").eval()
    randomise(model, labels)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def assert_equals(found, model, inputs):
    expected = torch.cat([model(torch.tensor([ids])).logits for ids in inputs])
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize(
    ("family", "labels"),
    [("llama", 1), ("gpt2", 2), ("gemma2", 3), ("qwen3_moe", 1), ("deepseek_v3", 2), ("fallback", 1), ("fallback", 3)],
)
def test_logits_equal_those_of_transformers(family, labels, setup, tmp_path):
    config = LLAMA | {"model_type": "phi"} if family == "fallback" else CONFIGS[family]
    model, lm = save_classifier(tmp_path, config, labels), load(tmp_path, setup)
    assert_equals(lm.classify(INPUTS), model, INPUTS)
    randomise(model, 9)
    lm.update_weights(model.state_dict())
    assert_equals(lm.classify(INPUTS), model, INPUTS)
    assert lm.classify([]).shape == (0, labels)


@pytest.mark.slow
def test_a_multimodal_checkpoint_classifies_text(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "gemma3", "text_config": CONFIGS["gemma3_text"], "vision_config": vision}
    model = save_classifier(tmp_path, config, 3)
    assert_equals(load(tmp_path).classify(INPUTS[:3]), model, INPUTS[:3])


def test_qwen4_classifies_the_mean_of_its_streams(tmp_path):
    require_type("qwen4_text")
    model = save_classifier(tmp_path, stateful.CONFIGS["qwen4_text"] | {"model_type": "qwen4_text"}, 2)
    assert_equals(load(tmp_path).classify(INPUTS), model, INPUTS)


def test_texts_and_conversations_share_their_start_and_nothing_else_is_computed(llama, tmp_path):
    model, tokenizer = save_classifier(tmp_path, LLAMA, 1), save_tokenizer(tmp_path)
    question, lm = {"role": "user", "content": "Why? " * 20}, load(tmp_path)
    chats = [[question, {"role": "assistant", "content": text}] for text in ("So.", "No.", "Because.")]
    ids = [*tokenizer.apply_chat_template(chats)["input_ids"], tokenizer.encode("Text")]
    assert_equals(lm.classify([*chats, "Text"]), model, ids)
    assert lm.stats.computed_tokens <= len({tuple(row[: i + 1]) for row in ids for i in range(len(row))})
    for call, message in (
        (lambda: lm.complete(["a"]), "only classify or embed"),
        (lambda: lm.classify(chats[0]), "input 0"),
        (lambda: load(llama.folder).classify(["a"]), "needs a ...ForSequenceClassification"),
        (lambda: load(llama.folder).update_weights(tmp_path), "only one is a classifier"),
    ):
        with pytest.raises(ModelingError, match=message):
            call()


@pytest.mark.parametrize("base", ["language model", "classifier"])
def test_adapters_bring_their_own_heads(base, llama, tmp_path):
    folder = llama.folder if base == "language model" else tmp_path / "base"
    save_classifier(tmp_path / "base", LLAMA, 2)
    lm, models = load(folder), []
    for seed in (0, 1):
        torch.manual_seed(seed)
        config = LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False)
        models.append(get_peft_model(AutoModelForSequenceClassification.from_pretrained(folder), config).eval())
        models[-1].score.modules_to_save.default.weight.data.normal_()
        models[-1].save_pretrained(tmp_path / str(seed))
        lm.load_adapter(tmp_path / str(seed), str(seed))
    found = lm.classify(INPUTS[:2] * 2, adapter=["0", "0", "1", "1"])
    for logits, model in zip(found.split(2), models, strict=True):
        assert_equals(logits, model, INPUTS[:2])
    with pytest.raises(ModelingError, match="only classify or embed"):
        lm.score([([1], [2])])


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.slow
def test_what_trls_reward_trainer_saves(lora, llama, tmp_path):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    rows = datasets.Dataset.from_list([{"chosen": "good", "rejected": "bad"}] * 2)
    settings = trl.RewardConfig(tmp_path, max_steps=2, learning_rate=1e-2, use_cpu=True, bf16=False, report_to="none")
    adapter = LoraConfig(task_type="SEQ_CLS") if lora else None
    trainer = trl.RewardTrainer(str(llama.folder), settings, train_dataset=rows, peft_config=adapter)
    trainer.train()
    lm, tokenizer = modeling.from_pretrained(tmp_path / "checkpoint-2"), AutoTokenizer.from_pretrained(llama.folder)
    assert_equals(lm.classify(["good</s>", "bad"]), trainer.model.eval(), tokenizer(["good</s>", "bad"]).input_ids)
