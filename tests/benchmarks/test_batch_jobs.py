from benchmarks.suites import batch_jobs
from tests.support.setups import load


def test_the_suite_runs_on_a_tiny_shape(llama, monkeypatch):
    sizes = {"CALLS": 3, "CALL_TOKENS": 4, "THREADS": 2, "TURNS": 2, "TURN_WORDS": 1, "TURN_TOKENS": 2}
    for name, value in (sizes | {"MEMORY_ROWS": (5, 9)}).items():
        monkeypatch.setattr(batch_jobs, name, value)
    with load(llama.folder) as lm:
        figures = [*batch_jobs.async_calls(lm), batch_jobs.threads(lm), batch_jobs.file_job(lm, 5, 1, 2)]
        *peaks, growth = batch_jobs.memory(lm)
    assert all(figure.value > 0 for figure in (*figures, *peaks)) and growth.target
