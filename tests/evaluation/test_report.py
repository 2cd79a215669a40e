"""The report, in a real browser: Chromium from the PATH."""

import json
import os
import shutil

import pytest

import modeling
from modeling.evaluation.report import examples
from tests.support.chat import save_reciting_model
from tests.support.report import block

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
ATTACK = '</script><img src=x onerror="document.title=1"><script>document.title=1</script> [a+'
ROWS = [
    {"id": f"q{n}", "kind": ["<b>odd</b>", "even"][n % 2 == 0], "question": f"{n}?", "answer": "yn"[n % 3 == 0]}
    for n in range(30)
]
ROWS[7]["question"] = f"{ATTACK}?"
OPTIONS = {"device": "cpu", "progress": False, "chat": False, "group_by": "kind"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its checkpoints answer n, then y after some reasoning, and then x without end."""
    folder = tmp_path_factory.mktemp("run")
    for step, text in (10, "?n</s>"), (20, "?<think>Hm</think>y</s>"), (30, "?xx"):
        save_reciting_model(folder / f"checkpoint-{step}", text, **SMALL)
    log = [{"step": step, "loss": 30 / step} for step in range(1, 31)] + [{"step": 20, "eval_loss": float("nan")}]
    (folder / "checkpoint-30" / "trainer_state.json").write_text(json.dumps({"log_history": log}))
    return folder


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if "CI" in os.environ else pytest.skip)("needs chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """It is offline, and fails the test on any error, or any request but for the file itself."""
    page, problems = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
    yield page
    page.close()
    assert not problems


def status(page, text):
    page.get_by_role("status").filter(has_text=text).wait_for()


@pytest.mark.slow
def test_a_reader_picks_two_rows_and_searches_and_filters_their_examples(run, page, tmp_path):
    def short(row, output):
        return len(output) < 2, f"It has {len(output)} letters."

    options = {"scorer": short, "metric": "exact_match", "max_new_tokens": 9, "token": "hf_secret"}
    result = modeling.sweep(run, ROWS, output=tmp_path, **options, **OPTIONS)
    page.goto(result.report.as_uri())
    status(page, "30 of 30 examples. checkpoint-20 is better on 20 and worse on 10.")
    titles = page.locator("figcaption b").all_inner_texts()
    assert titles == ["exact_match over steps", "Training loss", "Output tokens"]
    assert page.locator(".groups tr").nth(1).inner_text().split() == ["<b>odd</b>", "15", "33.3%", "66.7%", "0.0%"]
    page.get_by_text("Settings, and").click()
    assert "max_new_tokens\n9" in page.locator("dl").inner_text() and "hf_secret" not in result.report.read_text()

    first = page.locator("article").first
    assert "Hm" not in first.inner_text() and "letters" not in first.inner_text()
    first.get_by_text("Reasoning").click()
    first.get_by_text("Reasons for the score").first.click()
    assert "Hm" in first.inner_text() and "It has 1 letters." in first.inner_text()
    assert first.locator(".side").first.bounding_box()["width"] > 0.45 * page.viewport_size["width"]
    assert page.locator("article").count() == 20
    page.get_by_role("button").click()
    assert page.locator("article").count() == 30 and page.get_by_role("button").count() == 0

    page.select_option("[name=show]", "worse")
    status(page, "10 of 30")
    page.select_option("[name=group]", "<b>odd</b>")
    status(page, "5 of 30")
    page.select_option("[name=left]", label="checkpoint-20")
    page.select_option("[name=right]", label="checkpoint-30")
    status(page, "10 of 30 examples. checkpoint-30 is better on 0 and worse on 10.")
    page.get_by_label("Search").fill("> [A+")
    status(page, "1 of 30")
    assert all(text in first.inner_text() for text in (ATTACK, "id: q7", "xxxxxxxxx", "9 tokens, cut off"))
    assert page.title() != "1" and page.locator("article img, article script, .groups b").count() == 0


@pytest.mark.slow
def test_a_comparison_on_10000_examples(run, page, tmp_path):
    rows = [{"kind": n % 50, "question": f"{n}?", "answer": "y"} for n in range(10_000)]
    models = {"<i>one": run / "checkpoint-10", "two": run / "checkpoint-30"}
    result = modeling.compare(
        models, {"many": rows, "few": rows[:2]}, drift=False, max_new_tokens=1, output=tmp_path, **OPTIONS
    )
    page.goto(result.report.as_uri())
    status(page, "10,000 of 10,000")
    status(page, "2 of 2")
    assert page.locator("*").count() < 2000 and "decode tok/s" in page.inner_text("body")
    page.get_by_label("Search").first.fill("9999?")
    status(page, "1 of 10,000")
    assert "<i>one" in page.locator("article").first.inner_text()


def test_of_too_many_examples_those_that_changed_most_are_kept(run, tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "MAX_EXAMPLES", 2)
    rows = [{"kind": 1, "question": "?", "answer": answer} for answer in "abycy"]
    result = modeling.sweep(run, rows, output=tmp_path, max_new_tokens=9, **OPTIONS)
    assert [example["place"][:6] for example in block(result.report, "examples")] == ["item 3", "item 5"]
    assert [merit for merit, *_ in block(result.report, 1)] == [
        1,
        1,
    ] and "the 2 that changed most" in result.report.read_text()
