"""A cluster of two nodes on this machine. Each says that it has one GPU, and the models run on the CPU."""

import json

import pytest

import modeling
from modeling import ModelingError
from modeling.options.loading import LoadOptions
from modeling.replicas.cluster import connected, loopback_only
from modeling.replicas.pool import Replicas
from tests.support.batch_jobs import SAMPLING, undisturbed, write_rows

pytestmark = pytest.mark.slow
SMALL = {"max_cache_tokens": 1024}


@pytest.fixture(scope="module", autouse=True)
def cluster(private_ray):
    from ray.cluster_utils import Cluster

    with loopback_only(), pytest.MonkeyPatch.context() as patch:
        node = {"num_cpus": 1, "num_gpus": 1}
        nodes = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
        try:
            nodes.add_node(**node)
            patch.setenv("RAY_ADDRESS", nodes.address)
            yield nodes
        finally:
            nodes.shutdown()


def test_each_replica_has_a_node_and_what_cannot_be_is_refused():
    import ray

    def place(*_):
        return ray.get_runtime_context().get_node_id(), len(ray.get_gpu_ids())

    with Replicas(2, LoadOptions(), dict) as replicas:
        places = set()
        while len(places) < 2:
            places |= set(replicas.map(place, range(4)))
        assert {node["NodeID"]: 1 for node in ray.nodes()} == dict(places)
    with pytest.raises(ModelingError, match="3 replicas need a GPU each, and Ray has 2"):
        Replicas(3, LoadOptions(), dict).__enter__()
    assert not ray.is_initialized()


def test_batch(llama, tmp_path):
    data, output = write_rows(tmp_path / "data.jsonl", 300), tmp_path / "out.jsonl"
    modeling.batch(llama.folder, data, output, limit=100, device="cpu", **SAMPLING, **SMALL)
    assert modeling.batch(llama.folder, data, output, replicas=2, **SAMPLING, **SMALL).resumed == 100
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
