"""Evaluations that are shared out among ranks."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import modeling
from modeling import ModelingError
from modeling.evaluation.data.examples import Example
from modeling.evaluation.splitting import share_out
from tests.support import families
from tests.support.adapters import save_adapter
from tests.support.ranks import LOOPBACK, free_port
from tests.support.setups import load
from tests.support.tiny import LLAMA, save_tiny, save_tokenizer

PASSAGES = ["Rivers run to the sea. " * 3, "Bread is made of flour. " * 3]
CHOICES = [{"prompt": f"{PASSAGES[i % 2]}Question {i}:", "choices": ["yes", "no"], "answer": "no"} for i in range(37)]
TASKS = {
    "choice": (CHOICES, {}),
    "generate": (
        [{"prompt": f"{i} plus {i}", "answer": str(2 * i)} for i in range(5)],
        {"max_new_tokens": 3, "chat": False},
    ),
    "perplexity": (["a single text"], {}),
}


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, rel=1e-4, abs=1e-4) if isinstance(value, float) else value


def evaluate_all(rank, folder, **options):
    with load(folder, **options) as lm:
        results = [modeling.evaluate(lm, data, **settings) for data, settings in TASKS.values()]
        return [[result.metrics, result.examples] for result in results], lm.stats.computed_tokens


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    tiny = save_tiny(tmp_path_factory.mktemp("experts"), families.CONFIGS["mixtral"] | {"vocab_size": 260})
    save_tokenizer(tiny.folder)
    return tiny.folder, *evaluate_all(0, tiny.folder)


@pytest.mark.parametrize("option", ["data_parallel", "expert_parallel"])
def test_ranks_get_the_results_of_one_process_for_no_more_work(option, experts, two):
    folder, expected, work = experts
    results, works = zip(*two(evaluate_all, folder, **{option: 2}), strict=True)
    assert list(results) == [approximately(expected)] * 2
    assert max(works) < 0.6 * work and sum(works) < work + len(PASSAGES[0]) / 4


def test_copies_of_a_tensor_parallel_model(experts, four):
    folder, expected, work = experts
    for results, rank_work in four(evaluate_all, folder, tensor_parallel=2, data_parallel=2):
        assert results == approximately(expected) and rank_work < 0.6 * work


@pytest.mark.parametrize("copies", [2, 3, 8])
def test_examples_that_start_alike_stay_together(copies):
    examples = [Example("", ("x",), f"{i % 101:03} is a passage, and {i} a question") for i in range(303)]
    shares = share_out(examples, copies)
    assert sorted(index for share in shares for index in share) == list(range(303))
    assert sum(len({index % 101 for index in share}) for share in shares) == 101
    assert max(map(len, shares)) <= 1.25 * 303 / copies


def evaluate_badly(rank, folder):
    with load(folder, data_parallel=2) as lm:
        with pytest.raises(ModelingError, match="different examples or options"):
            modeling.evaluate(lm, ["one", "two", f"rank {rank}"])
        with pytest.raises(ModelingError) as raised:
            modeling.evaluate(lm, [*CHOICES[:3], CHOICES[0] | {"prompt": "too long " * 200}])
        return str(raised.value)


def test_a_bad_example_on_one_rank_is_reported_by_all(llama, two):
    with load(llama.folder) as lm, pytest.raises(ModelingError) as alone:
        modeling.evaluate(lm, [*CHOICES[:3], CHOICES[0] | {"prompt": "too long " * 200}])
    assert all(message.endswith(str(alone.value)) for message in two(evaluate_badly, llama.folder))


def run_sweep(rank, folder, **options):
    result = modeling.sweep(folder, CHOICES[:6], device="cpu", progress=False, **options)
    assert result.report.exists()
    return [[row.name, row.metrics] for row in result.rows], list(result.failures)


@pytest.mark.parametrize("option", ["data_parallel", "tensor_parallel"])
def test_sweep(option, llama, two, tmp_path):
    run = tmp_path / "run"
    save_adapter(llama.folder, run / "checkpoint-1")
    save_tiny(run / "checkpoint-2", LLAMA, seed=1)
    (shutil.copytree(run / "checkpoint-1", run / "checkpoint-3") / "adapter_model.safetensors").write_bytes(b"half")
    rows, failures = run_sweep(0, run, output=tmp_path / "alone")
    assert len(rows) == 3 and failures == ["checkpoint-3"]
    assert two(run_sweep, run, **{option: 2}) == [(approximately(rows), failures)] * 2
    written = (store := run / "sweep" / "results.sqlite").stat().st_size
    (run / "checkpoint-1").rename(tmp_path / "removed")
    assert two(run_sweep, run, **{option: 2}) == [(approximately(rows), failures)] * 2
    assert store.stat().st_size == written


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--tensor-parallel=2"]], ids=["data", "tensor"])
def test_eval_under_torchrun_prints_one_result(flags, llama, tmp_path):
    (data := tmp_path / "data.json").write_text(json.dumps(CHOICES))
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [
        "-m",
        "modeling",
        "eval",
        llama.folder,
        data,
        "--json",
        "--device=cpu",
        "--output",
        tmp_path / "out.json",
    ]
    ran = subprocess.run(
        [sys.executable, *launch, f"--master-port={free_port()}", *command, *flags],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert ran.returncode == 0, ran.stderr
    with load(llama.folder) as lm:
        assert json.loads(ran.stdout)["metrics"] == approximately(modeling.evaluate(lm, data).metrics)
    assert (tmp_path / "out.json").exists()


def drifts(rank, run, baseline, **options):
    base = json.loads((baseline / "adapter_config.json").read_text())["base_model_name_or_path"]
    result = modeling.sweep(
        run, ["one", "two more"], baseline=baseline, base=base, device="cpu", progress=False, **options
    )
    return [row.metrics["drift"] for row in result.rows]


@pytest.mark.parametrize("option", ["tensor_parallel", "data_parallel"])
@pytest.mark.slow
def test_drift_in_one_model_and_from_a_second_is_that_of_one_process(option, llama, two, tmp_path):
    baseline, run = save_adapter(llama.folder, tmp_path / "sft").folder, tmp_path / "run"
    save_adapter(llama.folder, run / "checkpoint-1", 1)
    save_tiny(run / "checkpoint-2", LLAMA, 2)
    expected = drifts(0, run, baseline, output=tmp_path / "alone")
    assert two(drifts, run, baseline, **{option: 2}) == [pytest.approx(expected, rel=1e-4)] * 2
