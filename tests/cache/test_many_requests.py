"""Neither short windows nor the block table may limit how many requests a large pool runs at once."""

import numpy as np
import pytest
import torch

from modeling.attention.state import LastTokens, StatePart
from modeling.cache.block_table import BlockTable
from modeling.cache.layout import plan_layout


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_large_pool_has_windows_for_hundreds_of_requests(page_size):
    full, window = StatePart("full", (12, 1024)), StatePart("window", (12, 1024), LastTokens(128))
    alone, both = (
        plan_layout(parts, torch.bfloat16, page_size, 131072, 33 << 30) for parts in ([full], [full, window])
    )
    assert both.window_pages * page_size > 400 * (128 + 2 * page_size)
    assert both.tokens > 0.94 * alone.tokens and both.requests == alone.requests


def test_hundreds_of_requests_may_each_reserve_a_long_context():
    table = BlockTable(plan_layout([StatePart("full", (32, 2048))], torch.bfloat16, 1, 131072, 30 << 30), 131072)
    assert all(table.open(np.zeros(9, np.int32), 131072) for _ in range(500))
