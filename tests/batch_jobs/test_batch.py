"""`batch` writes what the model's own calls give, row by row."""

import json

import pytest
import torch

import modeling
from modeling import ModelingError
from modeling.batch_jobs import inputs
from modeling.batch_jobs.worker import row_seed
from modeling.cli import main
from tests.support.agreement import assert_close
from tests.support.setups import GPU_FLOAT32, QUEUED, TORCH, assert_idle, load
from tests.support.tiny import LLAMA, randomise, save_tokenizer
from tests.support.vision import SMALL, TALL, user

SHORT = {"max_new_tokens": 4}


@pytest.fixture(scope="module")
def lm(llama):
    return load(llama.folder)


@pytest.fixture
def run(tmp_path):
    def lines(model, data, **options):
        (output := tmp_path / "out.jsonl").unlink(missing_ok=True)
        lines.result = modeling.batch(model, data, output, **options)
        return [json.loads(line) for line in output.read_text().splitlines()]

    return lines


def say(text, role="user"):
    return {"role": role, "content": text}


@pytest.mark.parametrize("setup", [TORCH, QUEUED, GPU_FLOAT32])
def test_each_row_gets_what_transformers_generates_in_order(llama, run, setup):
    lm, rows = load(llama.folder, setup), [{"id": i, "prompt": f"Row {i}" + "!" * (i % 9)} for i in range(300)]
    found = run(lm, iter(rows), **SHORT)
    expected = lm.chat([[say(row["prompt"])] for row in rows], **SHORT)
    assert [(line["id"], line["prompt"], line["output"], line["finish_reason"]) for line in found] == [
        (*row.values(), out.text, out.finish_reason) for row, out in zip(rows, expected, strict=True)
    ]
    ids = lm.tokenizer.apply_chat_template([say(rows[7]["prompt"])], add_generation_prompt=True)["input_ids"]
    assert found[7]["output"] == lm.tokenizer.decode(llama.greedy(ids, 4), skip_special_tokens=True)
    assert (run.result.rows, run.result.errors, run.result.resumed) == (300, 0, 0)
    assert_idle(lm)


