import io
import json
import random

import numpy as np
import pytest

from modeling import ModelingError
from modeling.evaluation.data.text_files import decode_text
from modeling.evaluation.tasks import read_task
from tests.support.data import read_examples

EXPECTED = [("Où, ça?", ("ici", "là", "non"), ("là",)), ("Two\nlines", ("x", "y", "z"), ("x",))]
ROWS = [{"question": q, "choices": list(choices), "answer": answer} for q, choices, (answer,) in EXPECTED]
CSV = 'question,A,B,C,answer\n"Où, ça?",ici,là,non,B\n"Two\nlines",x,y,z,A\n'
REPLY = {"role": "assistant", "content": "Ho"}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def answered(*answers, **changes):
    return lines(row | {"answer": answer} | changes for row, answer in zip(ROWS, answers, strict=True))


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_examples(tmp_path / name, **options)


FORMS = {
    "text.jsonl": lines(ROWS),
    "index.jsonl": answered(1, 0),
    "from one.jsonl": lines([ROWS[0] | {"answer": "2"}, ROWS[1] | {"answer": 1.0}]),
    "letters.jsonl": answered("b", "(A)"),
    "mixed.jsonl": answered("LÀ", 0),
    "windows.jsonl": "\ufeff" + lines(ROWS).replace("\n", "\r\n\r\n"),
    "lines.json": lines(ROWS),
    "pretty.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 3, "data": ROWS}),
    "by column.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "labelled.jsonl": lines(
        {"Question": q, "choices": {"text": c, "label": ["1", "2", "3"]}, "answerKey": str(c.index(a) + 1)}
        for q, c, (a,) in EXPECTED
    ),
    "plain.csv": CSV,
    "unicode.txt": CSV.replace(",", "\t").replace("ù\t", "ù,").encode("utf-16"),
    "latin.csv": CSV.encode("cp1252"),
    "excel.csv": '\ufeffsep=;\r\nMy "quiz;;\r\n;;\r\n Question ;Option 1;Option 2;Option 3;Correct Answer;;\r\n'
    'Où, ça?;ici;là;non;là;;\r\n;;;;\r\n\r\n"Two\r\nlines";x;y;z;x\r\n',
    "pandas.csv": ",question,choices,label\n0,\"Où, ça?\",\"['ici', 'là', 'non']\",1\n"
    "1,\"Two\nlines\",['x' 'y' 'z'],0\n",
    "bars.csv": 'QUESTION,CHOICES,ANSWER\n"Où, ça?",ici | là | non,1\n"Two\nlines",x|y|z,0\n',
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_the_same(name, tmp_path):
    found = read(tmp_path, name, FORMS[name], answer_as="index1" if name == "from one.jsonl" else None)
    assert [(e.prompt, e.choices, e.answers) for e in found.items] == EXPECTED
    assert (found.kind, bool(found.notes)) == ("choice", name == "latin.csv")


