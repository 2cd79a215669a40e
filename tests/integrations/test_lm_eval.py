"""The real harness, on local tasks of its three request types, against its own `hf` model."""

import json
import os
import re
import subprocess
import sys

import pytest

from modeling import ModelingError
from modeling.cli import main
from tests.support.chat import chat_tokenizer, save_chat_model
from tests.support.ranks import LOOPBACK, free_port
from tests.support.setups import load

os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # datasets would report each local file that it loads.
lm_eval = pytest.importorskip("lm_eval")

FACTS = [("France", "Paris"), ("Italy", "Rome"), ("Japan", "Tokyo"), ("Peru", "Lima"), ("Kenya", "Nairobi")]
DOCUMENTS = [
    {"country": country, "city": city, "choices": [city, "Oslo", "the moon"], "text": f"{city} lies in {country}. " * n}
    for (country, city), n in zip(FACTS, (1, 2, 3, 9, 30), strict=True)
]
ASK = {"doc_to_text": "The capital of {{country}} is", "fewshot_split": "test", "num_fewshot": 2}
TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0, **ASK},
    "spaced": {"output_type": "loglikelihood", "doc_to_text": "In {{country}}: ", "doc_to_target": "city"},
    "bare": {"output_type": "loglikelihood", "doc_to_text": "", "doc_to_target": "city"},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "city",
        **ASK,
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "], "aggregation": "mean"}],
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    files = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(common | task))
    return folder


def evaluate(folder, model, arguments=None, tasks=TASKS, **options):
    from lm_eval.tasks import TaskManager

    import modeling.integrations.lm_eval  # noqa: F401

    manager = TaskManager(include_path=str(folder), include_defaults=False)
    options |= {"tasks": list(tasks), "task_manager": manager, "bootstrap_iters": 0, "device": "cpu", "batch_size": 3}
    return lm_eval.simple_evaluate(model, arguments, **options)


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


def assert_same(result, reference):
    for task, samples in reference["samples"].items():
        found, expected = (flat([s["resps"] for s in listed]) for listed in (result["samples"][task], samples))
        assert found == [pytest.approx(x, abs=1e-3) if isinstance(x, float) else x for x in expected], task
        metrics = {name: value for name, value in reference["results"][task].items() if isinstance(value, float)}
        assert metrics and {name: result["results"][task][name] for name in metrics} == pytest.approx(metrics, rel=1e-3)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("name", ["tiny", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow)])
def test_equals_the_hf_model(name, chat, llama, folder):
    arguments = {"pretrained": str(llama.folder) if name == "tiny" else name, "dtype": "float32", "max_length": 64}
    options = {"apply_chat_template": True, "fewshot_as_multiturn": True, "tasks": ["pick", "write"]} if chat else {}
    # torch's float32 log_softmax on the CPU is itself 2e-3 off on the longest text, against a run in float64.
    expected = evaluate(folder, "hf", arguments | {"softmax_dtype": "float64"}, **options)
    assert_same(evaluate(folder, "modeling", arguments, **options), expected)


@pytest.mark.parametrize("end", ["text", "id"])
def test_the_arguments_for_reasoning_models_equal_those_of_the_hf_model(end, tmp_path, folder):
    save_chat_model(tmp_path / "model", "gemma3")
    (tokenizer := chat_tokenizer("qwen3")).save_pretrained(tmp_path / "tokenizer")
    arguments = {"pretrained": str(tmp_path / "model"), "tokenizer": str(tmp_path / "tokenizer"), "dtype": "float32"}
    arguments |= {"enable_thinking": False, "use_fast_tokenizer": True}
    options = {"apply_chat_template": True, "tasks": ["write"], "gen_kwargs": {"until": ["never"]}}
    whole = flat([s["resps"] for s in evaluate(folder, "modeling", arguments, **options)["samples"]["write"]])
    letter = next(character for character in "".join(whole) if character.isascii() and character.isalpha())
    arguments["think_end_token"] = letter if end == "text" else tokenizer.convert_tokens_to_ids(letter)
    result = evaluate(folder, "modeling", arguments, **options)
    assert flat([s["resps"] for s in result["samples"]["write"]]) != whole
    assert_same(result, evaluate(folder, "hf", arguments, **options))


def test_a_revision_that_the_harness_parsed_as_a_number(llama):
    from modeling.integrations.lm_eval import ModelingLM

    with pytest.raises(ModelingError, match="revision='1234' applies to hub ids"):
        ModelingLM(str(llama.folder), revision=1234)


def test_the_hf_model_takes_ours_as_an_object(llama, folder):
    from lm_eval.models.huggingface import HFLM

    models = [
        HFLM(model, tokenizer=str(llama.folder), max_length=64, batch_size=3)
        for model in (load(llama.folder), llama.oracle)
    ]
    assert_same(*(evaluate(folder, model) for model in models))


@pytest.mark.slow
def test_the_launcher(llama, folder, capsys):
    arguments = ["--model_args", f"pretrained={llama.folder}", "--tasks", "pick,roll", "--include_path", str(folder)]
    assert main(["lm-eval", *arguments]) == 0
    table = capsys.readouterr().out
    assert table.startswith("modeling") and "acc_norm" in table and "bits_per_byte" in table


COUNTING = """
import os, sys
from modeling.cli import main
from modeling.integrations.lm_eval import RankLM
score = RankLM._score
RankLM._score = lambda self, pairs: os.write(2, b"<scored %d>" % len(pairs)) and score(self, pairs)
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_under_torchrun_each_request_runs_once_and_the_values_are_those_of_one_process(llama, folder, tmp_path):
    (script := tmp_path / "counting.py").write_text(COUNTING)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = ["--model_args", f"pretrained={llama.folder},max_cache_tokens=2048", "--tasks", "pick,write"]
    arguments += ["--include_path", folder, "--log_samples", "--output_path", tmp_path / "out"]
    command = [sys.executable, *launch, f"--master-port={free_port()}", script, "lm-eval", *arguments]
    ran = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    counts = list(map(int, re.findall(r"<scored (\d+)>", ran.stderr)))
    assert len(counts) == 2 and sum(counts) == 3 * len(DOCUMENTS) and ran.stdout.count("acc_norm") == 1
    expected = evaluate(folder, "modeling", {"pretrained": str(llama.folder)}, tasks=["pick", "write"])
    for task, samples in expected["samples"].items():
        (file,) = tmp_path.glob(f"out/*/samples_{task}_*")
        found = flat([json.loads(line)["resps"] for line in file.read_text().split("\n") if line])
        for text, value in zip(found, flat([sample["resps"] for sample in samples]), strict=True):
            assert float(text) == pytest.approx(value, abs=1e-3) if isinstance(value, float) else text == str(value)
