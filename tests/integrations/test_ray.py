"""`Generate` called as Ray Data calls it. `tests/replicas/` runs it in a pipeline."""

import numpy as np

from modeling.integrations.ray import Generate

OPTIONS = {"temperature": 1.0, "max_new_tokens": 8, "ignore_eos": True, "max_cache_tokens": 256}


def outputs(stage, *prompts):
    return stage({"prompt": np.array(prompts)})["output"].to_pylist()


def test_a_seed_gives_a_row_the_same_in_any_batch_and_without_one_copies_differ(llama):
    seeded = Generate(llama.folder, seed=1, **OPTIONS)
    first, nothing, last = outputs(seeded, "a", "", "b")
    assert outputs(seeded, "b", "a") == [last, first] and nothing is None
    assert len(set(outputs(Generate(llama.folder, **OPTIONS), "a", "a", "a"))) == 3
