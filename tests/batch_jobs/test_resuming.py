"""After a kill or a full disk, the same job goes on to the very file that an undisturbed one writes."""

import json
import random
import resource
import sys
import time

import pytest
import torch

import modeling
from modeling import ModelingError
from modeling.batch_jobs.output import OutputFile
from modeling.cli import main
from tests.support.batch_jobs import LOADING, SAMPLING, undisturbed, wait_until, write_rows
from tests.support.ranks import CONTEXT
from tests.support.setups import assert_idle, load

ROWS = 600
FLAGS = ["--temperature=1", "--seed=7", "--max-new-tokens=24", "--device=cpu", "--max-cache-tokens=1024"]
FLAGS += ["--deterministic", "--stop-token-ids", *map(str, SAMPLING["stop_token_ids"])]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "data.jsonl", ROWS)


@pytest.fixture(scope="module")
def expected(llama, data):
    return undisturbed(llama.folder, data)


def command(arguments, most_bytes=resource.RLIM_INFINITY):
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    sys.exit(main(arguments))


def start(llama, data, output, *limit):
    arguments = ["batch", str(llama.folder), str(data), "--output", str(output), *FLAGS]
    (process := CONTEXT.Process(target=command, args=(arguments, *limit))).start()
    return process


def size(path):
    return path.stat().st_size if path.exists() else -1


def test_the_command_is_killed_at_random_times(llama, data, expected, tmp_path):
    output, chance, sizes = tmp_path / "out.jsonl", random.Random(0), []
    for share in (0, *sorted(chance.uniform(0, 0.7) for _ in range(4))):
        process, goal = start(llama, data, output), max(share * len(expected), size(output) + 1)
        wait_until(lambda: size(output) >= goal or not process.is_alive())  # noqa: B023
        time.sleep(chance.uniform(0, 0.03))
        process.kill()
        process.join()
        sizes.append(size(output))
    assert len({size for size in sizes if 0 < size < len(expected)}) > 2
    result = modeling.batch(llama.folder, data, output, **SAMPLING, **LOADING)
    assert output.read_bytes() == expected and 0 < result.resumed <= ROWS and result.errors == ROWS // 50


@pytest.mark.parametrize("full", ["store", pytest.param("output", marks=pytest.mark.slow)])
def test_a_full_disk(llama, data, expected, tmp_path, full):
    output = tmp_path / "out.jsonl"
    if full == "output":  # Long columns make the output outgrow the store.
        rows = [json.loads(line) | {"notes": "x" * 40_000} for line in data.read_text().splitlines()[8:48]]
        (data := tmp_path / "long.jsonl").write_text("\n".join(map(json.dumps, rows)))
        expected = undisturbed(llama.folder, data)
    (process := start(llama, data, output, 1_000_000 if full == "output" else 60_000)).join()
    written = output.read_bytes()
    assert process.exitcode == 1 and expected.startswith(written) and written[-1:] in (b"", b"\n")
    modeling.batch(llama.folder, data, output, **SAMPLING, **LOADING)
    assert output.read_bytes() == expected


def test_rows_that_finished_early_and_half_a_line(llama, data, expected, tmp_path, monkeypatch):
    lm, output, add = load(llama.folder, **LOADING), tmp_path / "out.jsonl", OutputFile.add
    finished = set()

    def lose_row_100(file, lines):
        add(file, {index: line for index, line in lines.items() if index != 100})
        finished.update(lines)
        if finished >= set(range(250)):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputFile, "add", lose_row_100)
        modeling.batch(lm, data, output, **SAMPLING)
    assert_idle(lm)
    output.write_bytes(output.read_bytes()[:-9])
    changed = data.read_text().replace('row 150"', 'row 150, mended"')
    (mended := tmp_path / "mended.jsonl").write_text(changed)
    before, result = lm.stats.requests, modeling.batch(lm, mended, output, **SAMPLING)
    assert result.resumed > 200 and lm.stats.requests - before <= ROWS - result.resumed
    lines, others = output.read_bytes().splitlines(), expected.splitlines()
    assert [index for index in range(ROWS) if lines[index] != others[index]] == [150] and len(lines) == ROWS


def test_it_refuses_to_mix_results(llama, data, expected, tmp_path):
    lm, output = load(llama.folder, **LOADING), tmp_path / "out.jsonl"
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    modeling.batch(lm, data, output, limit=20, **SAMPLING)
    other, written = load(llama.folder, **LOADING), output.read_bytes()
    other.model.norm.weight.mul_(2)
    for cause, (model, given, options) in {
        "another seed and top_k": (lm, rows, {"seed": 8, "top_k": 5}),
        "another regex": (lm, rows, {"regex": "a+"}),
        "another model": (other, rows, {}),
        "its line 4 is not The data, item 4": (lm, [*rows[:3], *rows[4:]], {}),
        "its line 1 is not": (lm, [{"prompt": row["prompt"]} for row in rows], {}),
        "more rows than the 9": (lm, rows[:9], {}),
    }.items():
        with pytest.raises(ModelingError, match=cause):
            modeling.batch(model, given, output, **SAMPLING | options)
        assert output.read_bytes() == written
    assert modeling.batch(lm, rows, output, limit=40, top_p=1.0, **SAMPLING).resumed == 20
    assert output.read_bytes().splitlines() == expected.splitlines()[:40]


def test_zeros_from_a_power_cut_and_an_iterator_that_raises(llama, data, expected, tmp_path):
    lm, output = load(llama.folder, **LOADING), tmp_path / "out.jsonl"

    def breaking():
        yield from map(json.loads, data.read_text().splitlines()[:30])
        raise ConnectionError

    with pytest.raises(ConnectionError, match="The 30 rows before it"):
        modeling.batch(lm, breaking(), output, **SAMPLING)
    output.write_bytes((written := output.read_bytes())[:-400] + bytes(200) + written[-200:])
    assert 20 < modeling.batch(lm, data, output, limit=40, **SAMPLING).resumed < 30
    assert output.read_bytes().splitlines() == expected.splitlines()[:40]


def test_a_file_that_is_not_its_own_is_left_alone(llama, data, tmp_path):
    lm, output = load(llama.folder), tmp_path / "out.jsonl"
    with pytest.raises(ModelingError, match="is an input"):
        modeling.batch(lm, data, data)
    with OutputFile(output, None, {}).opened(), pytest.raises(ModelingError, match="Another job is writing"):
        modeling.batch(lm, data, output)
    output.write_text("precious")
    with pytest.raises(ModelingError, match="is not empty"):
        modeling.batch(lm, data, output)
    assert output.read_text() == "precious"


def test_a_file_that_breaks_off_is_done_up_to_there_and_goes_on_once_mended(llama, tmp_path):
    lm, data, output = load(llama.folder), tmp_path / "data.csv", tmp_path / "out.jsonl"
    data.write_text('id,prompt\n1,a\n2,b\n3,"c"d\n')
    with pytest.raises(ModelingError, match=r"line 4.*stray quote.*The 2 rows before it"):
        modeling.batch(lm, data, output, max_new_tokens=2)
    data.write_text("id,prompt\n1,a\n2,b\n3,c\n")
    result = modeling.batch(lm, data, output, max_new_tokens=2)
    assert (result.rows, result.resumed) == (3, 2)
