"""mlx-lm's adapters, in peft's form."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from modeling.errors import ModelingError
from modeling.loading.weight_files import Stored

_NAMES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}


def peft_config(content: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """mlx-lm's config holds all its training arguments. Its `scale` multiplies the update as it is."""
    kind, parameters = content.get("fine_tune_type", "lora"), content["lora_parameters"]
    if kind not in ("lora", "dora"):
        raise ModelingError(
            f"{origin}: fine_tune_type={kind!r} is not an adapter. Run mlx_lm.fuse, and load its output."
        )
    for key in filter(
        content.get, ("unsloth_mlx_requires_unsloth_loader", "requires_unsloth_mlx_runtime_quantization")
    ):
        raise ModelingError(f"{origin}: {key} is not implemented. Merge the adapter with Unsloth, and load the result.")
    try:
        sizes = {"r": parameters["rank"], "lora_alpha": float(parameters["scale"]) * parameters["rank"]}
    except (KeyError, TypeError, ValueError) as error:
        raise ModelingError(f"{origin}: lora_parameters must give a rank and a scale.") from error
    is_dora = kind == "dora" or bool(content.get("use_dora"))
    return sizes | {
        "use_dora": is_dora,
        "base_model_name_or_path": content.get("model") or content.get("base_model_name_or_path"),
    }


def peft_tensors(tensors: Iterable[Stored]) -> list[Stored]:
    """A linear layer's factors are stored as [in, rank] and [rank, out], but those of experts as in peft, stacked."""
    converted = []
    for stored in tensors:
        module, _, role = stored.name.rpartition(".")
        if role in _NAMES and ".switch_mlp." in module and stored.tensor.dim() == 3:
            for expert, factor in enumerate(stored.tensor):
                name = module.replace(".switch_mlp.", f".experts.{expert}.")
                converted.append(stored._replace(name=f"{name}.{_NAMES[role]}", tensor=factor))
            continue
        if role not in _NAMES or stored.tensor.dim() > 2 or re.search(r"embed|\bwte$", module):
            raise ModelingError(
                f"{stored.origin}: of mlx-lm's adapters, only those on linear layers and on a switch_mlp are "
                f"implemented, unlike {stored.name}. Run mlx_lm.fuse, and load its output."
            )
        converted.append(stored._replace(name=f"{module}.{_NAMES[role]}", tensor=stored.tensor.t()))
    return converted
