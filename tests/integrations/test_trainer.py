import math

import pytest
import torch
from transformers import AutoTokenizer, EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

from modeling import ModelingError
from modeling.integrations.live_model import LiveModel
from modeling.integrations.trainer import EvaluationCallback
from tests.support.adapters import live_adapter
from tests.support.families import CONFIGS
from tests.support.tiny import Tiny, load_oracle, save_tiny, save_tokenizer


@pytest.mark.parametrize("kind", ["full", "adapter", "resized adapter"])
def test_the_callback_evaluates_the_live_model(kind, llama, tmp_path):
    ids = AutoTokenizer.from_pretrained(llama.folder)("some text").input_ids
    model = (
        load_oracle(llama.folder) if kind == "full" else live_adapter(llama.folder, resize=270 * (kind != "adapter"))
    )
    callback = EvaluationCallback(["some text"])
    settings = TrainingArguments(
        tmp_path, max_steps=3, save_steps=2, learning_rate=1e-2, use_cpu=True, report_to="none"
    )
    trainer = Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids}], callbacks=[callback])
    trainer.train()
    assert [entry["step"] for entry in callback.history] == [0, 2, 3]
    first, _, last = (entry["eval_perplexity"] for entry in callback.history)
    assert last == pytest.approx(math.exp(-Tiny(None, model.eval()).logprobs(ids[:1], ids[1:]).mean()), rel=1e-4)
    assert last < first / 2 and callback.history[1] in trainer.state.log_history


def test_the_callback_follows_lora_on_experts(tmp_path):
    folder = save_tiny(tmp_path / "base", CONFIGS["qwen3_moe"] | {"vocab_size": 260}).folder
    ids, model = save_tokenizer(folder)("some text").input_ids, live_adapter(folder)
    settings = TrainingArguments(tmp_path, max_steps=2, learning_rate=1e-2, use_cpu=True, report_to="none")
    callback = EvaluationCallback(["some text"])
    Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids}], callbacks=[callback]).train()
    loss = -Tiny(None, model.eval()).logprobs(ids[:1], ids[1:]).mean()
    assert callback.history[-1]["eval_perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)


class Logger(TrainerCallback):
    """Stands where TensorBoard's callback does: before the user's."""

    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **_):
        self.logs.append((state.global_step, dict(logs)))


def test_loggers_early_stopping_and_the_best_model_follow_the_callbacks_metric(llama, tmp_path):
    ids = AutoTokenizer.from_pretrained(llama.folder)("some text").input_ids
    logger, rows, scores = Logger(), [{"input_ids": ids, "labels": ids}], iter([1, 2, 5, 4, 3, 7])
    callback = EvaluationCallback(["Hi"], scorer=lambda *_: {"mine": next(scores)}, max_new_tokens=1)
    steps = {"max_steps": 9, "save_steps": 1, "logging_steps": 1, "eval_strategy": "steps"}
    best = {"metric_for_best_model": "mine", "load_best_model_at_end": True}
    settings = TrainingArguments(tmp_path, use_cpu=True, report_to="none", **steps, **best)
    callbacks = [logger, EarlyStoppingCallback(2), callback]
    trainer = Trainer(load_oracle(llama.folder), settings, train_dataset=rows, eval_dataset=rows, callbacks=callbacks)
    trainer.train()
    assert (trainer.state.global_step, trainer.state.best_global_step, trainer.state.best_metric) == (4, 2, 5)
    assert [(step, logs["eval_mine"]) for step, logs in logger.logs if "eval_mine" in logs] == [
        *enumerate([1, 2, 5, 4, 3])
    ]
    assert [step for step, logs in logger.logs if "loss" in logs] == [1, 2, 3, 4]
    assert trainer.evaluate()["eval_mine"] == 7

    trainer.args.metric_for_best_model = "perplexity"
    trainer.add_callback(EvaluationCallback(["some text"]))
    trainer.remove_callback(callback)
    with pytest.raises(ModelingError, match="greater_is_better=False"):
        trainer.train()


