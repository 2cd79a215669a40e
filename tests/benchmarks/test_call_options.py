from benchmarks.suites import call_options
from tests.support.setups import load


def test_the_suite_runs_on_a_tiny_shape(llama, monkeypatch):
    for name, value in {"VOCABULARY": 128, "NUM_REQUESTS": 3, "NUM_TOKENS": 4, "PROMPT_LENGTHS": (5, 9)}.items():
        monkeypatch.setattr(call_options, name, value)
    with load(llama.folder) as lm:
        figures = {figure.name: figure.value for figure in call_options.measure(lm, "tiny")}
    assert len(figures) == 2 + 2 * len(call_options.OPTIONS)
    assert figures["tiny, first token after 9"] > 0 and figures["tiny, penalties"] > 0
