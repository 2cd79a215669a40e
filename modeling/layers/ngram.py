"""Hashed n-gram embeddings, and the per-layer embedding (PLE) of Qwen4 that adds them to the residual streams."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, count, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modeling import checks
from modeling.arrays import ceil_div
from modeling.attention import ForwardBatch, StatefulLayer
from modeling.attention.specs.conv import ConvInputs, ConvSpec
from modeling.attention.specs.token_history import TokenHistorySpec
from modeling.kernels.reference.host_table import gather_rows
from modeling.layers.dispatch import KernelOp
from modeling.layers.gated_residual import StreamNorm
from modeling.layers.linear import Linear
from modeling.layers.weights import Buffer, HostParameter, Piece, buffer, parameter


def primes_from(start: int) -> Iterator[int]:
    return (n for n in count(max(start, 2)) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))


class HostTable(nn.Module):
    """An embedding table too large for a device. A checkpoint stores it whole, or in `parts` runs of rows."""

    gather_rows = KernelOp(gather_rows)

    def __init__(self, rows: int, size: int, parts: int) -> None:
        super().__init__()
        self.rows, self.parts = rows, checks.integer("The number of parts of an n-gram table", parts, least=1)
        self.weight = HostParameter(torch.empty(rows, size), requires_grad=False)
        self.weight_scale: Tensor | None = None

    def hold_in_fp8(self) -> None:
        """As a checkpoint may store it, with one scale for the whole table. Call it before there is any storage."""
        self.weight = HostParameter(self.weight.to(torch.float8_e4m3fn), requires_grad=False)
        self.weight_scale = Buffer(self.weight.new_empty(1, dtype=torch.float32), requires_grad=False)

    def forward(self, ids: Tensor, like: Tensor) -> Tensor:
        """The rows, on the device and in the dtype of `like`."""
        if self.weight_scale is None:
            return self.gather_rows(self.weight, ids, like.device)
        codes = self.gather_rows(self.weight.view(torch.uint8), ids, like.device)
        return (codes.view(self.weight.dtype).float() * self.weight_scale).to(like.dtype)

    def pieces(self, path: str) -> Iterator[Piece]:
        step = ceil_div(self.rows, self.parts)
        for index, start in enumerate(range(0, self.rows, step)):
            yield Piece(f"{path}.shard_{index}.weight", "weight", (slice(start, min(start + step, self.rows)),))


class NGramEmbedding(nn.Module):
    """Each head hashes the n-gram that ends with a token into its own `sizes[head]` rows. N-grams start after `eos`.

    The heads are those of bigrams, then those of trigrams, and so on up to `length`.
    """

    def __init__(self, length: int, sizes: Sequence[int], eos: int, table: HostTable) -> None:
        super().__init__()
        self.sizes, self.eos = sizes, eos
        self.history = StatefulLayer(TokenHistorySpec(length))
        self.layer_multipliers = buffer(length, dtype=torch.int64)
        self.ngram_heads_vocab_sizes = buffer(len(sizes), dtype=torch.int64)
        self.ngram_heads_offsets = buffer(len(sizes), dtype=torch.int64)
        self.ngram_embedding = table

    def forward(self, input_ids: Tensor, batch: ForwardBatch, like: Tensor) -> Tensor:
        ids = self.history.run(input_ids, batch).long()
        earlier = ids[:, 1:]
        earlier.masked_fill_(((earlier < 0) | (earlier == self.eos)).cumsum(1) > 0, self.eos)
        hashes = torch.stack([*accumulate((ids * self.layer_multipliers).unbind(1), torch.bitwise_xor)][1:], 1)
        rows = (hashes[:, :, None] % self.ngram_heads_vocab_sizes.view(hashes.shape[1], -1)).flatten(1)
        return self.ngram_embedding(rows + self.ngram_heads_offsets, like).flatten(1)

    def randomise_tables(self, generator: torch.Generator) -> None:
        self.layer_multipliers.random_(1 << 40, generator=generator)
        self.ngram_heads_vocab_sizes.copy_(torch.tensor(self.sizes))
        self.ngram_heads_offsets.copy_(torch.tensor([0, *accumulate(self.sizes)][:-1]))


def ngram_embedding(config: Any, index: int) -> NGramEmbedding:
    """The embedding of a model's `index`th PLE. Each head of each PLE has another prime as its size."""
    heads = (config.ngram_size - 1) * config.heads_per_ngram
    sizes = list(islice(primes_from(config.ngram_vocab_size_base), index * heads, (index + 1) * heads))
    multiple = config.make_ngram_vocab_size_divisible_by
    table = HostTable(
        ceil_div(sum(sizes), multiple) * multiple, config.ple_embed_dim // heads, config.split_ngram_parts
    )
    eos = config.eos_token_id
    return NGramEmbedding(config.ngram_size, sizes, eos[0] if isinstance(eos, list) else eos, table)


class PLE(nn.Module):
    """Each stream gets the n-grams' value, gated by its match with their key, and a dilated convolution of that."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        streams, hidden, taps = config.hc_count, config.hidden_size, config.ple_conv_kernel_size
        self.ple_embedding = ngram_embedding(config, index)
        self.kv_proj = Linear(config.ple_embed_dim, {"key_proj": streams * hidden, "value_proj": hidden})
        self.norm_key, self.norm_query, self.norm_conv = (
            StreamNorm(streams, hidden, config.rms_norm_eps) for _ in range(3)
        )
        self.dilation = config.ngram_size
        self.conv_weight = parameter(streams * hidden, 1, taps)
        self.convolution = StatefulLayer(ConvSpec(streams * hidden, (taps - 1) * self.dilation + 1))

    def forward(self, streams: Tensor, input_ids: Tensor, batch: ForwardBatch) -> Tensor:
        key, value = self.kv_proj.split(self.kv_proj(self.ple_embedding(input_ids, batch, streams)))
        match = (self.norm_key(key.view_as(streams)) * self.norm_query(streams)).sum(-1, True, dtype=torch.float32)
        match = match * streams.shape[-1] ** -0.5
        gate = (match.abs().clamp_min(1e-6).sqrt() * match.sign()).sigmoid()
        gated = (gate * value[:, None]).to(streams.dtype)
        return gated + F.silu(self.convolve(self.norm_conv(gated).flatten(1), batch)).view_as(gated)

    def convolve(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """The dilated convolution, as a gated one with zeros between its taps and gates of 1."""
        taps = F.pad(self.conv_weight.mT, (self.dilation - 1, 0)).flatten(1)[:, self.dilation - 1 :]
        ones = torch.ones_like(x)
        return self.convolution.run(ConvInputs(x, ones, ones, taps.contiguous(), None), batch)
