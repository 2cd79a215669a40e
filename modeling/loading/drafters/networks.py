"""Opens the network of a drafter, on the meta device: the checkpoint's MTP head, another head or a small model."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from modeling import registry
from modeling.devices import Device
from modeling.errors import ModelingError, unknown
from modeling.kernels.reference.packed import PackedWeight
from modeling.layers import CausalLM, Linear
from modeling.layers.coarse_head import CoarseHead
from modeling.layers.draft_head import BlockHead, CachelessHead, DraftHead
from modeling.layers.gated_residual import GatedMean
from modeling.layers.hyper_connections import HyperHead
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.config import parse_config
from modeling.loading.drafters.assistant import ASSISTANT_TYPES, assistant_config
from modeling.loading.drafters.block import SPECULATORS_TYPES, block_config, is_block_drafter
from modeling.loading.drafters.eagle3 import eagle3_config, is_eagle3
from modeling.loading.drafters.head_config import set_own_tables
from modeling.loading.quantised.packing import SCHEMES
from modeling.loading.source import Source
from modeling.loading.tokenizers.tokenizer import load_tokenizer
from modeling.loading.weight_files import find_weight_files
from modeling.loading.weights import build_empty
from modeling.options.loading import LoadOptions

MIN_COARSE_VALUES = 1 << 28
"""An H100 reads a 16-bit LM head of this size in 0.2 ms. A smaller one is not worth a copy."""
_MTP_FILE = "mtp.safetensors"
"""Some quantised exports keep the head here, and leave it out of their index."""


def open_draft_network(
    options: LoadOptions, target: CausalLM, checkpoint: Checkpoint | None, target_source: Source | None
) -> tuple[CausalLM, Checkpoint | None]:
    """The network that `speculate` names. Without a `checkpoint` the target's weights are random, and so are these."""
    name = options.speculate
    if name == "mtp":
        return _open_mtp(target, checkpoint, target_source)
    if isinstance(name, str) and "/" not in name and not os.path.exists(name):
        error = unknown("drafter", name, ["mtp", *registry.drafters.entries])
        raise ModelingError(f"{error} A small model or a head goes by its folder or hub id.")
    source = Source(name, options.draft_revision, **options.hub)
    network, checkpoint = _open_network(source, target, weights=checkpoint is not None)
    if isinstance(network, DraftHead) and target.implementation != "native":
        raise ModelingError(f"{source} reads a model's hidden states, which needs a native model file.")
    has_streams = any(isinstance(module, GatedMean | HyperHead) for module in target.modules())
    if isinstance(network, DraftHead) and network.aux_layer_ids and has_streams:
        raise ModelingError(f"{source} reads one residual stream, but this model has several.")
    if isinstance(network, BlockHead) and (options.draft_tokens or 0) > network.max_drafts:
        raise ModelingError(
            f"draft_tokens is {options.draft_tokens}, but {source} drafts at most {network.max_drafts}."
        )
    if not isinstance(network, DraftHead) and not _same_vocabulary(source, network, target_source, target):
        raise ModelingError(f"{source} has another vocabulary than the model, so none of its drafts would be right.")
    return network, checkpoint


def add_coarse_head(network: CausalLM, target: CausalLM, device: Device) -> None:
    """For a head that reads a large, plain LM head once for each draft."""
    if not isinstance(network, DraftHead) or isinstance(network, BlockHead | CachelessHead):
        return
    head = getattr(network, "lm_head", target.lm_head)
    plain = isinstance(head, Linear) and head.bias is None and not isinstance(head.weight, PackedWeight)
    if plain and device.kernels == "triton" and head.weight.numel() >= MIN_COARSE_VALUES:
        with init_empty_weights():
            network.coarse_head = CoarseHead(head.weight.shape[1], len(head.weight))
        blank = PackedWeight.blank(head.weight.shape, SCHEMES["int4"][0], False, torch.float32, "meta")
        network.coarse_head.weight = nn.Parameter(blank, requires_grad=False)


def _same_vocabulary(source: Source, network: CausalLM, target_source: Source | None, target: CausalLM) -> bool:
    """Sizes alone say little: models of one family pad theirs differently, and add a few special tokens."""
    target_tokenizer = load_tokenizer(target_source, target.config) if target_source else None
    if target_tokenizer is None or (tokenizer := load_tokenizer(source, network.config)) is None:
        return abs(network.vocab_size - target.vocab_size) <= target.vocab_size // 100
    vocabulary = tokenizer.get_vocab()
    target_vocabulary = target_tokenizer.get_vocab()
    return len(vocabulary.items() & target_vocabulary.items()) >= 0.98 * max(len(vocabulary), len(target_vocabulary))


def _open_mtp(
    target: CausalLM, checkpoint: Checkpoint | None, source: Source | None
) -> tuple[CausalLM, Checkpoint | None]:
    from modeling.models.draft import mtp  # `import modeling` loads no model file.

    if (family := target.config.model_type) not in mtp.HEADS:
        raise ModelingError(f'speculate="mtp" is not implemented for {family} models, only for {", ".join(mtp.HEADS)}.')
    with init_empty_weights(include_buffers=True):
        head = mtp.HEADS[family](target).eval()
    if checkpoint is None:
        return head, None
    files = checkpoint.files
    if source is not None and _MTP_FILE in source and all(file.name != _MTP_FILE for file in files):
        files = [source.fetch(_MTP_FILE)]
    try:
        return head, Checkpoint(head, files, "The checkpoint")
    except ModelingError as error:
        raise ModelingError(
            f'speculate="mtp" finds no usable MTP head. Fine-tunes are often saved without theirs. {error}'
        ) from error


def _open_network(source: Source, target: CausalLM, weights: bool) -> tuple[CausalLM, Checkpoint | None]:
    """A small model or a head. Without `weights`, only its config is read."""
    from modeling.models.draft import dflash, eagle3, gemma4_assistant, gemma4_dspark

    raw = source.json("config.json")
    origin = str(source.fetch("config.json"))
    _refuse_other_kinds(raw, source)
    head_class: type[DraftHead] | None = None
    if raw.get("model_type") in ASSISTANT_TYPES:
        config = assistant_config(raw, origin, target)
        network = build_empty(partial(gemma4_assistant.Model, target=target), config, origin)
    elif is_block_drafter(raw):
        if "mask_embedding.pt" in source:
            raise ModelingError(f"{source} has a mask_embedding.pt, which is not implemented.")
        config = block_config(raw, origin, target)
        head_class = dflash.Model if config.model_type == "qwen3" else gemma4_dspark.Model
    elif is_eagle3(raw):
        head_class, config = eagle3.Model, eagle3_config(raw, origin, target)
    else:
        network = build_empty(*parse_config(raw, origin, "auto"), origin)
    files = find_weight_files(source) if weights else []
    if head_class:
        set_own_tables(config, files)
        network = build_empty(head_class, config, origin)
    checkpoint = Checkpoint(network, files, str(source)) if weights else None
    if not isinstance(network, DraftHead) and network.lm_head is None:
        raise ModelingError(f"{source} stores no lm_head.weight, so it cannot draft.")
    return network, checkpoint


def _refuse_other_kinds(raw: Mapping[str, Any], source: Source) -> None:
    kind, classes = raw.get("speculators_model_type"), str(raw.get("architectures"))
    if kind not in (None, "eagle3", *SPECULATORS_TYPES) or any(name in classes for name in ("Medusa", "Domino")):
        raise ModelingError(
            f"{source} is a drafter of the kind {kind or classes}. Implemented are EAGLE-3, DFlash, DFlash2, DSpark "
            "and Gemma 4's assistants."
        )
