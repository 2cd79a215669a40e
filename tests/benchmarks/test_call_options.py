import pytest

from benchmarks.suites import call_options
from tests.support.chat import save_chat_model
from tests.support.setups import load


def test_the_suite_runs_on_a_tiny_shape(tmp_path, monkeypatch):
    pytest.importorskip("llguidance")
    sizes = {"VOCABULARY": 128, "NUM_TOKENS": 4, "PROMPT_LENGTHS": (5, 9), "QUESTIONS": 8, "REPEATS": 1}
    for name, value in sizes.items():
        monkeypatch.setattr(call_options, name, value)
    save_chat_model(tmp_path, "qwen2_5")
    cases = {name: case._replace(requests=3) for name, case in call_options.CASES.items()}
    with load(tmp_path) as lm:
        rates = [figure for figure in call_options.options(lm, "tiny", cases) if figure.unit == "of plain"]
        others = [*call_options.first_tokens(lm, "tiny"), call_options.choice_questions(lm, "tiny")]
    assert len(rates) == len(cases) and len(others) == 3 and all(figure.value > 0 for figure in rates + others)
