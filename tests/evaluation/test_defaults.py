"""No default decides a verdict: not a token limit, not the form of the prompt, and not the spelling of an answer."""

import shutil
import string
import sys

import numpy as np
import pytest

import modeling
from modeling import ModelingError, ScorerError
from modeling.evaluation.metrics import matching
from modeling.evaluation.tasks import read_task
from modeling.evaluation.tasks.ending import ends_in_loop
from tests.support.chat import save_reciting_model
from tests.support.setups import load

THOUGHT = string.ascii_letters + "!#%&'()*+,-./:;=@[]^_`~"
REASONS = f"\n<think>{THOUGHT}</think>4<|im_end|>"
ROWS = [{"question": f"Question {n}?", "answer": "4"} for n in range(9)]
OPTIONS = {"device": "cpu", "progress": False}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The base answers at once, and the checkpoint after 75 tokens of reasoning. Both only through the template."""
    folder = tmp_path_factory.mktemp("reasoning")
    save_reciting_model(folder / "run" / "checkpoint-1", REASONS, "?$</s>")
    return folder / "run", save_reciting_model(folder / "base", "\n4<|im_end|>", "?$</s>")


def test_a_model_that_reasons_and_is_right_is_not_worse(run, tmp_path):
    result = modeling.sweep(run[0], ROWS, base=run[1], output=tmp_path, **OPTIONS)
    assert [(row.metrics["exact_match"], row.verdict) for row in result.rows] == [(1, ""), (1, "unclear")]
    assert len(THOUGHT) == 75 and result.rows[1].examples[0]["reasoning"] == THOUGHT
    assert (
        result.prompt_format == "chat"
        and "chat template" in str(result)
        and "chat template" in result.report.read_text()
    )


@pytest.mark.parametrize("scorer", [None, lambda row, content: content == row["answer"]])
def test_a_verdict_that_the_users_limit_decides_says_so(run, tmp_path, scorer):
    result = modeling.sweep(run[0], ROWS, base=run[1], output=tmp_path, max_new_tokens=64, scorer=scorer, **OPTIONS)
    assert (result.rows[1].change, result.rows[1].verdict) == (-1, "cut off") and "token limit" in result.headline()


def test_a_limit_that_cuts_both_models_can_decide_a_verdict_too(tmp_path):
    base = save_reciting_model(tmp_path / "base", "?a4bcdef</s>")
    save_reciting_model(tmp_path / "checkpoint-1", "?abcdef4</s>")
    options = {"scorer": lambda row, content: "4" in content, "max_new_tokens": 4, "chat": False}
    assert modeling.sweep(tmp_path, ROWS, base=base, **options, **OPTIONS).rows[1].verdict == "cut off"


def test_a_limit_that_cuts_nothing_leaves_the_verdict(run, tmp_path):
    save_reciting_model(tmp_path / "checkpoint-1", "\n5<|im_end|>")
    result = modeling.sweep(tmp_path, ROWS, base=run[1], max_new_tokens=64, chat=True, **OPTIONS)
    assert result.rows[1].verdict == "worse"


def test_an_output_that_filled_the_cache_is_generated_again_in_a_larger_one(tmp_path):
    folder, rows = save_reciting_model(tmp_path / "model", "?" + REASONS[1:]), ROWS[:1]
    small = modeling.evaluate(load(folder, max_cache_tokens=64), rows, chat=False, output=tmp_path / "out.jsonl")
    assert small.examples[0]["cut_by"] == "cache" and "filled the KV cache" in small.notes[0]
    assert modeling.evaluate(load(folder), rows, chat=False, output=tmp_path / "out.jsonl").metrics["exact_match"] == 1


@pytest.mark.parametrize(
    ("texts", "chat"),
    [
        (["\n4<|im_end|>", "?$</s>"], True),
        (["\nHi<|im_end|>", "? 4</s>"], False),
        (["\n<think>x</think>Hi<|im_end|>", "?4</s>"], False),
    ],
    ids=["trained in chat", "trained on raw text", "raw from a reasoning base"],
)
def test_questions_are_asked_in_the_form_that_was_trained(texts, chat, tmp_path):
    result = modeling.evaluate(load(save_reciting_model(tmp_path, *texts)), ROWS)
    assert result.metrics["exact_match"] == 1 and any("chat template" in note for note in result.notes) == chat


def test_the_form_is_found_without_answers_and_for_alpaca_rows(run):
    lm, prompts = load(run[1]), [{"prompt": "Well."}]
    assert modeling.evaluate(lm, prompts, scorer=lambda _, output: output == "4").metrics == {"score": 1}
    rows = [{"instruction": "Add?", "input": "", "output": "4"}]
    assert modeling.evaluate(lm, rows).metrics == modeling.evaluate(lm, rows, chat=True).metrics


def test_where_both_forms_give_whole_outputs_the_scorer_tells(tmp_path):
    lm = load(save_reciting_model(tmp_path, "\nHi<|im_end|>", "? 4</s>"))
    for wanted in ("4", "Hi"):
        rows = [{"prompt": "Well?", "wanted": wanted}]
        assert modeling.evaluate(lm, rows, scorer=lambda row, content: content.strip() == row["wanted"]).metrics[
            "score"
        ]
    with pytest.raises(ScorerError, match="SystemExit"):
        modeling.evaluate(lm, rows, scorer=lambda *_: sys.exit())


def test_a_checkpoint_that_has_diverged_does_not_choose_the_form(run, tmp_path):
    shutil.copytree(run[1], tmp_path / "checkpoint-1")
    save_reciting_model(tmp_path / "checkpoint-2")
    result = modeling.sweep(tmp_path, ROWS[:1], max_new_tokens=2, **OPTIONS)
    assert result.prompt_format == "chat" and result.rows[0].metrics["exact_match"] == 1


def test_an_exact_loop_ends_early_unless_the_answer_is_one(tmp_path):
    lm = load(save_reciting_model(tmp_path, "?abca"))
    rows = [ROWS[0], {"question": "Repeat?", "answer": "abc" * 100}]
    result = modeling.evaluate(lm, rows, chat=False)
    assert [(record["finish_reason"], len(record["output"])) for record in result.examples] == [
        ("loop", 512),
        ("loop", 608),
    ]
    assert "2 of 2 outputs were ended in an exact loop." in result.notes


@pytest.mark.parametrize("period", [1, 7, 300])
def test_a_loop_is_exact_and_repeats_four_times(period):
    generator = np.random.default_rng(period)
    start, piece = generator.integers(1000, size=100), generator.integers(1000, 2000, size=period)
    output = np.concatenate([start, np.resize(piece, max(512, 4 * period))]).astype(np.int32)
    assert ends_in_loop(output, 512) and not ends_in_loop(output[:-1], 512)
    output[-400] = 5
    assert not ends_in_loop(output, 512)


def test_a_scorer_gets_the_parts_that_it_names(tmp_path):
    lm, seen = load(save_reciting_model(tmp_path, "\n<think>4x</think>5<|im_end|>")), []

    def whole(row, output):
        return row["answer"] in output

    def named(row, output, content, *, reasoning):
        seen.append((output, content, reasoning))
        return row["answer"] in content

    def only(row, content):
        return row["answer"] in content

    for limit in (None, 3):
        results = (
            modeling.evaluate(lm, ROWS[:1], chat=True, scorer=s, max_new_tokens=limit) for s in (whole, named, only)
        )
        assert [next(iter(result.metrics.values())) for result in results] == [1, 0, 0]
    assert seen == [("<think>4x</think>5", "5", "4x"), ("<think>4x", "", "4x")]
    for huge in (10**400, 1e308):
        with pytest.raises(ScorerError, match="beyond the limit"):
            modeling.evaluate(lm, ROWS[:2], chat=True, scorer=lambda *_, huge=huge: huge)


@pytest.mark.parametrize(
    ("answer", "output", "exact", "loose"),
    [
        (r"so $\boxed{7} \mathrm{~cm}$", r"\boxed{7}", True, True),
        (r"Thus $x=\boxed{\frac{1}{2}}$.", r"I get $\boxed{0.5}$, as $\frac{a}{b}$ shows.", False, True),
        (r"\boxed{\frac{1}{2}}", r"\boxed{\frac{1}{3}}", False, False),
        (r"\boxed{4.5e33}", r"\boxed{4.5 \times 10^{33}}", False, True),
        (r"\boxed{1e-9}", r"\boxed{2 \times 10^{-9}}", False, False),
        (r"\boxed{(x+1)^2}", r"Final Answer: The final answer is $x^2+2x+1$. I hope it is correct.", False, True),
        (r"\boxed{\sqrt{2}}", r"Squaring gives two, so we have $\sqrt2$", False, True),
        (r"\boxed{7}", r"\boxed{7} or rather \boxed{8}", False, False),
        ("0.5", "1/2", False, True),
        ("0.5", r"\boxed{\dfrac12}", False, True),
        ("0.3", "1/3", False, False),
        ("18", r"9 * 2 = 18, so \boxed{18}", True, True),
        ("18", "The answer is 18 dollars.", True, True),
        ("18", "She sells 9 eggs.\nEach costs 2.\nShe makes $18.", True, True),
        ("18", "She makes 18.\nNo, she makes 20.", False, False),
        ("9 * 2 = 18\n#### 1,800", "#### Step 1\nShe makes 1800 in all", True, True),
        ("9 * 2 = 18\n#### 18", "So it is 17\n#### 18", True, True),
        ("<think>5?</think><answer>Oslo</answer>", "Hm. <answer> Oslo </answer>", True, True),
        ("Oslo", "**Answer:** Oslo", True, True),
        ("Oslo", "Not Oslo", False, False),
        *[
            ("1000", rf"\boxed{{{text}}}", True, True)
            for text in (r"1,\!000", "1{,}000", r"\$1,000", r"1000\%", "x=1000")
        ],
        ("18", r"\boxed{18 \text{ dollars}}", True, True),
        ("18", r"\boxed{18x}", False, False),
        ("18", r"\boxed{18 \pi}", False, False),
        ("18", "The answer is 18.\n\nI used 2 steps.", True, True),
        ("18", "The answer is 17. With 18 it fails.", False, False),
        ("Oslo", "The final answer is Oslo. It is the capital.", True, True),
        ("St. Louis", "The answer is St. Louis. It lies on a river.", True, True),
        ("7", r"\boxed{7} Put it in \boxed{}.", True, True),
        ("2", "The answer is 2 million", False, False),
        (r"\boxed{5!}", r"\boxed{5}", False, False),
        ("Answer: a\nand b", "Answer: a\nand c", False, False),
        ("Answer: a\nand b", "Answer: a\nand b", True, True),
    ],
)
def test_final_answers_need_no_regex(answer, output, exact, loose):
    pytest.importorskip("math_verify")
    match = matching.match([answer], output, None)
    assert (match["exact"], match["loose"]) == (exact, loose)


def test_boxed_answers_are_those_that_lm_eval_extracts():
    harness = pytest.importorskip("lm_eval.tasks.hendrycks_math.utils")
    generator = np.random.default_rng(0)
    inner = ["7", r"\frac{1}{2}", r"\sqrt{\frac{a}{b^{2}}}", r"\{1, 2\}", r"4.5e33", r"\text{yes}", "(1, 2)"]
    around = ["", "so $", r"$ \mathrm{~cm}$.", r" and \frac{3}{4}} ", "\n\nCheck: {x}"]
    for _ in range(300):
        boxes = [
            rf"\boxed{{{generator.choice(inner)}}}{generator.choice(around)}" for _ in range(generator.integers(1, 4))
        ]
        solution = generator.choice(around) + "".join(boxes)
        assert matching.marked_answer(solution) == harness.remove_boxed(harness.last_boxed_only_string(solution))


def test_mathematics_is_compared_by_value_and_names_its_extra(monkeypatch):
    pytest.importorskip("math_verify")
    rows = [{"problem": "Half?", "solution": r"It is $\boxed{\frac12}$."}]
    assert read_task(rows, {}).metrics == ["loose_match", "exact_match"]
    monkeypatch.setattr(matching, "has_math_verify", lambda: False)
    with pytest.raises(ModelingError, match=r"item 1: .*radix-modeling\[math\]"):
        read_task(rows, {})
    assert matching.match(["0.5"], "1/2", None)["loose"] and read_task(ROWS, {}).metrics[0] == "exact_match"


def test_a_pattern_that_backtracks_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(matching, "EXTRACT_SECONDS", 0.05)
    assert matching.match(["a"], "a" * 27 + "b", "(a+)+$")["prediction"] == ""
    with pytest.raises(ModelingError, match="backtracks"):
        matching.match(["a"], "a" * 100 + "b", "(a|aa)+$")