def test_dpo_continues_an_adapter_beside_its_reference_on_a_base_that_was_changed(llama, tmp_path):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    model, tokenizer = live_adapter(llama.folder), AutoTokenizer.from_pretrained(llama.folder)
    model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight.mul_(2)
    pairs = datasets.Dataset.from_list([{"prompt": "Say:", "chosen": " yes", "rejected": " no"}] * 2)
    settings = trl.DPOConfig(tmp_path, max_steps=2, learning_rate=1e-2, use_cpu=True, bf16=False, report_to="none")
    callback, ids = EvaluationCallback(["some text"]), tokenizer("some text").input_ids
    trl.DPOTrainer(model, args=settings, train_dataset=pairs, processing_class=tokenizer, callbacks=[callback]).train()
    assert set(model.peft_config) == {"default", "ref"}
    for name, entry in zip(("ref", "default"), callback.history, strict=True):
        model.set_adapter(name)
        loss = -Tiny(None, model.eval()).logprobs(ids[:1], ids[1:]).mean()
        assert entry["eval_perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)


def short_training(llama, folder, callbacks, **settings):
    rows = [{"input_ids": [1, 40, 50], "labels": [1, 40, 50]}]
    arguments = TrainingArguments(folder, max_steps=3, save_steps=1, use_cpu=True, report_to="none", **settings)
    trainer = Trainer(load_oracle(llama.folder), arguments, train_dataset=rows, eval_dataset=rows, callbacks=callbacks)
    trainer.train()
    return trainer


def test_a_failed_evaluation_is_reported_and_ends_no_training(llama, tmp_path, capsys):
    scores = iter([1, 2, None, 3])

    def mine(row, output):
        if (score := next(scores)) is None:
            raise TimeoutError
        return score

    callback = EvaluationCallback(["Hi"], scorer=mine, max_new_tokens=1, chat=False)
    best = {"metric_for_best_model": "mine", "load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1}
    trainer = short_training(llama, tmp_path, [callback, EarlyStoppingCallback(1)], **best)
    assert (trainer.state.global_step, trainer.state.best_metric) == (3, 3) and (tmp_path / "checkpoint-2").is_dir()
    assert [entry["step"] for entry in callback.history] == [0, 1, 3] and "TimeoutError" in callback.failures[2]
    assert "step 2: the evaluation on The data failed, and training goes on" in capsys.readouterr().err


def test_two_callbacks_keep_their_metrics_apart(llama, tmp_path):
    (data := tmp_path / "held-out.txt").write_text("other text")
    callbacks = [EvaluationCallback(texts) for texts in (["one"], data, ["three"])] + [
        EvaluationCallback(["4"], name="x")
    ]
    log = short_training(llama, tmp_path / "run", callbacks).state.log_history
    last = {name: value for entry in log if entry["step"] == 3 for name, value in entry.items() if "perplexity" in name}
    assert list(last) == ["eval_perplexity", "eval_held_out_perplexity", "eval_data2_perplexity", "eval_x_perplexity"]
    assert len(set(last.values())) == 4


def test_a_note_appears_whenever_it_is_new(llama, tmp_path, capsys, monkeypatch):
    notes = iter([["early"], ["early"], ["early", "late"], ["late"]])
    monkeypatch.setattr("modeling.evaluation.tasks.task.Task.diagnostics", lambda *_: next(notes))
    short_training(llama, tmp_path, [EvaluationCallback(["one"])])
    lines = [line.partition(": perplexity")[0] for line in capsys.readouterr().out.splitlines() if "{" not in line]
    assert lines == ["note: early", "step 0", "step 1", "note: late", "step 2", "step 3"]


def test_on_a_device_that_we_lack_the_copy_runs_on_the_cpu(llama, monkeypatch):
    model = load_oracle(llama.folder)
    monkeypatch.setattr(type(model), "device", torch.device("mps", 0))
    with LiveModel(None, {}, sleeps=False).synced(model, None) as lm:
        assert lm.device.type == "cpu"
