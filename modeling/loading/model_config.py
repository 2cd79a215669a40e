"""A model's config.json, however it was named, and the empty model that it describes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.loading.config import declared_dtype, for_transformers, parse_config
from modeling.loading.quantised.formats import with_modelopt_declaration
from modeling.loading.source import Source, trainer_checkpoints
from modeling.loading.weights import build_empty
from modeling.options.loading import LoadOptions
from modeling.user_files import read_json


@dataclass(frozen=True)
class ModelConfig:
    raw: Mapping[str, Any]
    origin: str = "The config"
    """What errors call it."""
    source: Source | None = None
    """The folder or repository that it came from."""
    weights: Source | None = None
    """`source` again if its weights are to be loaded. Otherwise they are random."""

    @classmethod
    def of_checkpoint(cls, source: Source) -> Self:
        if "config.json" not in source and source.local and (checkpoints := trainer_checkpoints(source.folder)):
            raise ModelingError(
                f"{source} holds no model, only {len(checkpoints)} Trainer checkpoint(s). "
                f"Load one, such as {checkpoints[-1][1]}, or compare them all with `modeling sweep`."
            )
        raw = with_modelopt_declaration(source.json("config.json"), source)
        return cls(raw, str(source.fetch("config.json")), source, weights=source)

    @classmethod
    def without_weights(cls, config: Any, options: LoadOptions) -> Self:
        """Read a dict, a transformers config, a file, a folder or a hub id."""
        if options.base is not None:
            raise ModelingError("base= is for adapters, and a config is not one. Name the base itself.")
        is_content = isinstance(config, Mapping) or hasattr(config, "to_dict")
        if not (is_content or (isinstance(config, str | os.PathLike) and os.path.isfile(config))):
            return replace(cls.of_checkpoint(Source.with_options(config, options)), weights=None)
        if options.revision or options.subfolder:
            raise ModelingError("revision and subfolder apply only to a hub id or a folder.")
        if is_content:
            return cls(config.to_dict() if hasattr(config, "to_dict") else dict(config))
        raw = read_json(Path(config))
        file = Path(config)
        beside_weights = file.name == "config.json"
        return cls(with_modelopt_declaration(raw, Source(file.parent)) if beside_weights else raw, str(config))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the weights are said to be stored in."""
        return declared_dtype(self.raw) or (torch.bfloat16 if self.raw.get("quantization_config") else torch.float32)

    def build(self, options: LoadOptions | None = None) -> CausalLM:
        """The model on the meta device, if it can honour the options."""
        options = options or LoadOptions()
        model_class, config = parse_config(self.raw, self.origin, options.implementation)
        for name in model_class.refused_options:
            if (value := getattr(options, name)) != LoadOptions.model_fields[name].default:
                code = f"the {model_class.implementation} implementation of {config.model_type}"
                raise ModelingError(f"{name}={value!r} does not work with {code}.")
        model = build_empty(model_class, config, self.origin)
        if model.vision_class and self.raw.get("vision_config") is not None:
            model.vision = model.vision_class(for_transformers(self.raw), self.origin)
        return model
