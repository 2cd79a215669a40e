"""The data "lm-eval:TASK", against the harness with its own `hf` model."""

import json
import os

import pytest

import modeling
from tests.support.adapters import save_adapter
from tests.support.setups import load

os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # datasets would report each local file that it loads.
lm_eval = pytest.importorskip("lm_eval")

CITIES = ["Paris", "Rome", "Tokyo", "Lima", "Nairobi", "Bern", "Quito", "Accra"]
DOCUMENTS = [
    {"id": n, "city": city, "choices": [city, CITIES[n - 1]], "label": n % 2, "text": f"{city} is far. " * (n + 1)}
    for n, city in enumerate(CITIES)
]
ASK = {"doc_to_text": "City {{id}} is", "fewshot_split": "test"}
PICK = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label", **ASK}
TASKS = {
    "pick": PICK | {"metric_list": [{"metric": name} for name in ("mcc", "acc", "acc_norm")]},
    "few": PICK | {"test_split": "few"},
    "word": {"output_type": "loglikelihood", "doc_to_target": "city", **ASK},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{'x' if id % 3 else 'y'}}",
        "num_fewshot": 1,
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4},
        "filter_list": [
            {
                "name": name,
                "filter": [{"function": "regex", "regex_pattern": regex, "fallback": "x"}, {"function": "take_first"}],
            }
            for name, regex in (("letter", "([a-m])"), ("never", "(never)"))
        ],
        **ASK,
    },
}
OPTIONS = {"device": "cpu", "progress": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for split, documents in ("test", DOCUMENTS), ("few", DOCUMENTS[:3]):
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, documents)))
    files = {split: str(folder / f"{split}.jsonl") for split in ("test", "few")}
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")}}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test", **data, **task}))
    macro = [{"metric": "acc", "weight_by_size": False}, {"metric": "acc_norm", "weight_by_size": True}]
    (folder / "both.yaml").write_text(
        json.dumps({"group": "both", "task": ["pick", "few"], "aggregate_metric_list": macro})
    )
    return folder


def of_the_harness(folder, tasks, model, peft=None, **options):
    manager = lm_eval.tasks.TaskManager(include_path=str(folder), include_defaults=False)
    arguments = {"pretrained": str(model), "dtype": "float32"} | ({"peft": str(peft)} if peft else {})
    options |= {"tasks": tasks, "task_manager": manager, "bootstrap_iters": 0, "device": "cpu", "batch_size": 8}
    return {
        task: {k.removesuffix(",none"): v for k, v in values.items() if "," in k and "_stderr" not in k}
        for task, values in lm_eval.simple_evaluate("hf", arguments, **options)["results"].items()
    }


def test_a_sweeps_values_equal_the_harnesss_own(llama, folder, tmp_path):
    import lm_eval.tasks  # noqa: F401

    adapter = save_adapter(llama.folder, tmp_path / "checkpoint-1", 1).folder
    names = ["both", "word", "roll", "write"]
    data = {name: f"lm-eval:{folder / name}.yaml" for name in [*names, "pick"]}
    own = [{"question": "Q", "answer": "A"}]
    result = modeling.sweep(tmp_path, data | {"own": own}, max_new_tokens=2, drift=True, **OPTIONS)
    assert not result.failures and result["own"].metric == "exact_match"
    for index, peft in enumerate((None, adapter)):
        expected = of_the_harness(folder, names, llama.folder, peft)
        for name in data:
            values = dict(result[name].rows[index].metrics)
            assert (values.pop("drift") > 0) == bool(peft)
            assert values == pytest.approx(expected[name], rel=1e-4), name
        for name, values in result["both"].rows[index].groups.items():
            assert {key: values[key] for key in expected[name]} == pytest.approx(expected[name])
    assert [result[name].metric for name in data] == [
        "acc",
        "perplexity",
        "word_perplexity",
        "exact_match,letter",
        "acc",
    ]
    for name in data:
        (before, after), metric = (row.metrics[result[name].metric] for row in result[name].rows), result[name].metric
        row = result[name].rows[1]
        assert row.change == pytest.approx(after / before if "perplexity" in metric else after - before), name
        assert row.interval[0] <= row.change <= row.interval[1]
    corpus = modeling.sweep(tmp_path, data["pick"], metric="mcc", **OPTIONS)
    assert corpus.rows[1].verdict == "no test" and not corpus.meets("not-worse") and str(corpus)


@pytest.mark.slow
def test_shots_chat_and_limit_are_the_harnesss(llama, folder):
    import lm_eval.tasks  # noqa: F401

    lm, tasks = load(llama.folder), ["word", "write", "pick"]
    options = {"num_fewshot": 2, "limit": 5, "apply_chat_template": True, "system_instruction": "Be brief."}
    expected = of_the_harness(folder, tasks, llama.folder, **options)
    for name in tasks:
        result = modeling.evaluate(lm, f"lm-eval:{folder / name}.yaml", shots=2, limit=5, chat=True, system="Be brief.")
        assert result.metrics == pytest.approx(expected[name], rel=1e-4) and result.examples[4]["row"]["id"] == 4
    with pytest.raises(modeling.ModelingError, match="temperature does not apply to lm-eval"):
        modeling.evaluate(lm, f"lm-eval:{folder}/write.yaml", temperature=1.0)
    with pytest.raises(modeling.ModelingError, match="Did you mean 'hellaswag'"):
        modeling.evaluate(lm, "lm-eval:helaswag")
