"""HiP's entry point, which an engine calls for each layer: prune, then attend."""

import importlib

import torch
from torch import Tensor

from modeling.hip import definition
from modeling.hip.config import BLOCK, Config
from modeling.hip.inputs import Cache, Scoring
from modeling.hip.offload import Bank, stage_prompts
from modeling.hip.refresh import Blocks


def attend(
    q: Tensor,
    cache: Cache,
    blocks: Blocks,
    masks: Tensor,
    config: Config,
    scoring: Scoring,
    bank: Bank | None = None,
    triton: bool = False,
) -> Tensor:
    """q [tokens, heads, size] over keys and values that are already stored. Returns [tokens, heads, value size].

    `masks` is the layer's int32 [rows, config.mask_offsets[-1]], which is updated. `blocks.generated` must be on the
    device, and `blocks.prompts` on the host. With a `bank`, the cache may lie in pinned host memory. With `triton`
    the kernels run in place of the definition, and a step without prompts can be captured in a CUDA graph.
    """
    kernels = importlib.import_module("modeling.hip.kernels") if triton else definition
    q = q.contiguous()
    out = q.new_empty(*q.shape[:2], cache.values.shape[-1])
    # Unrotated keys stand at position 0, so pruning sees every one of them from just outside the window.
    probing = scoring.rope.apply(q, config.window) if scoring.rope else q

    if len(blocks.prompts):
        if bank:
            source, listed = stage_prompts(cache, blocks.prompts, kernels.fetch)
        else:
            source, listed = cache, blocks.prompts.to(q.device, non_blocking=True)
        prompt_masks = masks.new_empty(len(listed), masks.shape[1])
        longest = int(blocks.prompts[:, 5].max())
        kernels.prune(probing, source, None, listed, prompt_masks, config, scoring, BLOCK, longest)
        kernels.attend(q, source, None, listed, prompt_masks, config, scoring, BLOCK, out)

    if len(listed := blocks.generated):
        longest = min(len(cache.keys), len(cache.pages)) * cache.keys.shape[1]
        kernels.prune(probing, cache, bank, listed, masks, config, scoring, 1, longest)
        if bank:
            indices = torch.arange(min(config.most_attended, longest), device=q.device)
            positions, not_padding = definition.attended(listed, masks, config, indices)
            bank.admit(cache, cache.slots(listed[:, 3:4], positions).flatten(), not_padding.flatten(), kernels.fetch)
        kernels.attend(q, cache, bank, listed, masks, config, scoring, 1, out)
    return out
