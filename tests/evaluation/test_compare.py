"""Any models side by side, and the flags for a pipeline."""

import json
import math
import shutil

import pytest

import modeling
from modeling import ModelingError
from modeling.cli import main
from modeling.evaluation.sweep import shared_model, watch
from tests.support.adapters import save_adapter
from tests.support.chat import save_reciting_model
from tests.support.setups import load
from tests.support.tiny import LLAMA, save_tiny, save_tokenizer

TEXTS = [f"Text number {i}." for i in range(8)]
QUESTIONS = [{"question": f"{i}?", "answer": "y"} for i in range(8)]
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
OPTIONS = {"device": "cpu", "progress": False}


@pytest.fixture(scope="module")
def reciters(tmp_path_factory):
    """Models that answer any question in raw text with y or n, and one that says y only in its chat template."""
    texts = {"right": ("?y</s>", "\nn</s>"), "wrong": ("?n</s>",), "chat": ("?n</s>", "\ny</s>")}
    return {name: str(save_reciting_model(tmp_path_factory.mktemp(name), *t, **SMALL)) for name, t in texts.items()}


def test_each_model_gives_what_it_gives_alone(llama, tmp_path, monkeypatch):
    other = save_tiny(tmp_path / "other", LLAMA | {"rope_theta": 50.0}).folder  # The same shapes, but another model.
    save_tokenizer(other)
    models = {
        "base": {"model": llama.folder},
        "tuned": {"model": save_adapter(llama.folder, tmp_path / "adapter", 1).folder},
        "int8": {"model": llama.folder, "quantize": "int8"},
        "fp8 cache": {"model": llama.folder, "kv_cache_dtype": "fp8_e4m3"},
        "other": {"model": other},
    }
    result = modeling.compare(models, TEXTS, output=tmp_path / "out", **OPTIONS)
    assert [row.name for row in result.rows] == list(models)
    for row, spec in zip(result.rows, models.values(), strict=True):
        alone = modeling.evaluate(load(spec["model"], {k: v for k, v in spec.items() if k != "model"}), TEXTS)
        assert row.metrics["perplexity"] == pytest.approx(alone.metrics["perplexity"], rel=1e-4)
        assert (row.metrics["drift"] > 0) == (row.name != "base")
        assert all(0 < row.performance[f"{phase}_tokens_per_second"] < math.inf for phase in ("prefill", "decode"))
    base, _, int8, fp8, _ = (row.performance for row in result.rows)
    assert base["weight_bytes"] == sum(4 * p.numel() for p in llama.oracle.parameters()) > int8["weight_bytes"]
    config = llama.oracle.config
    assert (
        base["cache_bytes_per_token"] == config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 4
    )
    assert fp8["cache_bytes_per_token"] < base["cache_bytes_per_token"] / 2
    assert "decode tok/s" in str(result) and "checkpoint" not in str(result)
    monkeypatch.setattr(shared_model, "load_base", None)
    assert modeling.compare(models, TEXTS, output=tmp_path / "out", **OPTIONS) == result


def test_each_model_is_asked_as_it_was_trained(reciters, tmp_path):
    result = modeling.compare([reciters["right"], reciters["chat"]], QUESTIONS, output=tmp_path, **OPTIONS)
    assert [row.metrics["exact_match"] for row in result.rows] == [1, 1] and result.prompt_format == "mixed"
    assert any("through its chat template" in note for note in result.notes)


def test_a_bad_model_is_refused_before_any_is_loaded(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_model, "load_base", None)
    for models, message in [
        ([llama.folder], "two or more"),
        (llama.folder, "two or more"),
        ([llama.folder, {"path": llama.folder}], 'Model 2 .* under "model"'),
        ({"a": llama.folder, "b": tmp_path / "typo"}, "b: .*typo"),
        ({"a": llama.folder, "b": {"model": llama.folder, "quantise": "int8"}}, "b: .*quantize"),
        ({"a": llama.folder, "b": {"model": llama.folder, "attention": "hpi"}}, "b: .*hip"),
    ]:
        with pytest.raises(ModelingError, match=message):
            modeling.compare(models, TEXTS, output=tmp_path, **OPTIONS)