@pytest.mark.parametrize(
    ("answers", "right", "note"), [((3, 1), ["non", "x"], "from 1"), ((2, 1), ["non", "y"], "from 0")]
)
def test_the_origin_of_an_index_is_reported_when_no_answer_is_0(answers, right, note, tmp_path):
    found = read(tmp_path, "a.jsonl", answered(*answers))
    assert [e.answers[0] for e in found.items] == right and f"counted {note}" in found.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", lines(ROWS) + '\n{"question": "cut', "line 4: .*not valid JSON"),
        ("a.jsonl", lines([*ROWS, {"question": "q", "choices": ["a", "b"]}]), "line 3: the answer is missing"),
        ("a.jsonl", lines([*ROWS, 7]), "line 3: an example must be"),
        ("a.jsonl", answered(0, 3), "line 2: the answer '3' names none of the 3 choices"),
        ("a.jsonl", answered(0, -1), "line 2: the answer '-1'"),
        ("a.jsonl", answered(True, 0), "line 1: the answer 'True'"),
        ("a.jsonl", answered(2, 1, choices=["1", "2", "3"]), r"line 1: .*'2' \(as text\) or '3' \(as index0\)"),
        ("a.jsonl", answered("A", "B", choices=["B", "A"]), "line 1: .*--answer-as"),
        ("a.jsonl", answered(0, 0, choices=["only"]), "line 1: the choices must be a list of two"),
        ("a.jsonl", answered(0, 0, context="c"), "line 1: the prompt may be question or context"),
        ("a.jsonl", answered(0, 0, Answer=1), "line 1: .*the same column"),
        ("a.jsonl", lines([{"q": "a", "r": "b"}]), "the columns q, r make no task"),
        ("a.jsonl", lines([{"messages": [{"role": "user", "content": "Hi"}]}]), "line 1: the last message"),
        ("a.json", json.dumps([ROWS[0], ROWS[1] | {"question": ""}], indent=1), "line 11: the question is missing"),
        ("a.jsonl", '{"question": "q", "answer": "a", "answer": "b"}', "line 1: .*'answer' is given twice"),
        ("a.jsonl", lines([{"messages": [{"role": "user", "content": None}, REPLY]}]), "line 1: .*message 1 .*text"),
        ("a.jsonl", lines([{"messages": [{"role": "user", "content": "\ud83d"}, REPLY]}]), "line 1: .*surrogate"),
        ("a.jsonl", lines([{"messages": [REPLY], "choices": ["a", "b"], "answer": 1}]), "choices need a prompt"),
        ("a.jsonl", lines([{"messages": [{"role": None, "content": "Hi"}, REPLY]}]), "line 1: the role of message 1"),
        ("a.csv", "question,answer,,\nWell, is it?,yes,\n", "line 2: 4 cells under a header of 2"),
        ("a.csv", CSV + "q,a,b,c,d,A\n", "line 5: 6 cells under a header of 5"),
        ("a.csv", CSV + '"q,a,b,c,A\n', "line 5: .*stray quote"),
        ("a.csv", CSV + "q,a,,c,A\n", "line 5: the choice 2 is missing"),
        ("a.csv", "question,answer,answer\nq,a,b\n", "line 1: .*'answer' twice"),
        ("a.csv", "question,answer,Answer\nq,a,b\n", "line 2: the names answer and Answer mean the same"),
        ("a.txt", "é\n".encode() + b"\xff\n", "line 2: .*UTF-8"),
        ("a.txt", b"one\n" + "привет".encode("cp1251"), "line 2: .*UTF-8"),
        ("a.txt", "你好世界\n".encode("gbk"), "line 1: .*UTF-8"),
        ("a.csv", "x,y\n1,2\n", "no header"),
        ("a.csv", "question,answer\n", "no examples"),
        ("a.txt", b"PAR1\x15\x04\x00\x00", "not text"),
        ("a.csv", "Frage,Antwort\nWas?,Das\nquestion,answer\nWer?,Der\n", "line 3 looks like the header"),
        ("a.csv.gz", b"\x1f\x8b\x08", "cannot be unpacked"),
        ("a.parquet", b"PAR1", "a.parquet cannot be read"),
        ("a.xlsx", b"PK\x03\x04", "workbook"),
    ],
)
def test_bad_and_ambiguous_data_is_named_with_its_line(name, content, message, tmp_path):
    with pytest.raises(ModelingError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("split", "texts"), [(None, ["a", "b", "c"]), ("paragraph", ["a\nb", "c"]), ("file", ["a\nb\n \nc\n"])]
)
def test_plain_text(split, texts, tmp_path):
    assert [e.answers[0] for e in read(tmp_path, "a.txt", "\ufeffa\r\nb\r\n \r\nc\r\n", split=split).items] == texts


def test_columns_by_name_and_the_kinds_that_they_suggest(tmp_path):
    found = read(
        tmp_path, "a.csv", "Frage;Hinweis;Lösung\nq;h;a\n", columns={"prompt": ["hinweis", "Frage"], "answer": "Lösung"}
    )
    assert (found.kind, found.items[0].prompt, found.items[0].answers) == ("generate", "h\n\nq", ("a",))
    assert read_examples([{"prompt": "q", "completion": "a"}]).kind == "perplexity"


