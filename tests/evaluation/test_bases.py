"""The model that is measured is the one that was trained: on a merged earlier stage, or on a quantised base."""

import copy
import json
import math
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer, TrainingArguments

import modeling
from modeling import ModelingError
from modeling.integrations.live_model import LiveModel
from modeling.integrations.trainer import EvaluationCallback
from modeling.loading.source import Source
from modeling.lora.files import open_adapter
from modeling.lora.provenance import PROVENANCE_FILE, continues
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_close
from tests.support.setups import load
from tests.support.tiny import LLAMA, Tiny, load_oracle, save_tiny, save_tokenizer
from tests.support.vision import load_oracle as vision_oracle
from tests.support.vision import picture, user

TEXT, IDS = "some text", [1, 40, 50, 60, 70]
OPTIONS = {"device": "cpu", "progress": False}


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))


def train(model, folder, tokenizer_folder, *callbacks):
    """Returns the live model's perplexity."""
    ids = AutoTokenizer.from_pretrained(tokenizer_folder)(TEXT).input_ids
    settings = TrainingArguments(folder, max_steps=2, save_steps=2, learning_rate=1e-2, use_cpu=True, report_to="none")
    trainer = Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids}], callbacks=list(callbacks))
    trainer.train()
    trainer.save_model()
    return math.exp(-Tiny(None, model.eval()).logprobs(ids[:1], ids[1:]).mean())


def perplexities(run, **options):
    return [row.metrics["perplexity"] for row in modeling.sweep(run, [TEXT], **options, **OPTIONS).rows]


@pytest.mark.parametrize(
    "settings",
    [{}, {"use_dora": True}, {"resize": 270, "modules_to_save": ["embed_tokens", "lm_head"]}],
    ids=["lora", "dora", "resized"],
)
def test_a_base_that_is_an_adapter_is_merged_first(llama, tmp_path, settings):
    merged = save_adapter(llama.folder, tmp_path / "sft", **settings).oracle.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    second = save_adapter(tmp_path / "merged", tmp_path / "dpo", 1)
    ids = [*IDS, merged.config.vocab_size - 1]
    with load(second.folder, base=tmp_path / "sft") as lm:
        assert_close(lm(torch.tensor([ids])).logits[0], second.logits(ids))
        assert_close(lm(torch.tensor([ids]), adapter=None).logits[0], Tiny(None, merged).logits(ids))
        assert "merged into the base" in lm.explain()


def test_adapters_that_name_each_other_are_refused(llama, tmp_path):
    config = save_adapter(llama.folder, tmp_path).folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(tmp_path)}))
    with pytest.raises(ModelingError, match="name each other"):
        load(tmp_path)


def test_a_second_stage_on_a_merged_adapter_is_found_or_asked_for(llama, tmp_path):
    sft, run, callback = save_adapter(llama.folder, tmp_path / "sft"), tmp_path / "run", EvaluationCallback([TEXT])
    live = train(with_lora(sft.oracle.merge_and_unload()), run, llama.folder, callback)
    first, last = (entry["eval_perplexity"] for entry in callback.history)
    expected = pytest.approx([first, live, live], rel=1e-3)
    assert last == pytest.approx(live, rel=1e-3) and perplexities(run, baseline=sft.folder) == expected
    for attempt in (perplexities, load):
        with pytest.raises(ModelingError, match=r"trained on other weights.*base="):
            attempt(run)

    assert "other frozen weights" in modeling.sweep(run, [TEXT], base=llama.folder, **OPTIONS).notes[0]

    for record in run.rglob(PROVENANCE_FILE):
        record.unlink()
    with pytest.raises(ModelingError, match=r"does not continue the baseline.*base="):
        perplexities(run, baseline=sft.folder)
    assert perplexities(run, baseline=sft.folder, base=sft.folder) == perplexities(run, base=sft.folder) == expected


