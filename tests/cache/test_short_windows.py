"""Short windows must not limit how many requests a large pool runs at once."""

import pytest
import torch

from modeling.attention.state import LastTokens, StatePart
from modeling.cache.layout import plan_layout


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_large_pool_has_windows_for_hundreds_of_requests(page_size):
    full, window = StatePart("full", (12, 1024)), StatePart("window", (12, 1024), LastTokens(128))
    alone, both = (
        plan_layout(parts, torch.bfloat16, page_size, 131072, 33 << 30) for parts in ([full], [full, window])
    )
    assert both.window_pages * page_size > 400 * (128 + 2 * page_size)
    assert both.tokens > 0.94 * alone.tokens and both.requests == alone.requests