def test_a_row_that_lists_letters_or_column_names_is_not_the_header(tmp_path):
    texts = ["first", "Pick a, b, c, d", "Give input, output, answer, label"]
    found = read(tmp_path, "a.csv", "text\n" + "".join(f'"{text}"\n' for text in texts))
    assert [e.answers[0] for e in found.items] == texts
    found = read(tmp_path, "a.csv", "question,choices,answer\nq,x|y,y\nr,z|a|b|c|d|e|f,a\n", answer_as="text")
    assert [e.answers[0] for e in found.items] == ["y", "a"]


def test_one_column_from_a_spreadsheet_that_uses_semicolons(tmp_path):
    found = read(tmp_path, "a.csv", 'text\r\nWell, yes\r\n"No; never"\r\n')
    assert [e.answers[0] for e in found.items] == ["Well, yes", "No; never"] and "one column" in found.notes[0]


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    (found,) = read_examples([{"messages": [{"role": "user", "content": parts}, REPLY | {"content": parts}]}]).items
    assert (found.messages, found.answers) == (({"role": "user", "content": "Hi"},), ("Hi",))


def test_roles_are_spelled_as_templates_expect():
    (found,) = read_examples([{"messages": [{"role": "User ", "content": "Hi"}, REPLY | {"role": "ASSISTANT"}]}]).items
    assert (found.messages, found.answers) == (({"role": "user", "content": "Hi"},), ("Ho",))


def test_a_data_frame_gives_its_rows_and_an_open_file_is_refused():
    frame = pytest.importorskip("pandas").DataFrame([row | {"choices": np.array(row["choices"])} for row in ROWS])
    assert [(e.prompt, e.choices, e.answers) for e in read_examples(frame).items] == EXPECTED
    with pytest.raises(ModelingError, match="path"):
        read_examples(io.StringIO(lines(ROWS)))


def test_a_named_column_is_used_or_refused():
    row = {"question": "q", "answer": "a", "chat": [{"role": "user", "content": "Hi"}], "text": "t"}
    assert read_examples([row], columns={"messages": "chat"}).items[0].messages == tuple(row["chat"])
    with pytest.raises(ModelingError, match="named as the prompt would go unused"):
        read_examples([{"q": "q", "text": "t"}], columns={"prompt": "q"})


def test_an_example_that_is_also_a_shot_is_reported():
    assert "1 of the examples are also shots" in read_task(ROWS, {"shots": 1, "shots_from": ROWS}).notes[0]
    assert read_task(ROWS, {"shots": 1}).notes == []


