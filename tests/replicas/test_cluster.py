"""A cluster of two nodes on this machine. Each says that it has one GPU, and the models run on the CPU."""

import json

import pytest

import modeling
from modeling import ModelingError
from modeling.cli import main
from modeling.options.loading import LoadOptions
from modeling.replicas.cluster import connected, loopback_only
from modeling.replicas.pool import Replicas
from tests.support.adapters import save_adapter
from tests.support.batch_jobs import LOADING, SAMPLING, undisturbed, write_rows

pytestmark = pytest.mark.slow
NODE = {"num_cpus": 1, "num_gpus": 1}
SMALL = {"max_cache_tokens": 1024}


@pytest.fixture(scope="module", autouse=True)
def cluster(private_ray):
    from ray.cluster_utils import Cluster

    with loopback_only(), pytest.MonkeyPatch.context() as patch:
        nodes = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False})
        try:
            nodes.add_node(**NODE)
            patch.setenv("RAY_ADDRESS", nodes.address)
            yield nodes
        finally:
            nodes.shutdown()


def test_each_replica_has_a_node_and_the_work_outlives_one(cluster):
    import ray

    def place(_, number):
        return number, ray.get_runtime_context().get_node_id(), len(ray.get_gpu_ids())

    with Replicas(2, LoadOptions(), dict) as replicas:
        places = set()
        while len(places) < 2:
            places |= {found[1:] for found in replicas.map(place, range(4))}
        assert {node["NodeID"]: 1 for node in ray.nodes()} == dict(places)
        first = next(results := replicas.map(place, range(20), in_flight=2))
        cluster.remove_node(*cluster.worker_nodes, allow_graceful=True)
        with pytest.warns(UserWarning, match="A replica has died"):
            assert sorted(number for number, *_ in (first, *results)) == list(range(20))
    cluster.add_node(**NODE)
    with pytest.raises(ModelingError, match="3 replicas need a GPU each, and Ray has 2"):
        Replicas(3, LoadOptions(), dict).__enter__()
    assert not ray.is_initialized()


def test_batch(llama, tmp_path):
    data, output = write_rows(tmp_path / "data.jsonl", 300), tmp_path / "out.jsonl"
    modeling.batch(llama.folder, data, output, limit=100, **SAMPLING, **LOADING)
    assert (
        modeling.batch(llama.folder, data, output, replicas=2, **SAMPLING, **LOADING | {"device": "auto"}).resumed
        == 100
    )
    assert output.read_bytes() == undisturbed(llama.folder, data)


def test_ray_datas_generate(llama, tmp_path):
    from modeling.integrations.ray import Generate

    rows = [{"id": i, "messages": [{"role": "user", "content": "Hi" * (1000 if i == 3 else i + 1)}]} for i in range(10)]
    options = {"max_new_tokens": 5, "logprobs": True, **SMALL}
    modeling.batch(llama.folder, rows, output := tmp_path / "out.jsonl", **options)
    with connected() as ray:
        stage = {"fn_constructor_args": [llama.folder], "fn_constructor_kwargs": options, "num_gpus": 1, "num_cpus": 0}
        dataset = ray.data.from_items(rows).map_batches(Generate, batch_size=3, concurrency=1, **stage)
        found = sorted(dataset.take_all(), key=lambda row: row["id"])
    for row, line in zip(found, map(json.loads, output.read_text().splitlines()), strict=True):
        assert row.pop("logprobs") == pytest.approx(line.pop("logprobs", None), abs=1e-4)
        assert {name: cell for name, cell in row.items() if cell is not None} == line
    assert "context length" in found[3]["error"]


QUESTIONS = [{"question": f"Is {i} even?", "answer": "no" if i % 2 else "yes"} for i in range(40)]


def test_the_command_eval(llama, tmp_path, capsys):
    (data := tmp_path / "data.json").write_text(json.dumps(QUESTIONS))
    (scorer := tmp_path / "scorer.py").write_text("def length(row, output): return len(output) + len(row['answer'])")
    command = ["eval", str(llama.folder), str(data), "--json", "--max-new-tokens=4", "--max-cache-tokens=1024"]
    command += ["--temperature=1", "--scorer", f"{scorer}:length"]
    results = []
    for name, flags in (("here", []), ("there", ["--replicas=1"])):
        output = tmp_path / f"{name}.jsonl"
        assert main([*command, *flags, "--output", str(output)]) == 0
        results.append((json.loads(capsys.readouterr().out), output.read_text()))
    assert results[0] == results[1]


@pytest.mark.parametrize("kind", ["sweep", "compare"])
def test_sweep_and_compare_with_drift(llama, tmp_path, kind):
    for step in (1, 2):
        save_adapter(llama.folder, tmp_path / f"run/checkpoint-{step}", seed=step, target_modules=["v_proj"])
    (tmp_path / "run/checkpoint-2/adapter_model.safetensors").write_bytes(b"damaged")
    subject = tmp_path / "run" if kind == "sweep" else [llama.folder, tmp_path / "run/checkpoint-1"]
    options = {"task": "perplexity", "drift": True, "progress": False, **SMALL}
    here, there = (
        getattr(modeling, kind)(subject, QUESTIONS, output=tmp_path / str(count), replicas=count, **options)
        for count in (None, 2 if kind == "sweep" else 1)
    )
    assert there.failures == here.failures and there.rows[1].metrics["drift"] > 0
    for row, expected in zip(there.rows, here.rows, strict=True):
        assert row.metrics == pytest.approx(expected.metrics, rel=1e-4)
        assert [r["logprob"] for r in row.examples] == pytest.approx(
            [r["logprob"] for r in expected.examples], abs=1e-3
        )
        assert row.performance.keys() == expected.performance.keys()
