"""Each command answers bad input with one line on stderr, nothing on stdout and a status that is not 0."""

import io
import json
import shlex
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from modeling.cli import main
from tests.support.setups import load


@pytest.fixture
def run(llama, tmp_path, monkeypatch, capsys):
    """In a folder that holds `model` and `data.csv`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama.folder, "model")
    (tmp_path / "data.csv").write_text("question,answer\nUp?,yes\n")

    def run(command, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        try:
            status = main(shlex.split(command))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


REFUSED = {
    "": "required: COMMAND",
    "list --jsn": "unrecognized arguments: --jsn",
    "generate ./absent Hi": "no folder ./absent",
    "generate model ''": "prompt is empty",
    "generate model - ": "prompt is empty",
    "generate model Hi --top-p 0.9": "--top-p applies only to sampling",
    "generate model Hi --top-k 5 --temperature 0": "--top-k applies only to sampling",
    "generate model Hi --max-new-tokens many": "invalid int value: 'many'",
    "generate model Hi --memory 0.3": "unrecognized arguments: --memory",
    "generate model Hi --attention torch --attention-options {a:1}": "not valid JSON",
    "generate model Hi --base model": "base= is for adapters",
    "eval model ~nobody-at-all/data.csv": "cannot be read",
    "eval model model": "Is a directory",
    "eval model data.csv --column prompt=answer --column prompt=question": "names the prompt twice",
    "eval model data.csv --output data.csv/out.csv": "cannot be written",
    "eval model data.csv --output out.xlsx": "must end in",
    "eval model data.csv --no-chat --no-enable-thinking": "enable_thinking applies only",
    "eval model data.csv --enable-thinking": "never reads enable_thinking",
    "eval model data.csv --turns all": "applies only to the perplexity of conversations",
    "generate model Hi --enable-thinking": "never reads enable_thinking",
    "generate model Hi --raw --enable-thinking=false": "needs a list of messages",
    "generate model Hi --tools {}": "not a JSON list",
    "sweep absent data.csv": "no folder absent",
    "sweep model data.csv --output out.csv": "not a file like out.csv",
    "sweep model data.csv --metric perplexity": "Unknown metric",
    "plan data.csv": "not valid JSON",
    "plan model --memory 0.5B": "--memory must be",
    "plan model --device hpu:first --memory 80GB": "not a device",
    "verify model --tokens 0": "--tokens must be at least 1",
    "verify model --tokens 1000000000000 --max-cache-tokens 64": "context length of 1024",
    "calibrate model data.csv -o model": "not a regular file",
    "calibrate model data.csv --attention torch": "cannot be chosen",
    "check-backend torch --attention-options []": "not a JSON object",
    "check-backend nothing": "Unknown backend 'nothing'",
}


@pytest.mark.parametrize("command", REFUSED)
def test_one_message(command, run):
    status, out, err = run(command)
    assert status in (1, 2) and out == ""
    assert err.startswith("modeling") and err.count("\n") == 1 and REFUSED[command] in err


def test_the_harness_fails_in_one_message_too(run, monkeypatch):
    def fail():
        raise ValueError("Tasks not found: helaswag")

    monkeypatch.setattr(pytest.importorskip("lm_eval.__main__"), "cli_evaluate", fail)
    assert run("lm-eval --tasks helaswag") == (1, "", "modeling: lm-eval: ValueError: Tasks not found: helaswag\n")


def test_a_full_disk_under_standard_output(run, monkeypatch):
    class Full(io.StringIO):
        def flush(self):
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Full())
        status, _, err = run("plan model")
    assert status == 1 and err == "modeling: [Errno 28] No space left on device\n"


def test_a_piped_prompt_is_read_as_a_file_is_and_any_answer_can_be_printed(run, llama, monkeypatch):
    expected = load(llama.folder).complete(["Où\nça"], max_new_tokens=20)[0].text
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", narrow := io.TextIOWrapper(io.BytesIO(), "ascii", newline=""))
        status = run("generate model - --raw --max-new-tokens 20 --device cpu", "Où\r\nça".encode("utf-16"))[0]
    assert status == 0 and not expected.isascii()
    assert narrow.buffer.getvalue() == f"{expected}\n".encode("ascii", "backslashreplace")
    assert "read as Windows-1252" in run("generate model - --max-new-tokens 1", "é\n".encode("cp1252"))[2]


def test_verify_takes_a_byte_order_mark_and_refuses_a_model_with_no_head(run, tmp_path):
    config, weights = tmp_path / "model" / "config.json", tmp_path / "model" / "model.safetensors"
    content = json.loads(config.read_text())
    config.write_text(json.dumps(content), "utf-8-sig")
    status, out, _ = run("verify model --tokens 4 --json --device cpu")
    assert (status, json.loads(out)["version"], json.loads(out)["first_departure"]) == (0, 1, None)
    config.write_text(json.dumps(content | {"architectures": ["LlamaModel"]}))
    save_file({name: tensor.clone() for name, tensor in load_file(weights).items() if "lm_head" not in name}, weights)
    status, _, err = run("verify model --device cpu")
    assert status == 1 and "head" in err


@pytest.mark.parametrize(
    "fault",
    [
        None,
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory.\nMore"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate(handle)"),
    ],
    ids=["torch's host allocator", "Python", "torch's CUDA allocator", "the driver", "cuBLAS"],
)
def test_running_out_of_memory_is_one_message(fault, run, monkeypatch):
    def fail(*_, **__):
        raise fault or torch.empty(1 << 60, dtype=torch.uint8)

    monkeypatch.setattr("modeling.engine.runner.model_runner.ModelRunner.run", fail)
    status, _, said = run("generate model Hi --device=cpu --raw")
    assert status == 1 and said.splitlines()[-1].startswith("modeling: out of memory.")
