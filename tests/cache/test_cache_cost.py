import json

import pytest
import torch

import modeling
from modeling.attention import AttentionSpec
from modeling.attention.layer import stateful_layers
from modeling.cache.layout import plan_layout
from modeling.cli import main
from tests.support.stateful import CONFIGS

TOKENS, LAYERS, VECTOR_BYTES = 131072, 43, 512 * 2


@pytest.mark.parametrize(("gigabytes", "requests"), [(31, 512), (33, 1024)])
def test_a_large_pool_serves_more_requests_at_once(gigabytes, requests):
    parts = AttentionSpec(32, 8, 128).state() * 32
    assert plan_layout(parts, torch.bfloat16, 1, 8192, gigabytes << 30).requests == requests


def test_v4_keeps_under_a_quarter_of_a_vector_for_each_token_and_layer(tmp_path, capsys):
    """The published layers and state sizes, around small weights. The pool is never written, so it takes no memory."""
    published = {"num_hidden_layers": LAYERS, "compress_ratios": [0, 0, *[4, 128] * 20, 4], "sliding_window": 128}
    published |= {"head_dim": 512, "index_head_dim": 128, "max_position_embeddings": TOKENS, "dtype": "bfloat16"}
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"model_type": "deepseek_v4", **CONFIGS["deepseek_v4"], **published}))
    main(["plan", str(path), "--json", "--device", "cpu", "--dtype", "bfloat16"])
    plan = json.loads(capsys.readouterr().out)
    assert plan["cache_bytes_per_token"] == 21 * (512 + 128) * 2 // 4 + 20 * 512 * 2 // 128
    open_entries = 3 * 4 * (21 * 2 * (512 + 128) + 20 * 512)
    assert plan["state_bytes_per_request"] == LAYERS * 128 * VECTOR_BYTES + open_entries

    with modeling.from_config(path, device="cpu", dtype="bfloat16", max_cache_tokens=TOKENS, memory_fraction=1) as lm:
        allocated = sum(part.nbytes for layer in stateful_layers(lm.model) for part in layer.state.parts.values())
        layout = lm._engine.layout
    tokens, rows = TOKENS + layout.page_size, 1 + layout.requests + layout.snapshots
    assert allocated == tokens * plan["cache_bytes_per_token"] + rows * plan["state_bytes_per_request"]
    assert allocated < TOKENS * LAYERS * VECTOR_BYTES / 4