def test_require_decides_the_exit_status(reciters, tmp_path, capsys):
    (data := tmp_path / "data.json").write_text(json.dumps(QUESTIONS * 2))
    (more := tmp_path / "more.json").write_text(json.dumps([{"question": "?", "answer": "neither"}] * 8))

    def status(first, last, *flags):
        models = [reciters[first], f"{reciters[last]},prefix-cache=false,name=last"]
        return main(["compare", *models, "--no-chat", "--output", str(tmp_path), "--data", str(data), *flags])

    for first, last, expected in ("wrong", "right", [0, 0]), ("right", "right", [3, 0]), ("right", "wrong", [3, 3]):
        assert [status(first, last, "--require", word) for word in ("better", "not-worse")] == expected
    assert 'the verdict on last is "worse"' in capsys.readouterr().err
    assert status("right", "wrong") == 0
    few = ["--limit", "5", "--require", "not-worse"]
    assert [status("right", last, *few) for last in ("wrong", "right")] == [3, 0]
    assert status("wrong", "right", str(more), "--require", "better") == 3
    assert status("wrong", "right", str(more), "--require", "better", "--require", "not-worse") == 0
    shutil.copytree(reciters["wrong"], tmp_path / "run" / "checkpoint-1")
    command = ["sweep", str(tmp_path / "run"), str(data), "--base", reciters["right"], "--no-chat"]
    assert main([*command, "--require", "not-worse"]) == 3


def test_watch_takes_each_checkpoint_once_it_is_whole(llama, tmp_path, monkeypatch, capsys):
    run, staged, scored = tmp_path / "run", save_adapter(llama.folder, tmp_path / "staged", 1).folder, []

    def training():
        for step in (1, 2, 3):
            folder = shutil.copytree(staged, run / f"checkpoint-{step}")
            (folder / "adapter_model.safetensors").write_bytes(b"half")
            yield
            shutil.copy(staged / "adapter_model.safetensors", folder)
            (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "max_steps": 3}))
            shutil.rmtree(run / f"checkpoint-{step - 1}", ignore_errors=True)
            yield from range(3)
        raise AssertionError("The end of the training was missed.")

    steps = training()
    monkeypatch.setattr(watch, "sleep", lambda _: next(steps))
    options = {"scorer": lambda *_: scored.append(1) or 1, "max_new_tokens": 1, "chat": False, "device": "cpu"}
    result = modeling.sweep(run, QUESTIONS[:1], watch=True, **options)
    assert [row.step for row in result.rows] == [0, 1, 2, 3] and not result.failures and len(scored) == 4
    shown = capsys.readouterr().err
    assert (
        shown.count("Report: ") == 2 and "failed" not in shown and not any("had ended" in note for note in result.notes)
    )
    monkeypatch.setattr(watch, "sleep", lambda _: None)
    assert "had ended before the watch" in modeling.sweep(run, QUESTIONS[:1], watch=True, **options).notes[-1]


def test_a_drafters_tokens_a_step_for_each_row(tmp_path, monkeypatch):
    """The drafter is the first model. Prefill gives the first token, and one step the other two and the EOS."""
    models = {
        name: save_reciting_model(tmp_path / name, f"?{text}</s>", **SMALL)
        for name, text in (("a", "xyz"), ("b", "uvw"))
    }
    options = {"speculate": models["a"], "output": tmp_path / "out", "chat": False, **OPTIONS}
    result = modeling.compare(models, QUESTIONS, **options)
    assert [row.performance["tokens_per_step"] for row in result.rows] == [3, 1]
    assert "tokens/step" in str(result)

    shutil.copytree(models["b"], tmp_path / "run" / "checkpoint-1")
    swept = modeling.sweep(tmp_path / "run", QUESTIONS, base=models["a"], **options | {"output": tmp_path / "swept"})
    assert [row.performance for row in swept.rows] == [{"tokens_per_step": 3}, {"tokens_per_step": 1}]
    monkeypatch.setattr(shared_model, "load_base", None)
    assert modeling.compare(models, QUESTIONS, **options) == result
