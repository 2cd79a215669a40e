"""Folders put together in the layouts of trainers, for what `test_real_runs.py` does not hold."""

import json
import math
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import modeling
from modeling import ModelingError
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_close
from tests.support.setups import load
from tests.support.tiny import LLAMA, load_oracle, save_tiny, save_tokenizer

IDS = [1, 40, 50, 60]


@pytest.fixture(scope="module")
def trained(llama, tmp_path_factory):
    """An adapter, and the folder of the model that it makes when it is merged."""
    folder = tmp_path_factory.mktemp("trained")
    adapter = save_adapter(llama.folder, folder / "adapter")
    PeftModel.from_pretrained(load_oracle(llama.folder), adapter.folder).merge_and_unload().save_pretrained(
        folder / "m"
    )
    save_tokenizer(folder / "m")
    return adapter, folder / "m"


def put(folder, *sources, **config):
    for source in sources:
        shutil.copytree(source, folder, dirs_exist_ok=True)
    if config:
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def ppo(run, base, adapter, merged):
    torch.save({"v_head.summary.weight": torch.ones(1, 64)}, put(run / "checkpoint-5", adapter) / "pytorch_model.bin")
    return run / "checkpoint-5"


def unmerged_beside_its_base(run, base, adapter, merged):
    return put(run / "checkpoint-5", base, adapter)


def merged_beside_its_adapter(run, base, adapter, merged):
    return put(run / "checkpoint-5", merged, adapter)


def named_adapter(run, base, adapter, merged):
    put(run / "checkpoint-5" / "policy", adapter)
    put(run / "checkpoint-5" / "ref", adapter, lora_alpha=1)
    save_tokenizer(run / "checkpoint-5")
    return run / "checkpoint-5"


def older_verl(run, base, adapter, merged):
    actor = run / "global_step_5" / "actor"
    put(actor / "lora_adapter", adapter, lora_alpha=0)
    (put(actor / "huggingface", base) / "model.safetensors").unlink()
    (actor / "lora_train_meta.json").write_text('{"r": 4, "lora_alpha": 6}')
    (actor / "model_world_size_1_rank_0.pt").touch()
    return actor.parent


def axolotl_in_progress(run, base, adapter, merged):
    (put(run, adapter) / "adapter_model.safetensors").unlink()
    shutil.copy(base / "config.json", run)
    return put(run / "checkpoint-5", adapter)


@pytest.mark.parametrize(
    "layout",
    [ppo, unmerged_beside_its_base, merged_beside_its_adapter, named_adapter, older_verl, axolotl_in_progress],
)
def test_a_folder_loads_and_sweeps_as_the_model_that_was_trained(layout, llama, trained, tmp_path):
    adapter, merged = trained
    lm = load(layout(tmp_path / "run", llama.folder, adapter.folder, merged))
    assert_close(lm(torch.tensor([IDS])).logits[0], adapter.logits(IDS))
    result = modeling.sweep(tmp_path / "run", [lm.tokenizer.decode(IDS[1:])], device="cpu", progress=False)
    expected = [math.exp(-model.logprobs(IDS[:1], IDS[1:]).mean()) for model in (llama, adapter)]
    assert [row.metrics["perplexity"] for row in result.rows] == pytest.approx(expected, rel=1e-3)
    assert not result.failures


def test_where_the_base_is_out_of_reach_torchtune_is_known_and_others_are_asked(llama, trained, tmp_path):
    (adapter, merged), lost = trained, {"base_model_name_or_path": str(tmp_path / "gone")}
    epoch, other = (
        put(tmp_path / "epoch_1", merged, adapter.folder, **lost),
        put(tmp_path / "x", llama.folder, adapter.folder, **lost),
    )
    with pytest.raises(ModelingError, match=r"both full weights.*base="):
        load(other)
    for lm in (load(epoch), load(epoch, base=llama.folder), load(other, base=other)):
        assert_close(lm(torch.tensor([IDS])).logits[0], adapter.logits(IDS))


def test_an_adapter_that_may_not_be_the_trained_one_is_never_taken_in_silence(llama, trained, tmp_path):
    stale = put(tmp_path / "stale", save_tiny(tmp_path / "other", LLAMA, 7).folder, trained[0].folder)
    with pytest.raises(ModelingError, match="both full weights"):
        modeling.sweep(stale, ["text"], base=llama.folder, device="cpu")
    put(put(tmp_path / "two", trained[0].folder) / "stage2", trained[0].folder)
    with pytest.warns(UserWarning, match="not for stage2 below it"):
        load(tmp_path / "two")


def test_of_two_adapters_the_one_that_changes_in_the_run_is_the_trained_one(llama, trained, tmp_path):
    adapter, frozen = trained[0], save_adapter(llama.folder, tmp_path / "frozen", target_modules=["q_proj"])
    earlier = save_adapter(llama.folder, tmp_path / "earlier", target_modules=["v_proj"])
    for name, (changing, constant) in {"second": ("stage2", "."), "default": (".", "stage1")}.items():
        for folder, state in ("checkpoint-1", earlier), ("checkpoint-2", adapter), (".", adapter):
            put(tmp_path / name / folder / changing, state.folder)
            put(tmp_path / name / folder / constant, frozen.folder)
        for folder in ("checkpoint-2", "."):
            assert_close(load(tmp_path / name / folder)(torch.tensor([IDS])).logits[0], adapter.logits(IDS))
    shutil.rmtree(tmp_path / "second" / "checkpoint-1")
    with pytest.raises(ModelingError, match='"default" and stage2'):
        load(tmp_path / "second" / "checkpoint-2")
    (lm := load(llama.folder)).load_adapter(tmp_path / "second" / "checkpoint-2")
    assert_close(lm(torch.tensor([IDS])).logits[0], frozen.logits(IDS))


def test_what_verl_leaves_unfinished_is_refused_with_the_next_step(llama, trained, tmp_path):
    with pytest.raises(ModelingError, match="lora_alpha=0"):
        load(put(tmp_path / "merged" / "lora_adapter", trained[0].folder, lora_alpha=0))
    (actor := tmp_path / "global_step_1" / "actor").mkdir(parents=True)
    (actor / "model_world_size_2_rank_0.pt").touch()
    with pytest.raises(ModelingError, match=r"verl\.model_merger"):
        modeling.sweep(tmp_path, ["text"], device="cpu")


def test_a_reward_adapter_passes_over_the_padding_that_trl_chose(tmp_path):
    trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
    base = save_tiny(tmp_path / "base", LLAMA | {"pad_token_id": None}).folder
    tokenizer = save_tokenizer(base)
    tokenizer.pad_token = None
    tokenizer.save_pretrained(base)
    trainer = trl.RewardTrainer(
        AutoModelForSequenceClassification.from_pretrained(base, num_labels=1),
        trl.RewardConfig(tmp_path / "run", max_steps=1, learning_rate=1e-2, use_cpu=True, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_list([{"chosen": "Yes", "rejected": "No"}]),
        processing_class=AutoTokenizer.from_pretrained(base),
        peft_config=peft.LoraConfig(r=4, target_modules=["q_proj"], task_type="SEQ_CLS"),
    )
    trainer.train()
    ids = tokenizer("Yes</s>").input_ids
    with torch.no_grad():
        expected = trainer.model.eval()(torch.tensor([ids])).logits
    assert ids[-1] == trainer.model.config.pad_token_id
    assert_close(load(tmp_path / "run" / "checkpoint-1").classify([ids]), expected)
