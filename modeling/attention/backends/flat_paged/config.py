"""The settings of `flat_paged`: its buckets, and when a fused kernel needs no bias."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import product

from modeling import checks
from modeling.arrays import ceil_div


def round_up(count: int, smallest: int, step: int | None) -> int:
    """The bucket for `count`. Buckets double from `smallest` while below `step`, and go on in multiples of `step`."""
    size = smallest
    while size < count and (step is None or size * 2 < step):
        size *= 2
    return size if size >= count or step is None else ceil_div(count, step) * step


@dataclass(frozen=True)
class FlatPagedConfig:
    """The options of `flat_paged`. A step of None means that buckets keep doubling."""

    page_size: int = 128
    batch_step: int | None = 32
    query_step: int | None = None
    block_step: int | None = None
    fused_sdpa: bool = True
    """Prompts use a fused kernel, whose causal flag replaces the bias when there is no context."""
    window_slices: bool = False
    """Whether the fused kernel can also apply a sliding window, slice by slice."""
    window_threshold: int = 8192
    slice_size: int = 1024

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                checks.flag(field.name, value)
            elif value is not None or field.type is int:
                checks.integer(field.name, value, least=0 if field.name == "slice_size" else 1)

    def prompt_bucket(self, requests: int, queries: int, blocks: int) -> tuple[int, int, int]:
        """`blocks` counts the context pages of one request."""
        context = round_up(blocks, 1, self.block_step) if blocks else 0
        return round_up(requests, 1, self.batch_step), round_up(queries, self.page_size, self.query_step), context

    def decode_bucket(self, requests: int, blocks: int) -> tuple[int, int, int]:
        """`blocks` counts the pages of all requests."""
        return round_up(requests, 1, self.batch_step), 1, round_up(blocks, 1, self.block_step)

    def buckets(self, requests: int, queries: int, length: int) -> Iterator[tuple[int, int, int]]:
        """Every shape that up to `requests` requests of `length` tokens, `queries` at a time, can give."""
        pages = ceil_div(length, self.page_size)
        counts = {round_up(count, 1, self.batch_step) for count in range(1, requests + 1)}
        heights = {self.prompt_bucket(1, count, 0)[1] for count in range(1, queries + 1)}
        yield from product(counts, heights, {self.prompt_bucket(1, 1, count)[2] for count in range(pages + 1)})
        yield from product(counts, [1], {self.decode_bucket(1, count)[2] for count in range(1, requests * pages + 1)})

    def kernel_applies_window(self, queries: int, context_blocks: int) -> bool:
        sliced = self.slice_size != 0 and queries >= self.window_threshold and queries % self.slice_size == 0
        return self.fused_sdpa and self.window_slices and sliced and not context_blocks