def test_shots_are_held_out_and_a_template_may_list_the_choices():
    task = read_task(ROWS, {"shots": 1, "template": "Q: {prompt}\n{choices}\nA:"})
    (example,) = task.examples
    assert task.context(example) == "Q: Où, ça?\nA. ici\nB. là\nC. non\nA: B\n\nQ: Two\nlines\nA. x\nB. y\nC. z\nA:"
    assert (example.choices, example.answers) == (("A", "B", "C"), ("A",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 2}, "too few"),
        ({"window": 8}, "window applies only"),
        ({"system": "Be brief."}, "system applies only"),
        ({"template": "Q: {question}"}, "must hold {prompt}"),
        ({"task": "generate", "extract": ""}, "extract must be text that is not empty"),
        ({"chat": True, "system": 5}, "system must be text"),
        ({"template": "\udce9 {prompt}"}, "template must be valid Unicode"),
        ({"columns": ["question"]}, "columns must map"),
        ({"columns": {"prompt": []}}, "columns must map"),
        ({"shot": 1}, "Did you mean 'shots'"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    with pytest.raises(ModelingError, match=message):
        read_task(ROWS, options)


def test_messages_cannot_go_without_the_chat_template():
    with pytest.raises(ModelingError, match="chat=False"):
        read_task([{"messages": [{"role": "user", "content": "Hi"}, REPLY]}], {"chat": False})


TABLE = "Rows:\n| question | choices | answer |\n|---|---|---|\n| a | b | c |\n| d | e | f |"


@pytest.mark.parametrize(
    ("name", "content", "expected", "note"),
    [
        ("a.csv", "prompt,target,id\nquestion,answer,label\nq,a,2\n", [("question", "answer"), ("q", "a")], None),
        (
            "a.csv",
            "text\nfirst\nquestion, answer\nlast\n",
            [("", "first"), ("", "question, answer"), ("", "last")],
            "one",
        ),
        ("a.csv", f'question,answer\n"{TABLE}",a\n', [(TABLE, "a")], None),
        ("a.csv", f'answer,question\na,"{TABLE}"\n', [(TABLE, "a")], None),
        ("a.csv", f'text\n"{TABLE}"\n', [("", TABLE)], None),
        ("a.csv", "Text\nquestion,answer\nq,a\n", [("q", "a")], None),
        ("a.csv", "Quiz, week 3\nquestion,answer\nq,a\n", [("q", "a")], "taken for a title"),
        ("a.csv", "question,answer\nq,a\nquestion,answer\nr,b\n", [("q", "a"), ("r", "b")], "repeat the header"),
        ("a.csv", "```csv\ntext\nfirst\n```\n", [("", "first")], None),
        ("a.jsonl", lines([{"chosen": "Yes", "rejected": "No"}]), [("", "Yes")], "have no prompt"),
        ("a.md", "| question | answer |\n|---|:-:|\n| q | a |\n", [("q", "a")], None),
        ("a.txt", "question, answer\nand so on\n", [("", "question, answer"), ("", "and so on")], None),
        ("a.csv", "question,answer\nq,\"['Oslo', 'oslo']\"\n", [("q", "Oslo", "oslo")], "a list of right answers"),
        ("a.csv", "question,answer\nq,\"{'text': ['Oslo'], 'start': [1]}\"\n", [("q", "Oslo")], "a list of right"),
        ("a.csv", 'question,answer\nSort,"[1, 2]"\n', [("Sort", "[1, 2]")], None),
        ("a.csv", "prompt,output\nq,\"['a', 'b']\"\n", [("q", "['a', 'b']")], None),
        ("a.jsonl", lines([{"question": "q", "answer": "['a']"}]), [("q", "['a']")], "brackets and all"),
        ("a.tsv", 'question\tanswer\n"Up\ta\nIn"\tb\n', [('"Up', "a"), ('In"', "b")], "read as text"),
        ("a.tsv", 'question\tanswer\n"Up" or in?\ta\n', [('"Up" or in?', "a")], "read as text"),
        ("a.tsv", 'question\tanswer\n"Two\nlines ""here"""\ta\n', [('Two\nlines "here"', "a")], None),
        ("a.csv", 'question,answer\n"Up,a\nIn",b\n', [("Up,a\nIn", "b")], "Is the quote a stray"),
    ],
)
def test_what_a_table_holds_does_not_change_how_it_is_read(name, content, expected, note, tmp_path):
    found = read(tmp_path, name, content)
    assert [(e.prompt, *e.answers) for e in found.items] == expected
    assert note in found.notes[0] if note else found.notes == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_short_and_unusual_text_keeps_its_characters(encoding):
    words, generator = ["Où", "ça", "é", "€", "“q”", "½", "the", "###", "{}", "\n", "\t"], random.Random(0)
    words += ["你好", "🙂", "привет", "\x1b", "\u200b", "\ufffd", "Ã©"] * (encoding != "cp1252")
    for size in [0, 1, 2, 3, 10, 200] * 20:
        text, notes = "a " + " ".join(generator.choices(words, k=size)), []
        assert decode_text(text.encode(encoding), "It", notes) == text
        assert bool(notes) == (encoding == "cp1252" and not text.isascii())
