import math

import pytest
from transformers import AutoTokenizer, Trainer, TrainingArguments

from modeling.integrations.trainer import EvaluationCallback
from tests.support.adapters import live_adapter
from tests.support.tiny import Tiny, load_oracle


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
