"""How a trainer quantised an adapter's base in memory, as far as the files that it leaves say."""

from collections.abc import Mapping
from typing import Any

import yaml

from modeling.errors import ModelingError
from modeling.loading.quantised.formats import declaration_in
from modeling.loading.source import Source
from modeling.loading.weight_files import ADAPTER_CONFIG


def quantisation_name(config: Any) -> str | None:
    """Our name for the format of a `quantization_config`, or else its own."""
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        return None
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        bits = 4 if config.get("load_in_4bit") else 8
        return _name("bnb", bits, config.get("bnb_4bit_quant_type") or "fp4", config.get("bnb_4bit_use_double_quant"))
    method = config.get("quant_method")
    return str(getattr(method, "value", method))


def recorded_quantisation(adapter: Source) -> str | None:
    """ms-swift saves its arguments with each checkpoint. The others write theirs once, above the checkpoints."""
    if "args.json" in adapter and "quant_bits" in (swift := adapter.json("args.json")):
        four_bits = swift.get("bnb_4bit_quant_type"), swift.get("bnb_4bit_use_double_quant")
        return _name(swift.get("quant_method"), swift["quant_bits"], *four_bits)
    is_checkpoint = adapter.local and adapter.folder.name.startswith(("checkpoint-", "epoch_"))
    run = Source(adapter.folder.parent) if is_checkpoint else adapter
    if "training_args.yaml" in run:  # LLaMA-Factory's web interface.
        settings = _read_yaml(run, "training_args.yaml")
        four_bits = settings.get("quantization_type"), settings.get("double_quantization", True)
        return _name(settings.get("quantization_method", "bnb"), settings.get("quantization_bit"), *four_bits)
    if "torchtune_config.yaml" in run and isinstance(
        model := _read_yaml(run, "torchtune_config.yaml").get("model"), dict
    ):
        return "torchao's NF4" if model.get("quantize_base", ".qlora_" in str(model.get("_component_"))) else None
    folder = adapter if "config.json" in adapter else run  # axolotl saves the loaded model's config.
    if ADAPTER_CONFIG in folder and "config.json" in folder:
        return quantisation_name(declaration_in(folder.json("config.json")))
    return None


def _name(method: Any, bits: Any, quant_type: Any, double: Any) -> str | None:
    if not method or not bits:
        return None
    if method not in ("bnb", "bitsandbytes"):
        return str(method)
    if bits != 4:
        return f"int{bits}"
    return str(quant_type) if quant_type not in (None, "nf4") else "nf4_double" if double else "nf4"


def _read_yaml(source: Source, file: str) -> Mapping[str, Any]:
    try:
        content = yaml.safe_load(source.fetch(file).read_bytes())
    except (OSError, RecursionError, yaml.YAMLError) as error:
        raise ModelingError(f"{file} of {source} cannot be read: {error}") from error
    return content if isinstance(content, Mapping) else {}