def test_a_merged_stage_is_recognised_where_checkpoints_name_their_weights_in_another_way(vision, tmp_path):
    base = vision("gemma3").folder
    first = get_peft_model(vision_oracle(base), LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    first.save_pretrained(tmp_path / "sft")
    second = get_peft_model(first.merge_and_unload(), LoraConfig(r=4, target_modules=["v_proj"]))
    provenance, stage = LiveModel(None, {}, sleeps=False).provenance(second), open_adapter(Source(tmp_path / "sft"))
    assert provenance.fits(Source(base), [stage]) and not provenance.fits(Source(base), [])
    second.save_pretrained(tmp_path / "dpo")
    tiny, conversation = vision("gemma3"), [user(picture(20, 20), "What?")]
    with torch.no_grad():
        expected = second(**(inputs := tiny.inputs(conversation))).logits[0, -1]
    assert_close(load(tmp_path / "dpo", base=tmp_path / "sft")(**inputs).logits[0, -1], expected)


def test_a_run_that_continues_its_baseline_or_is_known_to_be_its_sibling_stays_on_the_plain_base(llama, tmp_path):
    sft = save_adapter(llama.folder, tmp_path / "sft").folder
    continued = PeftModel.from_pretrained(load_oracle(llama.folder), sft, is_trainable=True)
    live = train(continued, tmp_path / "continued", llama.folder)
    assert perplexities(tmp_path / "continued", baseline=sft)[-1] == pytest.approx(live, rel=1e-3)
    live = train(with_lora(load_oracle(llama.folder)), tmp_path / "sibling", llama.folder, EvaluationCallback([TEXT]))
    assert perplexities(tmp_path / "sibling", baseline=sft)[-1] == pytest.approx(live, rel=1e-3)


@pytest.mark.parametrize(("steps", "rate"), [(2, 1e-2), (8, 1e-3), (20, 3e-3)])
def test_two_stages_with_one_seed_and_one_text_are_told_from_a_continued_run(llama, tmp_path, steps, rate):
    def trained(model, name):
        optimiser, ids = torch.optim.AdamW(model.parameters(), rate), torch.tensor([IDS])
        for _ in range(steps):
            model(ids, labels=ids).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        model.save_pretrained(tmp_path / name)
        return open_adapter(Source(tmp_path / name))

    def fresh(model):
        torch.manual_seed(42)
        return with_lora(model)

    first = trained(model := fresh(load_oracle(llama.folder)), "first")
    assert continues(trained(copy.deepcopy(model), "continued"), first)
    assert not continues(trained(fresh(model.merge_and_unload()), "second"), first)


def test_the_record_of_an_earlier_training_in_the_folder_is_passed_over(llama, tmp_path):
    merged = save_adapter(llama.folder, tmp_path / "sft").oracle.merge_and_unload()
    train(with_lora(merged), tmp_path / "run", llama.folder, EvaluationCallback([TEXT]))
    later = save_adapter(llama.folder, tmp_path / "later", 3)
    shutil.copy(tmp_path / "run" / PROVENANCE_FILE, later.folder)
    assert_close(load(later.folder)(torch.tensor([IDS])).logits[0], later.logits(IDS))


def test_full_checkpoints_learn_their_base_from_the_callback(llama, tmp_path):
    train(load_oracle(llama.folder), tmp_path, llama.folder, callback := EvaluationCallback([TEXT]))
    assert perplexities(tmp_path)[:2] == pytest.approx(
        [entry["eval_perplexity"] for entry in callback.history], rel=1e-3
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"bnb_4bit_quant_type": "nf4"},
        {"bnb_4bit_use_double_quant": True},
        {"bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": ["lm_head", "down_proj"]},
    ],
    ids=["nf4", "fp4", "some layers"],
)
def test_under_qlora_the_callback_and_the_sweep_measure_the_quantised_model(settings, tmp_path):
    pytest.importorskip("bitsandbytes")
    save_tokenizer(base := save_tiny(tmp_path / "base", LLAMA | {"intermediate_size": 128}).folder)
    quantised = BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=quantised, device_map="cpu")
    for module in model.modules():  # On some CPUs, its inference path repacks the weights and rounds to bfloat16.
        module.support_avx512bf16_for_cpu = False
    live = train(with_lora(model), tmp_path / "run", base, callback := EvaluationCallback([TEXT]))
    assert callback.history[-1]["eval_perplexity"] == pytest.approx(live, rel=1e-3)
    assert perplexities(tmp_path / "run")[-1] == pytest.approx(live, rel=1e-3)
    assert perplexities(tmp_path / "run", base=base, quantize="int8")[-1] != pytest.approx(live, rel=1e-2)
