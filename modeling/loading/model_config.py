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
from modeling.loading.quantised.formats import declaration_in, with_modelopt_declaration
from modeling.loading.source import Source, trainer_checkpoints
from modeling.loading.weights import build_empty
from modeling.options.loading import ConfigKeywords, LoadOptions
from modeling.user_files import read_json


def _declared(raw: Mapping[str, Any], source: Source | None) -> Mapping[str, Any]:
    """`raw` with `is_chatglm2`, and the `quantization_config` at the top, wherever its producer put it."""
    if source and raw.get("model_type") == "chatglm" and "tokenization_chatglm.py" in source:
        code = source.fetch("tokenization_chatglm.py").read_bytes()  # Its config.json equals that of ChatGLM3.
        raw = {**raw, "is_chatglm2": b"[Round {}]" in code and b"<|user|>" not in code}
    if declaration := declaration_in(raw):
        raw = {**raw, "quantization_config": declaration}
    return with_modelopt_declaration(raw, source) if source else raw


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
        return cls(
            _declared(source.json("config.json"), source), str(source.fetch("config.json")), source, weights=source
        )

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
            return cls(_declared(config.to_dict() if hasattr(config, "to_dict") else dict(config), None))
        file = Path(config)
        return cls(_declared(read_json(file), Source(file.parent) if file.name == "config.json" else None), str(file))

    def with_overrides(self, options: LoadOptions) -> Self:
        """With the `config` and the single keys that the options give."""
        raw: Any = self.raw if options.config is None else options.config
        if not (isinstance(raw, Mapping) or hasattr(raw, "to_dict")):
            raise ModelingError(f"config must be a transformers config or a dict, not {raw!r:.60}.")
        raw = dict(raw) if isinstance(raw, Mapping) else raw.to_dict()
        if "quantization_config" in self.raw:
            raw.setdefault("quantization_config", self.raw["quantization_config"])
        changes = options.given(ConfigKeywords.__annotations__)
        text = raw["text_config"] if isinstance(raw.get("text_config"), dict) else raw
        if changes.keys() & {"rope_scaling", "rope_parameters", "rope_theta"}:
            stored = (text.get("rope_scaling") or {}) | (text.get("rope_parameters") or {})
            if any(isinstance(value, dict) for value in stored.values()) and "rope_parameters" not in changes:
                raise ModelingError(
                    "This model has RoPE settings for each kind of layer. Pass them as rope_parameters."
                )
            preserved = {key: stored.get(key, text.get(key)) for key in ("rope_theta", "partial_rotary_factor")}
            rope = {**changes.pop("rope_scaling", {}), **changes.pop("rope_parameters", {})} or stored
            rope = {key: value for key, value in preserved.items() if value is not None} | rope
            rope |= {"rope_theta": changes.pop("rope_theta")} if "rope_theta" in changes else {}
            changes |= {"rope_parameters": rope, "rope_scaling": None, "rope_theta": rope.get("rope_theta")}
        return replace(self, raw=raw | changes if text is raw else raw | {"text_config": text | changes})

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
