"""The layouts of TRL's and LLaMA-Factory's data, and the containers of `datasets`."""

import bz2
import gzip
import json
import lzma
import zipfile

import pytest

from modeling import ModelingError
from modeling.evaluation.tasks import read_task
from tests.support.chat import TOOLS


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def share(role, value):
    return {"from": role, "value": value}


SYSTEM, USER, GOOD, BAD = say("system", "S"), say("user", "Q"), say("assistant", "A"), say("assistant", "B")
CALL = {"name": "add", "arguments": {"a": 1}}
USE = [say("assistant", "", tool_calls=[{"type": "function", "function": CALL}]), say("tool", "1")]
SHARED_USE = [share("function_call", json.dumps(CALL)), share("observation", "1")]
PAIR = [[USER, GOOD], [USER, BAD]]

LAYOUTS = {
    "messages": ({"messages": [SYSTEM, USER, GOOD]}, [[SYSTEM, USER, GOOD]]),
    "prompt and completion": ({"prompt": [USER], "completion": [*USE, GOOD], "tools": TOOLS}, [[USER, *USE, GOOD]]),
    "tools as text": ({"messages": [USER, *USE[:1]], "tools": json.dumps(TOOLS)}, [[USER, *USE[:1]]]),
    "explicit pair": ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, PAIR),
    "implicit pair": ({"chosen": PAIR[0], "rejected": PAIR[1]}, PAIR),
    "pair that repeats its prompt": ({"prompt": "Q", "chosen": PAIR[0], "rejected": PAIR[1]}, PAIR),
    "unpaired": ({"prompt": [USER], "completion": [GOOD], "label": True}, [[USER, GOOD]]),
    "unpaired messages": ({"messages": [USER, GOOD], "label": True}, [[USER, GOOD]]),
    "prompt and solution": ({"prompt": [USER], "solution": "A"}, [[USER, GOOD]]),
    "alpaca": (
        {"instruction": "Do", "input": "this", "output": "A", "system": "S", "history": [["Q", "B"]]},
        [[SYSTEM, USER, BAD, say("user", "Do\nthis"), GOOD]],
    ),
    "alpaca pair": (
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B", "system": "S"},
        [[SYSTEM, *side] for side in PAIR],
    ),
    "sharegpt": (
        {
            "conversations": [share("human", "Q"), *SHARED_USE, share("gpt", "A")],
            "system": "S",
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
        [[SYSTEM, USER, *USE, GOOD]],
    ),
    "sharegpt pair": (
        {"conversations": [share("human", "Q")], "chosen": share("gpt", "A"), "rejected": share("gpt", "B")},
        PAIR,
    ),
}


def conversations(task):
    return [
        [[*task.messages(e), *reply] for reply in e.as_replies(e.choices or e.answers)] + [e.variables.get("tools")]
        for e in task.examples
    ]


@pytest.mark.parametrize("container", ["list", "parquet", "csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_conversation_that_is_trained_on(layout, container, tmp_path):
    (row, expected), path = LAYOUTS[layout], tmp_path / f"data.{container}"
    if container != "list":
        getattr(pytest.importorskip("pandas").DataFrame([row]), f"to_{container}")(path)
    task = read_task([row] if container == "list" else path, {})
    kind = "preference" if "pair " in f"{layout} " else "generate" if "solution" in row else "perplexity"
    assert (task.kind, task.chat, task.notes) == (kind, True, [])
    assert conversations(task) == [[*expected, TOOLS if "tools" in row else None]]


@pytest.mark.parametrize("column", ["label", "kto_tag"])
def test_undesirable_answers_are_left_out(column):
    task = read_task([{"prompt": "Q", "completion": text, column: text == "A"} for text in "ABA"], {})
    assert [e.place for e in task.examples] == ["item 1", "item 3"] and "1 of 3 rows are undesirable" in task.notes[0]


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"prompt": "Q"}, "Which column answers the prompt"),
        ({"prompt": [USER]}, "Which column answers the prompt"),
        ({"prompt": "Q", "completions": ["a", "b"], "labels": [True, False]}, "completions and labels are steps"),
        ({"prompt": "Q", "completion": "A", "label": 3}, "the answer may be completion or label"),
        ({"prompt": "Q", "completion": "A", "kto_tag": "so so"}, "ktotag must be true or false"),
        ({"input_ids": [1, 2], "labels": [1, 2]}, "inputids, labels make no task"),
        ({"messages": [say("user", [{"type": "image"}]), GOOD], "images": ["a.png"]}, "there is no file a.png"),
        ({"messages": [USER, GOOD], "tools": "[{"}, "tools is not valid JSON"),
        ({"instruction": "Q", "output": "A", "history": ["Hi"]}, "history must be a list of"),
        ({"chosen": [USER, GOOD], "rejected": "B"}, "both be text, or both be messages"),
    ],
)
def test_a_layout_that_cannot_be_scored_gets_a_question_that_names_the_column(row, question):
    with pytest.raises(ModelingError, match=question):
        read_task([row], {})


@pytest.mark.parametrize(
    ("more", "note"),
    [
        ({"image": "A caption."}, "not used: image"),
        ({"hint": "Think.", "id": 1}, "not used: hint"),
        ({"system": "S"}, "(--chat) are these used: system"),
        ({"id": 1, "source": "web", "system": "", "images": []}, None),
    ],
)
def test_a_column_that_could_change_the_result_gets_a_note(more, note):
    notes = read_task([{"question": "Q", "answer": "A"} | more], {"chat": False}).notes
    assert note in notes[0] if note else notes == []


ROWS = [{"messages": [USER, *USE, GOOD], "tools": TOOLS}, {"messages": [USER, BAD], "tools": None}]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_files(suffix, tmp_path):
    content, path = "\n".join(map(json.dumps, ROWS)).encode(), tmp_path / f"data.jsonl.{suffix}"
    if suffix == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("data.jsonl", content)
    else:
        path.write_bytes({"gz": gzip, "bz2": bz2, "xz": lzma}[suffix].compress(content))
    assert conversations(read_task(path, {})) == conversations(read_task(ROWS, {}))


def test_what_datasets_saves(tmp_path, monkeypatch):
    datasets, expected = pytest.importorskip("datasets"), conversations(read_task(ROWS, {}))
    for number, settings in enumerate([{}, {"on_mixed_types": "use_json"}]):
        data = datasets.Dataset.from_list(ROWS, **settings)
        data.save_to_disk(folder := tmp_path / str(number))
        data.to_parquet(tmp_path / "data.parquet")
        for given in (data, folder, next(folder.glob("*.arrow")), tmp_path / "data.parquet"):
            assert conversations(read_task(given, {})) == expected

    splits = datasets.DatasetDict(train=data.select([1]), test=data)
    splits.save_to_disk(tmp_path / "splits")
    task = read_task(tmp_path / "splits", {})
    assert conversations(task) == expected and "test was read" in task.notes[0]
    assert conversations(read_task(tmp_path / "splits", {"split": "train"})) == expected[1:]
    assert len(read_task(tmp_path / "splits", {"shots_from": tmp_path / "splits"}).shots) == 1
    with pytest.raises(ModelingError, match=r"'dev'.*test, train"):
        read_task(tmp_path / "splits", {"split": "dev"})

    monkeypatch.setattr(datasets, "load_dataset", lambda *named: {("someone/chats-v1.5", "main"): splits}[named])
    assert conversations(read_task("someone/chats-v1.5", {"subset": "main", "split": "test"})) == expected
    with pytest.raises(ModelingError, match="neither a file nor a data set"):
        read_task("someone/else", {})
