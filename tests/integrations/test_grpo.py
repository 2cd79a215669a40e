"""The rollout function inside TRL's GRPOTrainer."""

import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from modeling import ModelingError
from modeling.integrations import Rollout, rollout_func
from tests.support.adapters import live_adapter
from tests.support.tiny import Tiny, load_oracle
from tests.support.vision import load_oracle as vision_oracle

trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
TEXTS = ["A long question, " * 4, "Another"]


def make_trainer(folder, model, prompts, rollout, processor=None, **settings):
    sizes = {"num_generations": 3, "per_device_train_batch_size": 6, "max_completion_length": 8, "max_steps": 3}
    config = trl.GRPOConfig(folder, use_cpu=True, bf16=False, report_to="none", learning_rate=1e-2, **sizes, **settings)
    return trl.GRPOTrainer(
        model,
        lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids],
        config,
        datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=processor or AutoTokenizer.from_pretrained(model.config._name_or_path),
        rollout_func=rollout,
    )


@pytest.mark.parametrize(("adapter", "sleep"), [(False, True), (True, True), (True, False), (False, False)])
@pytest.mark.slow
def test_each_rollout_samples_from_the_live_model_at_its_temperature(llama, tmp_path, adapter, sleep):
    model = live_adapter(llama.folder) if adapter else load_oracle(llama.folder)
    prompts = [[{"role": "user", "content": text}] for text in TEXTS] if adapter else TEXTS
    rollout, probes = Rollout(sleep=True) if sleep else rollout_func, []

    def checked(prompts, trainer):
        out, live = rollout(prompts, trainer), Tiny(None, trainer.model)
        assert out["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
        assert len(set(map(tuple, out["completion_ids"]))) == 6
        for prompt, completion, logprobs in zip(*out.values(), strict=True):
            rows = (live.logits(prompt + completion)[len(prompt) - 1 : -1] / 1.7).log_softmax(-1)
            assert logprobs == pytest.approx(rows[range(len(completion)), completion].tolist(), abs=1e-4)
        probes.append(live.logits([1, 9]))
        return out

    make_trainer(tmp_path, model, prompts, checked, temperature=1.7, beta=0.1 * adapter).train()
    assert len(probes) == 3 and not torch.allclose(probes[0], probes[2], atol=1e-2)


def test_a_repeated_prompt_is_computed_once_and_a_setting_is_honoured_or_refused(llama, tmp_path):
    rollout, model = Rollout(), load_oracle(llama.folder)
    trainer = make_trainer(tmp_path, model, TEXTS, rollout, top_k=1)
    out = rollout([TEXTS[0]] * 6, trainer)
    assert out["completion_ids"] == [llama.greedy(out["prompt_ids"][0], 8)] * 6 and out["logprobs"][0] == [0] * 8
    assert rollout._model._lm.stats.computed_tokens <= len(out["prompt_ids"][0]) + 6 * 8
    with pytest.raises(ModelingError, match="does not implement num_beams"):
        rollout(TEXTS, make_trainer(tmp_path, model, TEXTS, rollout, generation_kwargs={"num_beams": 2}))


@pytest.mark.slow
def test_the_example_runs_all_three_stages_on_a_tiny_model(llama, tmp_path, monkeypatch, capsys):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    monkeypatch.setattr("sys.argv", ["", str(tmp_path), "--model", str(llama.folder), "--steps", "1", "--limit", "2"])
    runpy.run_path(str(examples / "post_train.py"), run_name="__main__")
    assert capsys.readouterr().out.count("routing: name_alone") == 3
    assert str(tmp_path / "dpo") in (tmp_path / "grpo/sweep/report.html").read_text()


def test_a_prompt_that_was_rendered_beforehand_is_tokenised_as_trl_does(llama, tmp_path):
    prompts = ["<s><turn>user: Hi<turn>assistant:"] * 2
    trainer = make_trainer(tmp_path, load_oracle(llama.folder), prompts, rollout := Rollout())
    assert rollout(prompts, trainer)["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]


def test_a_vision_language_checkpoint_never_samples_its_image_token(vision, tmp_path):
    tiny, prompts = vision("gemma3"), [[{"role": "user", "content": "Hi"}]] * 2
    model, rollout = vision_oracle(tiny.folder), Rollout()
    trainer = make_trainer(tmp_path, model, prompts, rollout, tiny.processor, top_k=1)
    (suppressed,) = trainer.generation_kwargs["suppress_tokens"]
    trainer.generation_kwargs["suppress_tokens"] = [
        suppressed,
        first := rollout(prompts, trainer)["completion_ids"][0][0],
    ]
    out = rollout(prompts, trainer)
    ids = torch.tensor(out["prompt_ids"][:1])
    expected = model.generate(ids, do_sample=False, max_new_tokens=8, suppress_tokens=[suppressed, first])
    assert first not in out["completion_ids"][0] and out["completion_ids"][0] == expected[0, ids.shape[1] :].tolist()
