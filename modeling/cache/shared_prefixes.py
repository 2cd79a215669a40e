"""Finds the decoding requests that read the same pages, for cascade attention: one pass over them for all."""

import numpy as np

from modeling.arrays import Array
from modeling.attention.batch import SharedPrefixes
from modeling.cache.block_table import BlockTable

MIN_LENGTH = 256
MIN_SAVED_TOKENS = 16384
"""Below this many saved key reads a step, the extra kernel costs more than it saves."""


def group_by_prefix(table: BlockTable, rows: Array, lengths: Array) -> tuple[Array, SharedPrefixes | None]:
    """`rows`, reordered so that requests with a long common prefix are neighbours, and those groups."""
    pages, probe = lengths // table.page_size, (MIN_LENGTH - 1) // table.page_size
    if int(lengths.sum() - lengths.max(initial=0)) < MIN_SAVED_TOKENS:
        return rows, None
    # Pages are shared only through the tree: two requests with one page in common have all before it in common too.
    key = np.where(pages > probe, table.pages[table.start[rows] + np.minimum(probe, pages)], -rows)
    order = np.argsort(key, kind="stable")
    _, first, counts = np.unique(key[order], return_index=True, return_counts=True)
    if counts.max() == 1:
        return rows, None

    start = table.start[rows[order]]
    pages = pages[order]
    leader = np.repeat(first, counts)
    low = np.zeros_like(pages)
    high = np.minimum(pages, pages[leader])
    while (low < high).any():
        middle = (low + high + 1) // 2
        same = (middle == 0) | (table.pages[start + middle - 1] == table.pages[start[leader] + middle - 1])
        low, high = np.where(same, middle, low), np.where(same, high, np.maximum(middle - 1, low))
    common = np.minimum.reduceat(low, first) * table.page_size
    groups = counts > 1
    if ((counts - 1) * common).sum() < MIN_SAVED_TOKENS:
        return rows, None
    return rows[order], SharedPrefixes(first[groups], counts[groups], common[groups])
