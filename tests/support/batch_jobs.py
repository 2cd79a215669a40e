"""A job whose rows finish out of order, and what an undisturbed run of it writes."""

import json
import time

import modeling

SAMPLING = {"temperature": 1.0, "seed": 7, "max_new_tokens": 24, "stop_token_ids": list(range(100, 130))}
LOADING = {"device": "cpu", "max_cache_tokens": 1024, "deterministic": True}
"""Otherwise the batch's rounding changes about one sampled row in ten thousand."""


def write_rows(path, count):
    """Some are bad, and they have a few starts in common."""
    rows = ({"id": i, "prompt": f"Topic {i % 3}, row {i}" * (i % 50 != 7)} for i in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def undisturbed(model, data):
    modeling.batch(model, data, output := data.with_name("undisturbed.jsonl"), **SAMPLING, **LOADING)
    return output.read_bytes()


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