LAYOUTS = {
    "messages with their answer": ({"messages": [say("Q"), say("A", "assistant")]}, {}, [say("Q")]),
    "sharegpt": ({"conversations": [{"from": "human", "value": "Q"}]}, {}, [say("Q")]),
    "alpaca": (
        {"instruction": "Do", "input": "it", "output": "", "system": "S"},
        {},
        [say("S", "system"), say("Do\nit")],
    ),
    "text and two answers": ({"text": "Q", "label": 1, "target": 2}, {}, [say("Q")]),
    "named": ({"Body": "Q", "prompt": "no"}, {"columns": {"text": "body"}}, [say("Q")]),
    "system": ({"messages": [say("T", "system"), say("Q")]}, {"system": "S"}, [say("S", "system"), say("Q")]),
    "template": (
        {"Film title": "Up", "year": 2009},
        {"template": '{film title}, {year} {"a"}'},
        [say('Up, 2009 {"a"}')],
    ),
    "choices": ({"question": "Q", "choices": ["x", "y"]}, {"template": "{prompt}\n{choices}"}, [say("Q\nA. x\nB. y")]),
    "a prompt beside messages": ({"q": "Q", "messages": [say("no")]}, {"columns": {"prompt": "q"}}, [say("Q")]),
    "raw": ({"prompt": "Q"}, {"chat": False}, "Q"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(lm, run, layout):
    row, options, given = LAYOUTS[layout]
    sampling = {"logprobs": True, **SHORT}
    (line,) = run(lm, [row], **options, **sampling)
    (out,) = lm.complete([given], **sampling) if isinstance(given, str) else lm.chat([given], **sampling)
    assert (line["token_ids"], line["logprobs"]) == (out.token_ids, pytest.approx(out.logprobs, abs=1e-4))
    assert all(line["data_output" if name == "output" else name] == cell for name, cell in row.items())


def test_rows_of_several_forms_and_odd_cells(lm, run):
    import pandas

    odd = {"nan": float("nan"), "time": pandas.NaT, "half": "\ud83d", "line": "a\u2028b", (1, 2): b"hi"}
    rows = [{"prompt": "Q", **odd}, {"messages": [say("Q")]}, [say("Q")], {"messages": None, "prompt": "Q"}]
    found = run(lm, rows, **SHORT)
    assert [line["output"] for line in found] == [lm.chat([say("Q")], **SHORT).text] * 4
    assert list(found[0].values())[1:6] == [None, None, "\ud83d", "a\u2028b", "aGk="]


def test_files_of_each_kind(lm, run, tmp_path):
    import pandas

    frame = pandas.DataFrame({"id": ["007", "8"], "prompt": ["é, one", "two"]})
    frame.to_csv(tmp_path / "a.csv", index=False, sep=";", encoding="utf-16")
    frame.to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    expected = run(lm, frame, **SHORT)
    for name in ("a.csv", "a.jsonl.gz", "a.parquet"):
        assert run(lm, tmp_path / name, **SHORT) == expected
    (tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(row)},\n" for row in frame.to_dict("records")))
    assert run(lm, tmp_path / "a.jsonl", **SHORT) == expected
    (tmp_path / "a.txt").write_text("é, one\n\ntwo\n")
    assert [line["output"] for line in run(lm, tmp_path / "a.txt", **SHORT)] == [line["output"] for line in expected]


def test_a_bad_row_gets_its_error_and_the_rest_go_on(llama, run, tmp_path):
    lm = load(llama.folder, max_cache_tokens=256)
    lm.model.embed_tokens.weight[lm.tokenizer.convert_tokens_to_ids("~")] = torch.nan
    bad = {
        '{"prompt": "cut off': "not valid JSON",
        "[1]": "must be an object",
        '{"prompt": ""}': "missing or empty",
        '{"prompt": "\\ud83d"}': "surrogate",
        '{"prompt": {"a": 1}}': "must be text",
        json.dumps({"prompt": "a" * 2000}): "the conversation has 2019 tokens",
        json.dumps({"prompt": "a" * 500}): "does not fit in the cache",
        '{"prompt": "~"}': "not finite",
    }
    (data := tmp_path / "data.jsonl").write_text("".join(f'{{"prompt": "Hi"}}\n{line}\n' for line in bad))
    found = run(lm, data, **SHORT)
    assert [line["output"] for line in found[::2]] == [lm.chat([say("Hi")], **SHORT).text] * len(bad)
    for line, cause in zip(found[1::2], bad.values(), strict=True):
        assert cause in line["error"] and "output" not in line
    assert run.result.errors == len(bad) and "The first is row 2" in run.result.notes[-1]
    (data := tmp_path / "data.csv").write_text("id,prompt\n1,a\n2,b,c\n3,d\n")
    assert ["error" in line for line in run(lm, data, **SHORT)] == [False, True, False]
    assert_idle(lm)


def test_columns_that_are_only_passed_through_may_be_alike_or_null(lm, run, tmp_path):
    import pandas

    frame = pandas.DataFrame({"_id": ["65a", "65b"], "id": ["1", "2"], "#": ["x", None], "prompt": ["a", "b"]})
    frame.to_parquet(tmp_path / "a.parquet")
    frame[:1].to_csv(tmp_path / "a.csv", index=False)
    found = run(lm, tmp_path / "a.parquet", **SHORT)
    assert [list(line.values())[:4] for line in found] == [["65a", "1", "x", "a"], ["65b", "2", None, "b"]]
    assert run(lm, tmp_path / "a.csv", **SHORT) == found[:1] and "output" in found[1]
    with pytest.raises(ModelingError, match="prompt and Prompt mean the same column"):
        run(lm, [{"prompt": "a", "Prompt": "b"}])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
@pytest.mark.parametrize("byte", [b"\xff", b"\0"])
def test_a_byte_that_is_not_text_spoils_only_its_row(lm, run, tmp_path, name, byte):
    header, line = {"a.jsonl": (b"", b'{"text": "%s"}\n'), "a.csv": (b"text\n", b"%s\n"), "a.txt": (b"", b"%s\n")}[name]
    (tmp_path / name).write_bytes(
        header + b"".join(line % text for text in ("café 日本".encode(), b"a" + byte, "é".encode()))
    )
    found = run(lm, tmp_path / name, **SHORT)
    assert ["error" in line for line in found] == [False, True, False] and found[2]["text"] == "é"
    assert "not UTF-8 text" in run.result.notes[0]


def test_samples_follow_from_the_seed_and_the_row(lm, run):
    sampling = {"temperature": 1.0, "top_k": 50, "n": 2, "regex": "[a-z]{6}"}
    found = run(lm, ["Hi"] * 3, seed=5, **sampling)
    for index, line in enumerate(found):
        assert line["output"] == [out.text for out in lm.chat([say("Hi")], seed=row_seed(5, index), **sampling)]
    assert len({text for line in found for text in line["output"]}) == 6
    assert run(lm, ["Hi"] * 3, seed=5, limit=2, **sampling) == found[:2] != run(lm, ["Hi"] * 2, **sampling)


def test_it_reads_only_a_little_ahead_of_what_it_has_written(llama, tmp_path, monkeypatch):
    lm, output, ahead = load(llama.folder, max_cache_tokens=256), tmp_path / "out.jsonl", []
    monkeypatch.setattr(inputs, "WINDOW", 16)

    def rows():
        for index in range(1000):
            ahead.append(index - (output.read_text().count("\n") if output.exists() else 0))
            yield f"Row {index}"

    modeling.batch(lm, rows(), output, max_new_tokens=1)
    assert len(ahead) == 1000 and max(ahead) < 300


def test_embedding_and_classifying(llama, lm, run, tmp_path):
    from transformers import AutoConfig, AutoModelForSequenceClassification

    texts = ["one", "and two"]
    assert_close(torch.tensor([line["output"] for line in run(lm, texts, task="embed")]), lm.embed(texts))
    config = AutoConfig.for_model(**LLAMA, id2label={0: "bad", 1: "good"}, pad_token_id=0)
    randomise(oracle := AutoModelForSequenceClassification.from_config(config).eval(), 0)
    oracle.save_pretrained(folder := tmp_path / "classifier")
    tokenizer = save_tokenizer(folder)
    for row, ids in [
        ({"text": "one", "label": 1}, tokenizer("one")),
        ({"prompt": "Q", "output": "A"}, tokenizer.apply_chat_template([say("Q"), say("A", "assistant")])),
    ]:
        (line,) = run(folder, [row], task="classify", max_cache_tokens=256)
        expected = oracle(torch.tensor([ids["input_ids"]])).logits[0].detach()
        assert_close(torch.tensor(line["output"]), expected)
        assert line["output_label"] == ["bad", "good"][expected.argmax()]


def test_images(vision, run, tmp_path):
    lm = load(vision("llava").folder)
    SMALL.save(tmp_path / "small.png")
    TALL.save(tmp_path / "tall.png")
    rows = [{"prompt": "What?", "image": name} for name in ("small.png", "gone.png", "tall.png")]
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    small, gone, tall = run(lm, data, logprobs=True, **SHORT)
    assert "gone.png" in gone["error"]
    for line, image in ((small, SMALL), (tall, TALL)):
        assert line["logprobs"] == pytest.approx(
            lm.chat(user(image, "What?"), logprobs=True, **SHORT).logprobs, abs=1e-4
        )


REFUSED = {
    "top_p applies only to sampling": {"top_p": 0.5},
    "temperature applies only to": {"task": "embed", "temperature": 1},
    "system applies only to": {"chat": False, "system": "S"},
    "Unknown option 'temprature'": {"temprature": 1},
    "is loaded already": {"dtype": "float32"},
    "Unknown column 'title'": {"template": "{title}"},
    "never reads tools": {"tools": [{"name": "f"}]},
    "classify needs": {"task": "classify"},
    "cannot go with ignore_eos": {"regex": "a", "ignore_eos": True},
    "needs a hub id or a folder": {"replicas": 2},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_wrong_with_the_job_is_not_blamed_on_its_rows(lm, tmp_path, cause):
    with pytest.raises(ModelingError, match=cause):
        modeling.batch(lm, ["a", "b"], tmp_path / "out.jsonl", **REFUSED[cause])
    assert modeling.batch(lm, ["a", "b"], tmp_path / "out.jsonl", **SHORT).resumed == 0
    assert_idle(lm)


def test_the_command(llama, lm, run, tmp_path, capsys):
    (data := tmp_path / "data.csv").write_text("name\nAda\nBo\n")
    command = ["batch", str(llama.folder), str(data), "--output", str(output := tmp_path / "cli.jsonl")]
    command += ["--template", "Greet {name}", "--choices", "yes", "no", "--max-cache-tokens", "1024", "--json"]
    assert main(command) == 0 and json.loads(capsys.readouterr().out)["rows"] == 2
    expected = run(lm, data, template="Greet {name}", choices=["yes", "no"])
    assert [json.loads(line) for line in output.read_text().splitlines()] == expected
    assert {line["output"] for line in expected} <= {"yes", "no"}
