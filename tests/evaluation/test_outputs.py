import csv
import json
import os

import pytest

from modeling import ModelingError
from modeling.evaluation.outputs import RecordsFile, check_writable, write_text

READERS = {
    ".json": json.loads,
    ".jsonl": lambda text: [json.loads(line) for line in text.splitlines()],
    ".csv": lambda text: list(csv.DictReader(text.splitlines(), quoting=csv.QUOTE_NONNUMERIC)),
}


@pytest.mark.parametrize("suffix", READERS)
def test_records_carry_their_version(suffix, tmp_path):
    RecordsFile(path := tmp_path / f"out{suffix}").write([{"text": 'é, "x"', "logprob": -1.5}])
    assert READERS[suffix](path.read_text("utf-8-sig")) == [{"version": 1, "text": 'é, "x"', "logprob": -1.5}]


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(28, "No space left"), ModelingError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(fault, raised, tmp_path, monkeypatch):
    def fail(_):
        raise fault

    write_text(path := tmp_path / "out.json", "old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        write_text(path, "new")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_link_is_written_through_and_a_pipe_is_not_replaced(tmp_path):
    (link := tmp_path / "link.json").symlink_to(tmp_path / "real.json")
    write_text(link, "new")
    assert link.is_symlink() and (tmp_path / "real.json").read_text() == "new"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ModelingError, match="not a regular file"):
        check_writable(tmp_path / "pipe")
