"""Structured output in `evaluate`, `sweep` and the commands."""

import json
import re
from pathlib import Path
from typing import Literal

import pytest

import modeling
from modeling import ModelingError
from modeling.cli import main
from modeling.evaluation.tasks import read_task
from tests.support.chat import save_chat_model
from tests.support.setups import load

pydantic, _ = map(pytest.importorskip, ("pydantic", "llguidance"))
ROWS = [{"question": question, "answer": "a"} for question in ("One?", "Two?")]
RELEASED = Path(__file__).parent / "released"


def pet(*kinds):
    return pydantic.create_model("Pet", __config__={"extra": "forbid"}, kind=(Literal[kinds], ...))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_chat_model(tmp_path_factory.mktemp("qwen"), "qwen2_5", max_position_embeddings=256).folder)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"json_schema": pet("cat", "dog")}, r'\{"kind": "(cat|dog)"\}'),
        ({"json_schema": {"type": "boolean"}}, "true|false"),
        ({"regex": r"[a-c]\n\d"}, r"[a-c]\n\d"),
        ({"choices": ["yes", "no"]}, "yes|no"),
        ({"grammar": 'start: "x" /[0-9]/'}, r"x\d"),
    ],
)
def test_every_answer_follows_the_constraint_past_line_breaks(folder, options, pattern):
    for record in modeling.evaluate(load(folder), ROWS, chat=False, **options).examples:
        assert re.fullmatch(pattern, record["prediction"]) and record["finish_reason"] == "eos"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "("}, "regex cannot be"),
        ({"regex": ["a", "b"]}, "regex must be"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema cannot be enforced"),
        ({"regex": "a", "choices": ["a"]}, "cannot go together"),
        ({"json_schema": {}, "task": "perplexity"}, "json_schema applies only to generated answers"),
    ],
)
def test_a_bad_constraint_is_refused_without_a_model(options, message):
    with pytest.raises(ModelingError, match=message):
        read_task(ROWS, options)


def test_a_sweep_computes_again_when_a_class_of_the_same_name_has_changed(tmp_path):
    for kind in ("cat", "dog"):
        options = {
            "base": RELEASED / "base",
            "output": tmp_path,
            "progress": False,
            "chat": False,
            "json_schema": pet(kind),
        }
        for row in modeling.sweep(RELEASED / "run", ROWS, **options).rows:
            assert json.loads(row.examples[0]["output"]) == {"kind": kind}


def test_the_commands_read_a_constraint_inline_or_from_a_file(folder, tmp_path, capsys):
    (schema := tmp_path / "schema.json").write_text('{"const": "né"}', "utf-16")
    (grammar := tmp_path / "a.lark").write_text('start: "né"\r\n', "utf-8-sig")
    given = [("--json-schema", schema), ("--json-schema", '{"const": "né"}'), ("--grammar", grammar)]
    for flag, value in [*given, ("--grammar", 'start: "né"'), ("--choices", "né")]:
        main(["generate", folder, "Hi", "--raw", flag, str(value)])
        out, err = capsys.readouterr()
        assert out.strip('"\n') == "né" and "cut off" not in err
    main(["generate", folder, "Hi", "--raw", "--regex", "[a-z]{50}", "--max-new-tokens", "3"])
    assert "cut off" in capsys.readouterr().err
    (data := tmp_path / "data.json").write_text(json.dumps(ROWS))
    main(["eval", folder, str(data), "--json", "--no-chat", "--choices", "a"])
    assert json.loads(capsys.readouterr().out)["metrics"]["exact_match"] == 1
