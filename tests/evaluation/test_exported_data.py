"""Data as `datasets` and pandas export it, and rows that resemble another layout."""

import json

import pytest

from modeling import ModelingError
from modeling.evaluation.metrics.matching import words
from tests.support.data import read_examples

datasets = pytest.importorskip("datasets")
SYSTEM, USER = {"role": "system", "content": "Be 'brief', or\n\"not\""}, {"role": "user", "content": "array(x) [a] {b}"}


def says(text):
    return {"role": "assistant", "content": text}


def content(data, **options):
    return [(e.prompt, e.messages, e.answers, e.choices, e.variables) for e in read_examples(data, **options).items]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [SYSTEM, USER], "completion": [says("yo")]},
        {"chosen": [USER, says("a")], "rejected": [USER, says("b")]},
        {"messages": [SYSTEM, USER, says("a")]},
        {"question": "Capital?", "answers": {"text": ["Oslo", "it's oslo"], "answer_start": [1, 2]}},
    ],
    ids=lambda row: " ".join(row),
)
def test_nested_cells_survive_to_csv_and_a_file_of_one_line(row, tmp_path):
    datasets.Dataset.from_list([row]).to_csv(tmp_path / "data.csv")
    (tmp_path / "data.jsonl").write_text(json.dumps(row))
    assert content(tmp_path / "data.csv") == content(tmp_path / "data.jsonl") == content([row])


def test_messages_that_a_table_has_cut_short_are_refused(tmp_path):
    (tmp_path / "data.csv").write_text("prompt,completion\n\"[{'role': 'user', 'content': 'H...\",Ho\n")
    with pytest.raises(ModelingError, match="line 2: the prompt looks like messages"):
        read_examples(tmp_path / "data.csv")


def test_several_answers_in_a_cell(tmp_path):
    (tmp_path / "data.csv").write_text("question,answer\nx,\"('Oslo', 'oslo')\"\ny,\"['four', 4]\"\nz,\"[1, 2]\"\n")
    assert [example[2] for example in content(tmp_path / "data.csv")] == [("Oslo", "oslo"), ("four", "4"), ("[1, 2]",)]


@pytest.mark.parametrize(
    ("name", "text"),
    [("test.csv", "question,answer\na,007\nb,1.50\n"), ("test.jsonl", '{"question": "a", "answer": "2020-01-01"}\n')],
)
def test_a_folder_reads_as_its_file_does(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    (tmp_path / name.replace("test", "train")).write_text(text.replace("0", "9"))
    assert content(tmp_path) == content(tmp_path / name)


def test_a_null_that_is_stored_as_json_stays(tmp_path):
    calls = [
        {"type": "function", "function": {"name": "f", "arguments": arguments}}
        for arguments in ({"a": 1}, {"a": "x", "b": None})
    ]
    rows = [{"prompt": [USER], "completion": [says("") | {"tool_calls": [call]}]} for call in calls]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk(tmp_path)
    assert content(tmp_path) == content(rows)


@pytest.mark.parametrize(
    "text", ['question\tanswer\tnote\n"Who\tA\nplain\tB\nsize 5"\tC\tok\n', 'text\n"He left\nsecond\nthird"\nfourth\n']
)
def test_rows_of_a_tsv_never_merge_without_a_note(text, tmp_path):
    (tmp_path / "data.tsv").write_text(text)
    assert any("line 2" in note and "stray" in note for note in read_examples(tmp_path / "data.tsv").notes)


def test_columns_that_only_resemble_known_ones():
    row = {"question": "q", "answer": "a", "history": "Smoker.", "tools": ["saw"], "grid": "1 2", "task_id": 3}
    assert content([row]) == [("q", (), ("a",), (), {})]
    assert "not used: history, tools, grid." in read_examples([row]).notes[0]


def test_verdicts_as_numbers_and_a_prompt_that_starts_before_its_pair():
    rows = [{"messages": [USER, says(text)], "label": label} for text, label in (("good", 1), ("bad", 0))]
    assert content(rows) == content([{"messages": [USER, says("good")]}])
    pair = {"prompt": [SYSTEM, USER], "chosen": [USER, says("a")], "rejected": [USER, says("b")]}
    assert content([pair])[0][1] == (SYSTEM, USER)


def test_llama_factorys_parts_and_reasoning_before_a_call():
    parts = [{"role": role, "content": [{"type": "text", "value": "x"}]} for role in ("user", "assistant")]
    assert content([{"messages": parts}]) == content([{"messages": [{"role": "user", "content": "x"}, says("x")]}])
    call = {"from": "function_call", "value": '<think>Hm.</think>\n\n{"name": "f", "arguments": {}}'}
    (((reply,),),) = [
        e.replies for e in read_examples([{"conversations": [{"from": "human", "value": "q"}, call]}]).items
    ]
    assert (reply["content"], reply["tool_calls"][0]["function"]["name"]) == ("<think>Hm.</think>", "f")


def test_a_loose_match_keeps_what_changes_a_value():
    same = [(".5", "0.5"), ("1 000", "1000"), ("**5**", "(5)"), ("well-known", "well known"), ("- Oslo", "Oslo.")]
    other = [(".5", "5"), ("-x", "x"), ("(1+2)*3", "1+2*3"), ("2*3", "2 3")]
    assert [words(a) == words(b) for a, b in same + other] == [True] * 5 + [False] * 4
