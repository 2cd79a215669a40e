"""Opens the network of a drafter, on the meta device: an MTP head, an EAGLE-3 head or a small model."""

import os
from collections.abc import Mapping
from typing import Any

from accelerate import init_empty_weights

from modeling import checks, registry
from modeling.errors import ModelingError, unknown
from modeling.layers import CausalLM
from modeling.layers.draft_head import DraftHead
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.config import parse_config
from modeling.loading.source import Source
from modeling.loading.tokenizers.tokenizer import load_tokenizer
from modeling.loading.weight_files import find_weight_files, read_weight_file
from modeling.loading.weights import build_empty
from modeling.options.loading import LoadOptions

_EAGLE3_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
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
        raise ModelingError(f"{error} A small model or an EAGLE-3 head goes by its folder or hub id.")
    source = Source(name, options.draft_revision, **options.hub)
    network, checkpoint = _open_network(source, target, weights=checkpoint is not None)
    if not isinstance(network, DraftHead) and not _same_vocabulary(source, network, target_source, target):
        raise ModelingError(f"{source} has another vocabulary than the model, so none of its drafts would be right.")
    return network, checkpoint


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
    """A small model or an EAGLE-3 head. Without `weights`, only its config is read."""
    from modeling.models.draft import eagle3

    raw = source.json("config.json")
    origin = str(source.fetch("config.json"))
    kind = raw.get("speculators_model_type")
    classes = str(raw.get("architectures"))
    if kind not in (None, "eagle3") or any(name in classes for name in ("DFlash", "DSpark", "Medusa")):
        raise ModelingError(f"{source} is a drafter of the kind {kind or classes}. Only EAGLE-3 heads are implemented.")
    if kind or "draft_vocab_size" in raw or "eagle3" in classes.lower():
        config = _eagle3_config(raw, origin, target)
        files = find_weight_files(source) if weights else []
        stored = {tensor.name.removeprefix("model.") for file in files for tensor in read_weight_file(file)}
        reduced = config.draft_vocab_size != config.vocab_size
        config.has_embedding = "embed_tokens.weight" in stored or config.hidden_size != config.target_hidden_size
        config.has_head = "lm_head.weight" in stored or reduced or config.hidden_size != config.target_hidden_size
        config.has_vocabulary_map = "d2t" in stored or reduced
        network = build_empty(eagle3.Model, config, origin)
    else:
        network = build_empty(*parse_config(raw, origin, "auto"), origin)
        files = find_weight_files(source) if weights else []
    checkpoint = Checkpoint(network, files, str(source)) if weights else None
    if not isinstance(network, DraftHead) and network.lm_head is None:
        raise ModelingError(f"{source} stores no lm_head.weight, so it cannot draft.")
    return network, checkpoint


def _eagle3_config(raw: Mapping[str, Any], origin: str, target: CausalLM) -> Any:
    """An EAGLE-3 head's config, from the nested format of speculators or the flat one of EAGLE and SpecForge."""
    nested = "speculators_model_type" in raw
    layer = raw.get("transformer_layer_config") if nested else raw
    eagle = raw.get("eagle_config") or {}
    if not isinstance(layer, Mapping) or not isinstance(eagle, Mapping):
        raise ModelingError(f"{origin}: transformer_layer_config and eagle_config must be objects.")
    if eagle.get("use_aux_hidden_state") is False:
        raise ModelingError(f"{origin}: use_aux_hidden_state=false is not implemented.")
    config = _eagle3_layer_config(layer, origin)
    given = {**eagle, **raw}
    defaults = {"norm_before_residual": nested, "fc_norm": given.get("use_aux_norm", False)}
    for name in _EAGLE3_FLAGS:
        setattr(config, name, checks.flag(f"{origin}: {name}", given.get(name, defaults.get(name, False))))
    config.draft_vocab_size = checks.integer("draft_vocab_size", raw.get("draft_vocab_size") or config.vocab_size, 1)
    config.target_hidden_size = raw.get("target_hidden_size") or config.hidden_size
    config.aux_layer_ids = _aux_layer_ids(raw, eagle, origin, target.config)
    head_sizes = (config.target_hidden_size, config.vocab_size)
    target_sizes = (target.config.hidden_size, target.vocab_size)
    if head_sizes != target_sizes:
        raise ModelingError(
            f"{origin} is for a model with hidden size {head_sizes[0]} and a vocabulary of {head_sizes[1]}, "
            f"but this one has {target_sizes[0]} and {target_sizes[1]}."
        )
    return config


def _eagle3_layer_config(layer: Mapping[str, Any], origin: str) -> Any:
    """SpecForge trains Llama layers with no window, and its configs keep whatever else they copied from the target."""
    is_llama = "LlamaForCausalLMEagle3" in str(layer.get("architectures"))
    if (family := "llama" if is_llama else layer.get("model_type", "llama")) not in ("llama", "qwen3"):
        raise ModelingError(f"{origin}: an EAGLE-3 head with {family} layers is not implemented.")
    values = {**layer, "model_type": family, "architectures": None}
    for key in ("rope_scaling", "rope_parameters"):  # On text, M-RoPE is plain RoPE.
        if isinstance(rope := values.get(key), dict) and "mrope" in (rope.get("type"), rope.get("rope_type")):
            values[key] = {name: rope[name] for name in rope.keys() & {"rope_theta"}} | {"rope_type": "default"}
    if values.get("use_sliding_window") is False:
        values["sliding_window"] = None
    hidden, heads = values.get("hidden_size"), values.get("num_attention_heads")
    if values.get("head_dim") and isinstance(hidden, int) and isinstance(heads, int) and heads > 0:
        values["hidden_size"] += -hidden % heads  # `LlamaConfig` wants a multiple of the heads, even with a `head_dim`.
    _, config = parse_config(values, origin)
    config.hidden_size = hidden or config.hidden_size
    config.sliding_window = getattr(config, "sliding_window", None)
    return config


def _aux_layer_ids(raw: Mapping[str, Any], eagle: Mapping[str, Any], origin: str, target: Any) -> list[int]:
    """The layers of the config `target` whose inputs the head reads. Their count stands for the last one's output."""
    key, layers = "eagle_aux_hidden_state_layer_ids", target.num_hidden_layers
    given = raw.get(key) or eagle.get(key) or [2, layers // 2, layers - 3]
    if not isinstance(given, list):
        raise ModelingError(f"{origin}: {key} must be a list, not {given!r}.")
    ids = [checks.integer(key, index) for index in given]
    if eagle.get(key) and not raw.get(key) and _names_outputs(ids, target):
        ids = [index + 1 for index in ids]
    if not all(0 <= index <= layers for index in ids):
        raise ModelingError(f"{origin} reads the inputs of the layers {ids}, but the model has {layers} layers.")
    return ids


def _names_outputs(ids: list[int], target: Any) -> bool:
    """SpecForge's `eagle_config` names layers by their outputs, and NVIDIA's by their inputs. This is SGLang's rule."""
    if target.model_type in ("deepseek_v2", "deepseek_v3", "deepseek_v32"):
        return ids[0] == 1
    return max(ids) != target.num_hidden_layers
