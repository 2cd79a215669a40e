"""Scorers, samples, baselines, drift and several data files."""

import asyncio
import datetime
import itertools
import json
import shutil
from collections import Counter

import pytest
import torch
from transformers import AutoTokenizer

import modeling
from modeling import ModelingError, ScorerError
from modeling.cli import main
from modeling.evaluation import runner
from modeling.evaluation.tasks import drift, read_task
from tests.support.adapters import save_adapter
from tests.support.setups import load
from tests.support.tiny import LLAMA, save_tiny, save_tokenizer

PROMPTS = [{"Prompt": f"Say {word}", "My Weight": i} for i, word in enumerate(["one", "two", "three"], 1)]
PAIRS = [{"prompt": "Q: one\n", "completion": "two words"}, {"prompt": "Q: three?\n", "completion": "four"}]
OPTIONS = {"device": "cpu", "progress": False}


@pytest.fixture(scope="module")
def lm(llama):
    return load(llama.folder)


@pytest.fixture(scope="module")
def models(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    made = {"base": llama, "full": save_tiny(folder / "full", LLAMA, 5)}
    save_tokenizer(folder / "full")
    made["sft"] = save_adapter(llama.folder, folder / "sft", 1)
    made["elsewhere"] = save_adapter(folder / "full", folder / "elsewhere", 4)
    made["checkpoint-1"] = save_adapter(llama.folder, folder / "run/checkpoint-1", 2)
    made["checkpoint-2"] = save_tiny(folder / "run/checkpoint-2", LLAMA, 3)
    return folder / "run", made


@pytest.fixture
def run(models, tmp_path):
    return shutil.copytree(models[0], tmp_path / "run")


def weighted(row, output):
    return row["My Weight"] * len(output)


def test_a_scorer_gets_each_row_as_written_and_needs_no_answers(lm, tmp_path):
    outputs = [completion.text for completion in lm.complete([row["Prompt"] for row in PROMPTS], max_new_tokens=5)]
    mean = sum(map(weighted, PROMPTS, outputs)) / 3
    assert modeling.evaluate(lm, PROMPTS, scorer=weighted, max_new_tokens=5, chat=False).metrics == {"weighted": mean}
    (table := tmp_path / "a.csv").write_text("Question,Right One,answer\nSay one,3,x\n")
    result = modeling.evaluate(
        lm, table, max_new_tokens=5, chat=False, scorer=lambda row, _: {"accuracy": int(row["Right One"]), "b": True}
    )
    assert result.metrics == {"accuracy": 3, "b": 1, "exact_match": 0, "loose_match": 0}
    chats = [{"prompt": [{"role": "user", "content": "Hi"}]}]
    (record,) = modeling.evaluate(lm, chats, scorer=lambda *_: torch.tensor(2.0), max_new_tokens=5).examples
    assert (record["output"], record["scores"]) == (lm.chat(chats[0]["prompt"], max_new_tokens=5).text, {"score": 2})


@pytest.mark.parametrize(
    ("second", "message"),
    [(lambda: 1 / 0, "raised ZeroDivisionError"), (lambda: "good", "returned .good"), (lambda: {"b": 1}, "returned b")],
)
def test_a_scorer_that_fails_names_the_row_and_loses_no_output(lm, second, message):
    with pytest.raises(ScorerError, match=f"item 2: the scorer {message}") as caught:
        modeling.evaluate(
            lm, PROMPTS, scorer=lambda row, _: second() if row["My Weight"] == 2 else 1, max_new_tokens=3, chat=False
        )
    assert [bool(record["output"]) for record in caught.value.examples] == [True] * 3


@pytest.mark.slow
def test_the_command_runs_a_scorer_from_a_file_and_keeps_the_outputs_if_it_fails(llama, tmp_path, capsys):
    (code := tmp_path / "mine.py").write_text("TWO = 2\ndef good(r, o): return TWO\ndef bad(r, o): return r['no']")
    (data := tmp_path / "data.json").write_text(json.dumps(PROMPTS))
    command = ["eval", str(llama.folder), str(data), "--max-new-tokens", "2", "--output", str(tmp_path / "out.json")]
    assert main([*command, "--scorer", f"{code}:bad"]) == 1 and "KeyError('no')" in capsys.readouterr().err
    assert len(json.loads((tmp_path / "out.json").read_text())) == 3
    assert main([*command, "--scorer", f"{code}:good", "--samples", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"] == {"good": 2, "pass@1": 1, "pass@2": 1, "majority": 1}


def test_a_scorer_may_be_async_leave_out_an_example_and_give_a_reason(lm):
    arrived = asyncio.Barrier(3)

    async def weight(row, output):
        await asyncio.wait_for(arrived.wait(), 30)  # All three run at once.
        return {1: (1, "light"), 2: None, 3: {"weight": 4, "reason": "heavy"}}[row["My Weight"]]

    async def in_a_notebook():
        return modeling.evaluate(lm, PROMPTS, scorer=weight, max_new_tokens=1, chat=False)

    result = asyncio.run(in_a_notebook())
    assert result.metrics == {"weight": 2.5} and any("leaves out 1 of 3" in note for note in result.notes)
    assert [record.get("reason") for record in result.examples] == ["light", None, "heavy"]
    with pytest.raises(ScorerError, match="None for every output"):
        modeling.evaluate(lm, PROMPTS, scorer=lambda *_: None, max_new_tokens=1, chat=False)


def test_scores_of_any_size_can_be_drawn(run):
    result = modeling.sweep(run, PROMPTS, scorer=lambda *_: -1e99, max_new_tokens=1, chat=False, **OPTIONS)
    assert "-1e+99" in result.report.read_text()


def test_groups_and_the_other_columns(tmp_path, capsys, llama):
    lm = load(llama.folder, deterministic=True)  # A group is compared with its rows in a batch of their own.
    topics = ["b", "a", "b ", None]
    rows = [{"ID": f"r{i}", "Topic": topic, **PAIRS[i % 2]} for i, topic in enumerate(topics)]
    rows[0]["when"] = datetime.date(2024, 1, 2)
    result = modeling.evaluate(lm, rows, group_by="topic", output=tmp_path / "out.jsonl")
    members = {"a": [rows[1]], "b": [rows[0], rows[2]], None: [rows[3]]}
    assert result.groups == {key: pytest.approx(modeling.evaluate(lm, part).metrics) for key, part in members.items()}
    first = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert first["row"] == {"ID": "r0", "Topic": "b", "when": "2024-01-02"} == result.examples[0]["row"]
    with pytest.raises(ModelingError, match="Did you mean 'Topic'"):
        modeling.evaluate(lm, rows, group_by="Topics")
    (data := tmp_path / "data.json").write_text(json.dumps(rows[1:]))
    shutil.copytree(llama.folder, tmp_path / "checkpoint-1")
    swept = modeling.sweep(tmp_path, data, group_by="Topic", deterministic=True, **OPTIONS)
    assert swept.rows[0].groups["a"] == pytest.approx(result.groups["a"]) and "perplexity by group" in str(swept)
    assert main(["eval", str(llama.folder), str(data), "--deterministic", "--group-by", "Topic"]) == 0
    assert f"{result.groups[None]['perplexity']:.3f}" in capsys.readouterr().out.partition("(none)")[2]


def test_a_sweep_scores_stored_outputs_again_without_generating(run, monkeypatch):
    options = {"max_new_tokens": 4, "chat": False, **OPTIONS}
    with pytest.raises(ModelingError, match=r"item 1: the scorer raised.*outputs are kept"):
        modeling.sweep(run, PROMPTS, scorer=lambda row, _: row["no"], **options)
    monkeypatch.setattr(runner, "run_task", None)
    calls = itertools.count()
    result = modeling.sweep(run, PROMPTS, scorer=lambda *_: {"a": 0, "b": next(calls) // 3}, metric="b", **options)
    assert [(row.change, row.verdict) for row in result.rows[1:]] == [(1, "unclear"), (2, "unclear")]
    assert "b over steps" in result.report.read_text()


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_right_sample(lm):
    pytest.importorskip("llguidance")
    rows = [{"question": f"Q{i % 5}", "answer": "a"} for i in range(6)]
    options = {"samples": 5, "pass_at": [2], "choices": ["a", "b", "c"], "temperature": 3.0, "chat": False}
    result = modeling.evaluate(lm, rows, **options)
    drawn = [[sample["output"] for sample in record["samples"]] for record in result.examples]
    for k in (1, 2, 5):
        subsets = [subset for outputs in drawn for subset in itertools.combinations(outputs, k)]
        assert result.metrics[f"pass@{k}"] == pytest.approx(sum("a" in subset for subset in subsets) / len(subsets))
    assert 0 < result.metrics["pass@1"] < result.metrics["pass@2"] and drawn[0] != drawn[5]
    assert result.metrics["majority"] == sum(Counter(outputs).most_common(1)[0][0] == "a" for outputs in drawn) / 6
    assert result == modeling.evaluate(lm, rows, **options) != modeling.evaluate(lm, rows, seed=1, **options)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (PAIRS, {"samples": 2}, "samples applies only to generated answers"),
        (PAIRS, {"scorer": "mine.py:f"}, "scorer must be a function"),
        (PAIRS, {"task": "generate", "samples": 2, "temperature": 0}, "samples applies only to sampling"),
        (PAIRS, {"task": "generate", "top_k": 2}, "top_k applies only to sampling"),
        (PAIRS, {"task": "generate", "samples": 2, "pass_at": [3]}, "pass@3 cannot be estimated"),
        (PAIRS, {"task": "generate", "samples": 2, "top_p": 7}, "top_p"),
        (PROMPTS, {"scorer": weighted, "shots": 1}, "Shots need answers"),
    ],
)
def test_options_that_cannot_hold_are_refused_without_a_model(data, options, message):
    with pytest.raises(ModelingError, match=message):
        read_task(data, options)


def mean_kl(model, reference, sequences):
    terms = []
    for ids, start in sequences:
        distribution, reference_distribution = (
            torch.distributions.Categorical(logits=m.logits(ids)[start - 1 : -1]) for m in (model, reference)
        )
        terms.append(torch.distributions.kl_divergence(distribution, reference_distribution))
    return float(torch.cat(terms).mean())


@pytest.mark.parametrize("baseline", ["sft", "full", "elsewhere", "base"])
def test_any_baseline_is_the_first_row_and_drift_is_the_kl_from_it(run, models, llama, baseline, monkeypatch):
    monkeypatch.setattr(drift, "head_rows", lambda _: 4)
    made, encode = models[1], AutoTokenizer.from_pretrained(llama.folder).encode
    sequences = [(encode(row["prompt"] + row["completion"]), len(encode(row["prompt"]))) for row in PAIRS]
    result = modeling.sweep(run, PAIRS, baseline=made[baseline].folder, base=llama.folder, **OPTIONS)
    assert [row.name for row in result.rows] == ["baseline", "checkpoint-1", "checkpoint-2"]
    for row in result.rows:
        model = made.get(row.name, made[baseline])
        loss = -torch.cat([model.logprobs(ids[:start], ids[start:]) for ids, start in sequences]).mean()
        assert row.metrics["perplexity"] == pytest.approx(float(loss.exp()), rel=1e-3)
        assert row.metrics["drift"] == pytest.approx(mean_kl(model, made[baseline], sequences), rel=1e-3)
    assert "drift" in str(result) and "the baseline" in result.headline()


@pytest.mark.slow
def test_drift_of_generated_answers_is_on_their_own_tokens_and_follows_the_baseline(run, models, llama):
    made, ids = models[1], AutoTokenizer.from_pretrained(llama.folder).encode("Say one")
    sequences = [(ids + made["checkpoint-1"].greedy(ids, 3), len(ids))]
    for name in ("sft", "base"):
        result = modeling.sweep(
            run,
            PROMPTS[:1],
            baseline=made[name].folder,
            base=llama.folder,
            chat=False,
            scorer=weighted,
            max_new_tokens=3,
            **OPTIONS,
        )
        expected = mean_kl(made["checkpoint-1"], made[name], sequences)
        assert result.rows[1].metrics["drift"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_another_vocabulary_has_no_drift_and_a_folder_of_checkpoints_is_no_baseline(run, llama, tmp_path):
    save_adapter(llama.folder, tmp_path / "wide", resize=270)
    result = modeling.sweep(run, PAIRS, baseline=tmp_path / "wide", base=llama.folder, **OPTIONS)
    assert "drift" not in result.rows[1].metrics and "Drift was not measured" in result.notes[0] and str(result)
    with pytest.raises(ModelingError, match=r"Name one of its checkpoints"):
        modeling.sweep(run, PAIRS, baseline=run, **OPTIONS)


@pytest.mark.slow
def test_several_files_share_a_report_and_each_takes_the_options_that_apply(run, tmp_path, capsys):
    (pairs := tmp_path / "pairs.json").write_text(json.dumps(PAIRS))
    (prompts := tmp_path / "<prompts>.json").write_text(json.dumps(PROMPTS))
    options = {"scorer": weighted, "max_new_tokens": 3}
    both = modeling.sweep(run, [str(pairs), str(prompts)], **options, **OPTIONS)
    page = both.report.read_text()
    assert "pairs.json: perplexity" in page and "&lt;prompts&gt;.json: weighted" in page and page.count("<section") == 2
    assert both["pairs.json"].rows == modeling.sweep(run, pairs, **OPTIONS).rows
    assert both["<prompts>.json"].rows == modeling.sweep(run, prompts, **options, **OPTIONS).rows
    with pytest.raises(ModelingError, match="max_new_tokens applies only"):
        modeling.sweep(run, {"a": pairs, "b": ["text"]}, max_new_tokens=3, **OPTIONS)
    with pytest.raises(ModelingError, match=r"typo\.json"):
        modeling.sweep(run, [str(pairs), str(tmp_path / "typo.json")], **OPTIONS)
    (text := tmp_path / "a.txt").write_text("one\ntwo")
    assert main(["sweep", str(run), str(pairs), str(text), "--baseline", str(run / "checkpoint-1"), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)["sweeps"]
    assert [row["name"] for row in shown["a.txt"]["rows"]] == ["baseline", "checkpoint-2"] and len(shown) == 2
