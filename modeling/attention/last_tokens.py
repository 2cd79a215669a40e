"""Narrows a batch to each request's last token, for the final layers of a model if those store nothing."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from modeling.attention.batch import ForwardBatch, PageTable


def last_tokens(batch: ForwardBatch) -> tuple[Tensor, ForwardBatch]:
    """The places of each request's last new token, and the batch in which the requests add only those."""
    indices = batch.q_starts[1:].long() - 1
    count = len(batch.q_lens_host)

    def narrowed(table: PageTable) -> PageTable:
        return replace(table, slots=table.slots[indices])

    return indices, ForwardBatch(
        positions=batch.positions[indices],
        q_starts=torch.arange(count + 1, dtype=torch.int32, device=batch.device),
        kv_lens=batch.kv_lens,
        rows=batch.rows,
        q_lens_host=np.ones(count, np.int64),
        kv_lens_host=batch.kv_lens_host,
        rows_host=batch.rows_host,
        prompt_lens_host=batch.prompt_lens_host,
        table=narrowed(batch.table),
        window_table=narrowed(batch.window_table),
        decode=False,
    )
