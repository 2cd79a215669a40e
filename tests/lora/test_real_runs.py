"""Folders that the trainers themselves wrote. Each loads as the model that was trained, and sweeps, or is refused."""

import json
import math
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import modeling
from modeling import ModelingError
from tests.lora.producers.archive import unpack
from tests.lora.producers.recording import IDS
from tests.support.setups import load

LANGUAGE_MODELS = [
    *("axolotl/lora", "axolotl/qlora", "axolotl/qlora/checkpoint-1", "axolotl/relora", "llama_factory/lora"),
    *("llama_factory/pissa", "mlx_lm/dora", "mlx_lm/experts", "ms_swift/pissa/*/checkpoint-2"),
    *("ms_swift/qlora/*/checkpoint-2", "torchtune/lora/epoch_0", "unsloth/rank_major", "unsloth/grouped_by_expert"),
    *("verl/full/global_step_1", "verl/lora/global_step_1", "verl/lora_merged", "peft_0_18"),
]


class Runs:
    def __init__(self, root):
        self.root, self._expected = root, json.loads((root / "expected.json").read_text())

    def __call__(self, pattern):
        (path,) = self.root.glob(pattern)
        return path

    def expected(self, pattern):
        return self._expected[self(pattern).relative_to(self.root).as_posix()]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(unpack(tmp_path_factory.mktemp("runs")))


def logprobs(lm):
    return pytest.approx(lm.score([(IDS[:1], IDS[1:])])[0].token_logprobs, abs=1e-4)


@pytest.mark.parametrize("folder", LANGUAGE_MODELS)
def test_a_folder_loads_as_the_model_that_was_trained(runs, folder):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert runs.expected(folder) == logprobs(load(runs(folder)))


@pytest.mark.parametrize(
    ("run", "rows"),
    [
        ("axolotl/qlora", ["checkpoint-1", "checkpoint-2"]),
        ("llama_factory/lora", ["checkpoint-1", "checkpoint-2"]),
        ("mlx_lm/lora", ["0000002_adapters.safetensors", ""]),
        ("ms_swift/pissa", ["*/checkpoint-1", "*/checkpoint-2"]),
        ("torchtune/adapter_only", ["epoch_0", "epoch_1"]),
        ("torchtune/lora", ["epoch_0"]),
        ("verl/lora", ["global_step_1"]),
    ],
)
def test_a_run_sweeps(runs, run, rows):
    text = load(runs("base")).tokenizer.decode(IDS[1:-1])  # The last is half a character.
    result = modeling.sweep(runs(run), [text], device="cpu", dtype="float32", progress=False)
    expected = [math.exp(-sum(runs.expected(f"{run}/{row}".rstrip("/"))[:-1]) / (len(IDS) - 2)) for row in rows]
    assert not result.failures and result.rows[0].name == "base"
    assert [row.metrics["perplexity"] for row in result.rows[1:]][: len(rows)] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "folder", ["llama_factory/reward/checkpoint-1", "llama_factory/full_reward", "ms_swift/reward/*/checkpoint-2"]
)
def test_a_reward_model_classifies(runs, folder):
    assert load(runs(folder)).classify([IDS])[0].tolist() == pytest.approx(runs.expected(folder), abs=1e-4)


def test_a_value_head_follows_its_adapter_or_weights(runs):
    lm, folders = load(runs("base")), ["llama_factory/reward/checkpoint-1", "llama_factory/reward"]
    names = [lm.load_adapter(runs(folder), name=folder) for folder in folders]
    expected = [runs.expected(folder)[0] for folder in folders]
    assert lm.classify([IDS] * 2, adapter=names)[:, 0].tolist() == pytest.approx(expected, abs=1e-4)
    assert len(lm.complete([IDS], max_new_tokens=2)[0].token_ids) == 2  # PPO saves a value head beside its policy.

    lm.update_weights(runs("llama_factory/full_reward"))
    rewards = lm.classify([IDS, [*IDS, 0]], adapter=None)[:, 0].tolist()
    assert rewards[:1] == pytest.approx(runs.expected("llama_factory/full_reward"), abs=1e-4)
    assert rewards[1] != pytest.approx(rewards[0], abs=1e-2)  # LLaMA-Factory does not pass over a padding token.
    with pytest.raises(ModelingError, match="of shapes"):
        lm.update_weights({"v_head.summary.weight": torch.ones(1, 3), "v_head.summary.bias": torch.ones(1)})
    lm.update_weights(runs("base"))
    with pytest.raises(ModelingError, match="classify needs"):
        lm.classify([IDS], adapter=None)


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        *((f"axolotl/relora/checkpoint-{step}", "ReLoRA") for step in (2, 3, 4)),
        ("llama_factory/pissa/checkpoint-1", "pissa"),
        ("mlx_lm/embedding", "mlx_lm.fuse"),
        ("mlx_lm/full", "mlx_lm.fuse"),
        ("torchtune/dora/epoch_0", "lora_magnitude_vector"),
        ("verl/shards/global_step_1", "model_merger merge .*actor/huggingface"),
        ("verl/lora_unmerged/global_step_1", "model_merger"),
    ],
)
def test_what_is_not_the_trained_model_is_refused(runs, folder, message):
    with pytest.raises(ModelingError, match=message):
        load(runs(folder))


def test_older_unsloth_grouped_the_columns_of_experts_and_did_not_say_so(runs, tmp_path):
    folder = shutil.copytree(runs("unsloth/grouped_by_expert"), tmp_path / "older")
    config = json.loads((folder / "adapter_config.json").read_text())
    del (
        config["lora_B_layout"],
        config["unsloth_fused_expert_lora"],
        config["auto_mapping"]["unsloth_fused_expert_lora"],
    )
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = folder / "adapter_model.safetensors"
    save_file({name: tensor.flatten(1).clone() for name, tensor in load_file(weights).items()}, weights)
    assert runs.expected("unsloth/grouped_by_expert") == logprobs(load(folder))


def test_qlora_is_known_from_the_settings_above_the_checkpoints(runs, tmp_path):
    checkpoint = shutil.copytree(runs("axolotl/qlora/checkpoint-1"), tmp_path / "checkpoint-1")
    (settings := tmp_path / "training_args.yaml").write_text("quantization_bit: 4\nquantization_method: bnb\n")
    assert runs.expected("axolotl/qlora/checkpoint-1") == logprobs(load(checkpoint))
    settings.unlink()
    (tmp_path / "torchtune_config.yaml").write_text("model:\n  _component_: torchtune.models.llama2.qlora_llama2_7b\n")
    with pytest.raises(ModelingError, match="torchao's NF4"):
        load(checkpoint)
