"""Sampling from [rows, vocabulary] float32 scores. Settings are [rows, 1], and no row depends on another."""

import torch
from torch import Tensor

from modeling.kernels.reference.logits import summarise

SETTINGS = ("temperature", "top_k", "top_p", "min_p")
MIN_TEMPERATURE = 1e-20


def penalise(scores: Tensor, history: Tensor, rows: Tensor, penalties: Tensor, drafts: Tensor | None) -> Tensor:
    """`scores` [R * k, vocabulary] in float32, after the repetition, presence and frequency `penalties` [R * k, 3].

    `history[rows]` holds, for each request and token, twice its count in the output, plus one if it is in the prompt.
    Each of a request's k positions has also seen the `drafts` [R, k - 1] before it.
    """
    scores, history = scores.float(), history[rows, : scores.shape[1]]
    if drafts is not None:
        drafted = history.new_zeros(len(rows), drafts.shape[1] + 1, scores.shape[1])
        drafted[:, 1:].scatter_(2, drafts.clamp(min=0).long()[..., None], 2)
        history = (history[:, None] + drafted.cumsum(1, dtype=torch.int32)).flatten(0, 1)
    repetition, presence, frequency = penalties.split(1, dim=1)
    scores = torch.where(history > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
    return scores - frequency * (history >> 1) - presence * (history > 1)


def truncate(scores: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Apply top-k, then top-p, then min-p. Tokens that tie with the last one kept stay too.

    Probabilities are summed as integers. A float sum's order depends on the number of rows, and would move the cut.
    """
    ranked = scores.sort(-1, descending=True).values
    kth = ranked.gather(-1, top_k.long() - 1)
    relative = (ranked.masked_fill(ranked < kth, -torch.inf) - ranked[:, :1]).exp()
    units = (relative * 2.0**40).long()
    sums = units.cumsum(-1)
    kept = ((sums - units < top_p * sums[:, -1:]) | (top_p >= 1)) & (relative >= min_p)
    last = ranked.gather(-1, (kept.sum(-1, keepdim=True) - 1).clamp(min=0))
    return scores.masked_fill(scores < torch.maximum(kth, last), -torch.inf)


def gumbel_noise(keys: Tensor, vocabulary: int) -> Tensor:
    """Noise that makes the argmax a draw from the softmax. It is a hash of `keys` [rows, 2] (int32) and the token."""

    def fold(x: Tensor, bits: int) -> Tensor:
        return x ^ ((x >> bits) & ((1 << (32 - bits)) - 1))

    x = torch.arange(vocabulary, dtype=torch.int32, device=keys.device) * 0x2C1B3C6D + keys[:, :1]
    x = (fold(x, 16) * 0x21F0AAAD) ^ keys[:, 1:]
    x = fold(fold(x, 15) * 0x735A2D97, 15)
    uniform = ((x & 0x7FFFFF).float() + 0.5) / (1 << 23)
    return -(-uniform.log()).log()


def apply_bitmask(scores: Tensor, bitmask: Tensor) -> Tensor:
    """Token t stays if bit t % 32 of word t // 32 of its row in `bitmask` (int32) is set."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=scores.device)
    banned = (bitmask.view(torch.uint8)[..., None] & bits == 0).flatten(1)
    return scores.masked_fill(banned[:, : scores.shape[1]], -torch.inf)


def warp(scores: Tensor, settings: Tensor, truncation: bool) -> Tensor:
    """The scores after temperature and truncation. `settings` is [rows, SETTINGS]. Greedy rows stay as they are."""
    scores = scores.float()
    temperature, top_k, top_p, min_p = settings.split(1, dim=1)
    tempered = (scores - scores.amax(-1, keepdim=True)) / temperature.clamp(min=MIN_TEMPERATURE)
    if truncation:
        tempered = truncate(tempered, top_k.clamp(max=scores.shape[1]), top_p, min_p)
    return torch.where(temperature > 0, tempered, scores)


def add_noise(scores: Tensor, settings: Tensor, keys: Tensor, truncation: bool) -> Tensor:
    """Scores whose argmax is a draw, or at temperature 0 the likeliest token."""
    processed_logits = warp(scores, settings, truncation)
    return torch.where(settings[:, :1] > 0, processed_logits + gumbel_noise(keys, scores.shape[1]), processed_logits)


def draw(scores: Tensor, settings: Tensor, keys: Tensor, truncation: bool) -> Tensor:
    """A token for each row (int32), or -1 for a row that holds NaN, plus infinity, or nothing but minus infinity."""
    return summarise(add_noise(scores, settings, keys, truncation))[0]
