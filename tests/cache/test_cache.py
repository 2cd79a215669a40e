import numpy as np
import pytest
import torch

from modeling import ModelingError
from modeling.attention import AttentionSpec, PerRequest, StatePart
from modeling.cache.layout import Layout, plan_layout
from modeling.cache.manager import CacheManager
from modeling.cache.shared_prefixes import group_by_prefix

DENSE, WINDOW = AttentionSpec(2, 2, 8).state(), AttentionSpec(2, 2, 8, window=4).state()


def manager(parts=DENSE, page_size=1, copies=None, **sizes):
    layout = Layout(parts, torch.float32, page_size, **{"pages": 20, "requests": 4, **sizes})
    return CacheManager(layout, 4096, lambda *rows: copies.append(rows))


def ids(values):
    return np.array(values, np.int32)


def start(cache, tokens, identity=None):
    """Open a row and compute all of `tokens`."""
    match = cache.match(identity, ids(tokens[:-1]))
    rows = np.array([cache.open(identity, ids(tokens), len(tokens), match)])
    cache.restore(rows[0], match)
    assert cache.allocate_slots(rows, np.array([len(tokens)]))
    cache.cache_full_pages(rows[0], len(tokens))
    cache.free_unneeded_pages(rows, np.array([len(tokens)]))
    cache.check()
    return int(rows[0])


def cached(cache, tokens, identity=None):
    return cache.match(identity, ids(tokens)).length


def test_a_match_is_the_longest_prefix_of_whole_pages_under_one_identity():
    cache = manager(page_size=2)
    cache.close(start(cache, [1, 2, 3, 4, 5]))
    assert [cached(cache, tokens) for tokens in ([1, 2, 3, 4, 5], [1, 2, 3, 9], [1], [2, 1])] == [4, 2, 0, 0]
    assert cached(cache, [1, 2, 3, 4], identity="adapter") == 0


def test_eviction_takes_the_least_recently_used_and_spares_what_is_locked():
    cache = manager()
    locked, old, touched = [1] * 5, [2] * 5, [3] * 5
    row = start(cache, locked)
    for tokens in (touched, old, touched, [4] * 10):
        cache.close(start(cache, tokens))
    assert [cached(cache, tokens) for tokens in (locked, old, touched)] == [5, 0, 5]
    assert cache.available == 15
    cache.close(row)
    assert cache.available == 20
    cache.close(start(cache, [5] * 20))
    assert [cached(cache, tokens) for tokens in (locked, touched, [5] * 20)] == [0, 0, 20]


def test_tokens_computed_twice_are_stored_once():
    cache = manager()
    rows = [start(cache, [1, 2, 3]) for _ in range(3)]
    assert cache.allocator.free == 17
    assert len({cache.table.pages_of(row, 0, 3).tobytes() for row in rows}) == 1


def test_a_prefix_resumes_only_where_its_window_is_still_stored():
    cache = manager(DENSE + WINDOW, pages=40, window_pages=12)
    first = list(range(10))
    row = start(cache, first)
    assert cache.windows.held == 3 and cached(cache, first[:6]) == 6
    cache.close(row)
    cache.close(start(cache, [50] * 9))
    assert cached(cache, first[:6]) == 0 and cached(cache, first) == 10


def test_carried_state_resumes_only_at_a_snapshot():
    copies = []
    cache = manager((*DENSE, StatePart("state", (3,), PerRequest())), copies=copies, snapshots=1)
    row = start(cache, [1, 2, 3])
    assert cache.match(None, ids([1, 2, 3]))[:2] == (0, 3)
    cache.snapshot(row, 3, at_branch=True)
    other = start(cache, [1, 2, 3, 4, 5])
    assert copies == [(row, 5), (5, other)] and cached(cache, [1, 2, 9]) == 0
    cache.snapshot(other, 5, at_branch=True)
    assert cached(cache, [1, 2, 3, 4]) == 0 and cached(cache, [1, 2, 3, 4, 5]) == 5


def test_guesses_push_out_wanted_snapshots_only_until_they_hold_half_the_rows():
    cache = manager((*DENSE, StatePart("state", (3,), PerRequest())), copies=[], snapshots=4, pages=40)
    for token in range(10):
        row = start(cache, [token] * 2)
        cache.snapshot(row, 2, at_branch=token < 4)
        cache.close(row)
    assert [token for token in range(10) if cached(cache, [token] * 2)] == [2, 3, 8, 9]


def test_a_scheduled_chunk_keeps_its_own_pages_when_another_row_closes():
    cache = manager()
    start(cache, [1, 2, 3])
    row, other = (cache.open(None, ids([1, 2, 3]), 3, cache.match(None, ids([]))) for _ in range(2))
    cache.allocate_slots(np.array([row]), np.array([3]))
    before = cache.table.pages_of(row, 0, 3).tolist()
    cache.cache_full_pages(row, 3)
    cache.close(other)
    assert cache.table.pages_of(row, 0, 3).tolist() == before


def test_requests_are_grouped_by_the_pages_they_share():
    cache = manager(pages=20000, requests=16)
    prompts = [[5] * 3000 + [i, i] if i % 4 else [i + 100] * 300 for i in range(12)] + [[5] * 2500 + [9], [7]]
    rows = np.array([start(cache, prompt) for prompt in prompts])
    order, shared = group_by_prefix(cache.table, rows, np.array([len(prompt) for prompt in prompts]))
    (first,), (count,), (length,) = shared
    assert sorted(order) == sorted(rows) and length == 2500
    assert sorted(order[first : first + count]) == [
        row for row, prompt in zip(rows, prompts, strict=True) if prompt[0] == 5
    ]


def test_layout_fills_its_budget_and_windows_make_room_for_more_tokens():
    plain = plan_layout(DENSE * 4, torch.float32, 1, 8192, budget=1 << 24)
    assert (1 << 24) - 512 < plain.bytes() <= 1 << 24
    windowed = plan_layout(DENSE + WINDOW * 3, torch.float32, 1, 8192, budget=1 << 24)
    assert windowed.bytes() <= 1 << 24 and windowed.tokens > 3.5 * plain.tokens
    with pytest.raises(ModelingError, match="1,000,000 tokens"):
        plan_layout(DENSE, torch.float32, 1, 8192, budget=1 << 24, tokens=1_000_000)
