"""HiP's pruning and attention in plain torch, a block at a time. `kernels` implements the same in Triton.

G KV heads, H query heads on each, Q queries, K keys, D head size.
"""

import torch
from torch import Tensor

from modeling.hip.config import Config
from modeling.hip.inputs import Cache, Scoring
from modeling.hip.offload import Bank


def fetch(source: Tensor, target: Tensor, slots: Tensor, rows: Tensor) -> None:
    slots, size = slots[rows >= 0], source.shape[1]
    target.flatten(0, 1)[rows[rows >= 0]] = source[slots // size, slots % size]


def _read(name: str, cache: Cache, bank: Bank | None, slots: Tensor) -> Tensor:
    """The "keys" or "values" at `slots`, which are [K], or [G, K] if each KV head has its own. Returns [G, K, D]."""
    part: Tensor = getattr(cache, name)
    head = torch.arange(part.shape[2], device=slots.device)[:, None]
    vectors = part[slots // part.shape[1], slots % part.shape[1], head]
    if bank:
        rows, hit = bank.find(slots)
        vectors = getattr(bank, name)[rows.clamp(min=0), 0, head].where(hit[..., None], vectors)
    return vectors.float()


def _scores(q: Tensor, keys: Tensor, first: int, positions: Tensor, scoring: Scoring) -> Tensor:
    """q [Q, G * H, D], from position `first` on; keys [G, K, D] at `positions` [K] or [G, K]. Returns [G, H, Q, K]."""
    rows = q.transpose(0, 1).reshape(len(keys), -1, q.shape[2]).float() * scoring.scale
    scores = (rows @ keys.mT).unflatten(1, (-1, len(q)))
    if scoring.soft_cap:
        scores = scoring.soft_cap * torch.tanh(scores / scoring.soft_cap)
    if scoring.slopes is not None:
        distances = positions[..., None, None, :] - torch.arange(first, first + len(q), device=q.device)[:, None]
        scores = scores + scoring.slopes.view(len(keys), -1, 1, 1) * distances
    return scores


def _descend(
    q: Tensor, cache: Cache, bank: Bank | None, first: int, start: int, chunks: Tensor, size: int, scoring: Scoring
) -> Tensor:
    """Each KV head halves each chunk, going on in the half with the better first key. Returns the best score."""

    def score(positions: Tensor) -> Tensor:
        keys = _read("keys", cache, bank, cache.slots(start, positions))
        return _scores(q, keys, first, positions, scoring).amax((1, 2))

    best = score(chunks)
    while size := size // 2:
        right = score(chunks + size)
        chunks, best = chunks + size * (right >= best), best.maximum(right)
    return best.amax(0)


def prune(
    q: Tensor,
    cache: Cache,
    bank: Bank | None,
    blocks: Tensor,
    masks: Tensor,
    config: Config,
    scoring: Scoring,
    queries: int,
    longest: int,
) -> None:
    """Run the stages that are due. No block has more than `queries` queries, or a middle of more than `longest`."""
    for token, count, position, start, row, middle, first_stage in blocks.tolist():
        if not middle or first_stage == len(config.stages):
            continue
        kept, span = torch.arange(1, device=q.device) + config.sink_tokens, middle
        for index, ((size, keep, _), offset) in enumerate(zip(config.stages, config.mask_offsets, strict=False)):
            stored = masks[row, offset : offset + min(middle, keep) // size]
            if index >= first_stage:
                chunks = (kept[:, None] + torch.arange(0, span, size, device=q.device)).flatten()
                if len(chunks) > len(stored):
                    scores = _descend(q[token : token + count], cache, bank, position, start, chunks, size, scoring)
                    chunks = chunks[scores.argsort(descending=True, stable=True)[: len(stored)].sort().values]
                stored.copy_(chunks)
            kept, span = stored, size


def attended(blocks: Tensor, masks: Tensor, config: Config, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The position of the token at each of `indices` among those that a block attends to, and whether there is one.

    Both are [blocks, places]. Where there is none, the position is that of the block's last query.
    """
    _, count, position, _, row, middle, _ = blocks.T[:, :, None]
    (size, keep, _), last = config.stages[-1], position + count - 1
    kept, within = middle.clamp(max=keep), indices - config.sink_tokens
    selected = masks[row, config.mask_offsets[-2] + within.clamp(0, keep - 1) // size] + within % size
    positions = torch.where(within < 0, indices, selected.where(within < kept, indices + middle - kept))
    return positions.minimum(last), positions <= last


def attend(
    q: Tensor,
    cache: Cache,
    bank: Bank | None,
    blocks: Tensor,
    masks: Tensor,
    config: Config,
    scoring: Scoring,
    queries: int,
    out: Tensor,
) -> None:
    """One softmax over the sink tokens, the chunks that the last stage kept, and the window."""
    for index, (token, count, position, start, _, middle, _) in enumerate(blocks.tolist()):
        total = position + count - max(middle - config.stages[-1].keep, 0)
        indices = torch.arange(total, device=q.device)
        positions = attended(blocks[index : index + 1], masks, config, indices)[0][0]
        keys, values = (_read(name, cache, bank, cache.slots(start, positions)) for name in ("keys", "values"))
        block_q = q[token : token + count].float()
        if rope := scoring.rope:
            block_q = rope.apply(block_q, slice(total - count, total))
            keys = rope.apply(keys.transpose(0, 1), slice(total)).transpose(0, 1)
        scores = _scores(block_q, keys, position, positions, scoring)
        scores[..., -count:].masked_fill_(indices[:count] > indices[:count, None], -torch.inf)
        if scoring.sinks is not None:
            scores = torch.cat([scores, scoring.sinks.float().view(len(keys), -1, 1, 1).expand(-1, -1, count, 1)], -1)
        attn_output = scores.softmax(-1)[..., :total].flatten(1, 2) @ values
        out[token : token + count] = attn_output.view(-1, count, attn_output.shape[-1]).transpose(0, 1)
