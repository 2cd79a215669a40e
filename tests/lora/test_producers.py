"""Folders in the layouts that trainers write. Each loads as the model that was trained, and sweeps."""

import json
import math
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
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


def torchtune(run, base, adapter, merged):
    return put(run / "epoch_0", merged, adapter)


def unmerged_beside_its_base(run, base, adapter, merged):
    return put(run / "checkpoint-5", base, adapter)


def merged_beside_its_adapter(run, base, adapter, merged):
    return put(run / "checkpoint-5", merged, adapter)


def named_adapter(run, base, adapter, merged):
    put(run / "checkpoint-5" / "policy", adapter)
    put(run / "checkpoint-5" / "ref", adapter, lora_alpha=1)
    save_tokenizer(run / "checkpoint-5")
    return run / "checkpoint-5"


def verl_lora(run, base, adapter, merged):
    actor = run / "global_step_5" / "actor"
    put(actor / "lora_adapter", adapter, lora_alpha=0)
    (put(actor / "huggingface", base) / "model.safetensors").unlink()
    (actor / "lora_train_meta.json").write_text('{"r": 4, "lora_alpha": 6}')
    (actor / "model_world_size_1_rank_0.pt").touch()
    return actor.parent


def verl_full(run, base, adapter, merged):
    put(run / "global_step_5" / "actor" / "huggingface", merged)
    return run / "global_step_5"


def verl_merger(run, base, adapter, merged):
    put(put(run, base) / "lora_adapter", adapter, base_model_name_or_path=None)
    return run


def llama_factory_pissa(run, base, adapter, merged):
    put(put(run, adapter, init_lora_weights="pissa") / "pissa_converted", adapter)
    return run


def axolotl_in_progress(run, base, adapter, merged):
    (put(run, adapter) / "adapter_model.safetensors").unlink()
    shutil.copy(base / "config.json", run)
    return put(run / "checkpoint-5", adapter)


def ms_swift(run, base, adapter, merged):
    return put(run / "v0-20250101-120000" / "checkpoint-5", adapter, lorap_emb_lr=1e-6)


def mlx_lm(run, base, adapter, merged):
    tensors = {
        name.removeprefix("base_model.model.").removesuffix(".weight").lower(): tensor.T.contiguous()
        for name, tensor in load_file(adapter / "adapter_model.safetensors").items()
    }
    run.mkdir()
    save_file(tensors, run / "adapters.safetensors")
    config = {"model": str(base), "fine_tune_type": "lora", "iters": 9, "lora_parameters": {"rank": 4, "scale": 1.5}}
    (run / "adapter_config.json").write_text(json.dumps(config))
    return run


@pytest.mark.parametrize(
    "layout",
    [
        *(ppo, torchtune, unmerged_beside_its_base, merged_beside_its_adapter, named_adapter),
        *(verl_lora, verl_full, verl_merger, axolotl_in_progress, ms_swift, mlx_lm, llama_factory_pissa),
    ],
)
def test_a_folder_loads_and_sweeps_as_the_model_that_was_trained(layout, llama, trained, tmp_path):
    adapter, merged = trained
    lm = load(layout(tmp_path / "run", llama.folder, adapter.folder, merged))
    assert_close(lm(torch.tensor([IDS])).logits[0], adapter.logits(IDS))
    result = modeling.sweep(tmp_path / "run", [lm.tokenizer.decode(IDS[1:])], device="cpu", progress=False)
    models = [adapter] if layout is verl_full else [llama, adapter]
    expected = [math.exp(-model.logprobs(IDS[:1], IDS[1:]).mean()) for model in models]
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


def test_what_verl_leaves_unfinished_is_refused_with_the_next_step(llama, trained, tmp_path):
    with pytest.raises(ModelingError, match="lora_alpha=0"):
        load(put(tmp_path / "merged" / "lora_adapter", trained[0].folder, lora_alpha=0))
    (actor := tmp_path / "global_step_1" / "actor").mkdir(parents=True)
    (actor / "model_world_size_2_rank_0.pt").touch()
    with pytest.raises(ModelingError, match=r"verl\.model_merger"):
        modeling.sweep(tmp_path, ["text"], device="cpu")


@pytest.mark.parametrize("trainer", ["axolotl", "ms-swift"])
def test_qlora_is_known_from_the_trainers_files(trainer, llama, trained, tmp_path):
    checkpoint = put(tmp_path / "checkpoint-1", trained[0].folder)
    if trainer == "axolotl":
        declared = {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}
        (put(tmp_path, trained[0].folder) / "config.json").write_text(json.dumps(LLAMA | declared))
    else:
        (checkpoint / "args.json").write_text('{"quant_method": "bnb", "quant_bits": 4, "bnb_4bit_quant_type": "nf4"}')
    models = load(checkpoint), load(trained[0].folder, quantize="nf4"), load(trained[0].folder)
    recorded, asked, plain = (lm.score([([1], IDS)]) for lm in models)
    assert recorded == asked != plain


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
