"""What a host engine is told about one of our models, and what it is refused."""

import inspect
import pkgutil
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, fields
from importlib.metadata import version
from typing import Any

import torch
from packaging.version import Version

from modeling.attention import AttentionSpec, Spec
from modeling.attention.specs.gated_delta import GatedDeltaSpec
from modeling.attention.specs.latent import LatentSpec
from modeling.errors import ModelingError
from modeling.integrations.hosted_files import HostedFiles
from modeling.layers import CausalLM
from modeling.layers.model import is_classifier
from modeling.loading.config import declared_dtype
from modeling.loading.remote_code import refuse_unknown_code

ARCHITECTURE, HYBRID_ARCHITECTURE = ARCHITECTURES = ("ModelingForCausalLM", "ModelingHybridForCausalLM")
"""The names of our classes in a host. The second is for a model with recurrent layers."""
_ALWAYS_SERVED = ("heads", "kv_heads", "head_dim", "value_dim", "scale", "rotary", "bidirectional")
"""We apply RoPE ourselves, and a host sends no images."""


def features(spec: Spec) -> list[str]:
    """What a host's attention must do beyond the plain kind: "latent", or the fields that a dense spec sets."""
    if isinstance(spec, LatentSpec):
        return ["latent"]
    if isinstance(spec, GatedDeltaSpec):  # Our kernels run it.
        return []
    assert isinstance(spec, AttentionSpec)
    return [f.name for f in fields(spec) if f.name not in _ALWAYS_SERVED and getattr(spec, f.name) != f.default]


def require_features(specs: Sequence[Spec], served: Mapping[str, Collection[str]], host: str, backend: str) -> None:
    """`served` lists, by the host's name for it, what each backend is known to compute. Others drop it silently."""
    needed = {feature for spec in specs for feature in features(spec)}
    if lacking := sorted(needed - set(served.get(backend, ()))):
        able = [name for name, computed in served.items() if needed <= set(computed)]
        raise ModelingError(
            f"This model's attention has {' and '.join(lacking)}, which {host}'s backend {backend!r} is not known to "
            f"compute. {f'Choose one of {able}' if able else f'No backend of {host} does'}."
        )


def beyond_keys_and_values(spec: Spec) -> list[str]:
    """Why a cache of keys and values of one size cannot serve `spec`."""
    if type(spec) is not AttentionSpec:
        return [f"its cache holds keys and values, not the state of {spec.kind} layers"]
    return [] if spec.value_dim == spec.head_dim else ["its keys and values have one size"]


def plain_config(model: CausalLM, host: str, kinds: Collection[type[Spec]] = ()) -> dict[str, Any]:
    """The sizes that a host reads, under Llama's names whatever the family calls them.

    `kinds` are the specs that the host takes besides dense attention. The sizes of MLA have DeepSeek's names too.
    """
    if is_classifier(model.config):
        raise ModelingError(f"{host} cannot run this {model.config.model_type}: it is a classifier, with no LM head.")
    shapes = []
    for index, spec in enumerate(model.specs):
        shape = {}
        if type(spec) is GatedDeltaSpec and GatedDeltaSpec in kinds:
            continue
        if type(spec) is LatentSpec and LatentSpec in kinds:
            shape = {"kv_lora_rank": spec.rank, "qk_nope_head_dim": spec.nope_dim, "v_head_dim": spec.value_dim}
            shape["qk_rope_head_dim"] = spec.rotary.width
        elif reasons := beyond_keys_and_values(spec):
            raise ModelingError(f"{host} cannot run layer {index} of this {model.config.model_type}: {reasons[0]}.")
        dense = spec.as_dense()
        assert dense
        shape |= {"num_attention_heads": dense.heads, "num_key_value_heads": dense.kv_heads, "head_dim": dense.head_dim}
        shapes += [shape] * (shape not in shapes)
    if len(shapes) != 1:
        raise ModelingError(f"{host} needs the same heads in every layer, but this model has {shapes}.")
    return {
        **shapes[0],
        **{name: getattr(model.config, name, None) for name in ("bos_token_id", "eos_token_id")},
        "num_hidden_layers": len(model.specs),
        "hidden_size": model.lm_head.weight.shape[1],
        "vocab_size": model.vocab_size,
        "max_position_embeddings": min(
            model.context_length, *(s.max_length or model.context_length for s in model.specs)
        ),
    }


def read_config(host: str, files: HostedFiles, trust_remote_code: bool = False) -> tuple[dict[str, Any], list[Spec]]:
    """The fields of the host's config, with the family's own under `family_config`, and the model's specs."""
    raw, model = files.config.raw, files.config.build()
    if trust_remote_code:  # The user expects the checkpoint's code to run.
        refuse_unknown_code(raw, model, files.config.origin)
    dtype = files.config.dtype if raw.get("quantization_config") else declared_dtype(raw)
    if model.overflows_float16 and dtype in (None, torch.float32):
        dtype = torch.bfloat16  # A host's "auto" takes 16 bits in any case, and SGLang's would take float16.
    fields = plain_config(model, host, (LatentSpec, GatedDeltaSpec)) | files.adapted_fields(model)
    fields |= {"architectures": [ARCHITECTURE], "dtype": dtype, "family_config": raw, "own_loader": files.own_loader}
    if recurrent := {spec for spec in model.specs if isinstance(spec, GatedDeltaSpec)}:
        if len(recurrent) > 1 or any(spec.traits.window for spec in model.specs):
            raise ModelingError(f"{host} needs the recurrent layers of a model to be alike, and the others to be full.")
        layer_types = ["linear_attention" if spec in recurrent else "full_attention" for spec in model.specs]
        fields |= {"architectures": [HYBRID_ARCHITECTURE], "layer_types": layer_types}
        fields["recurrent_spec"] = asdict(recurrent.pop())
    return fields, model.specs


def refuse(asked: Mapping[str, object], host: str) -> None:
    """`asked` says, by its name, whether each option is set that our models do not serve."""
    if names := [name for name, wanted in asked.items() if wanted]:
        raise ModelingError(f"{host}'s {' and '.join(names)} cannot be used with the modeling plug-in.")


def is_tried(distribution: str, tried: Sequence[str]) -> bool:
    return ".".join(map(str, Version(version(distribution)).release[:2])) in tried


def check_release(distribution: str, tried: Sequence[str]) -> None:
    if not is_tried(distribution, tried):
        warnings.warn(
            f"The modeling plug-in has been run with {distribution} {', '.join(tried)}, not {version(distribution)}. "
            "Compare a few outputs with from_pretrained's.",
            stacklevel=2,
        )


def interface(path: str, *parameters: str) -> Any:
    """The host's "module:name", if this release has it with these parameters. A `**kwargs` would swallow them."""
    try:
        resolved = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ModelingError(f"This release of the host lacks {path}, which the plug-in needs: {error}") from error
    if lacking := [name for name in parameters if name not in inspect.signature(resolved).parameters]:
        raise ModelingError(f"In this release of the host, {path} lacks {', '.join(lacking)}, which the plug-in needs.")
    return resolved
