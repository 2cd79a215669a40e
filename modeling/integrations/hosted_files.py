"""Which files are the model that a host engine was asked for, and whose loader reads them."""

from typing import Any, NamedTuple, Self

from modeling.layers import CausalLM
from modeling.loading.generation import stored_eos, token_ids
from modeling.loading.model_config import ModelConfig
from modeling.loading.source import Source
from modeling.loading.targets import Targets
from modeling.loading.weight_files import is_adapter
from modeling.lora.base import Base, find_base
from modeling.lora.files import open_adapter
from modeling.lora.folders import trained_files
from modeling.lora.names import unwrapped, weight_name
from modeling.options.loading import LoadOptions


class HostedFiles(NamedTuple):
    base: Base
    adapter: Source | None
    config: ModelConfig
    own_loader: bool
    """Whether our loader reads the files. A host's finds no adapter's base, and gives codes apart from their scales."""

    @classmethod
    def find(cls, name: str, revision: str | None = None, **hub: Any) -> Self:
        named = Source(name, revision, **hub)
        source = trained_files(named, hub)
        adapter = source if is_adapter(source) else None
        base = find_base(adapter, LoadOptions(**hub)) if adapter else Base(source)
        config = ModelConfig.of_checkpoint(base.weights)
        return cls(base, adapter, config, base.weights is not named or bool(config.raw.get("quantization_config")))

    def adapted_fields(self, model: CausalLM) -> dict[str, Any]:
        """The config's fields that an adapter changes. A host looks for EOS ids only in the folder that it is given."""
        if self.adapter is None:
            return {}
        eos = token_ids(getattr(model.config, "eos_token_id", None), "eos_token_id of config.json")
        eos += tuple(token for folder in (*self.base.folders, self.adapter) for token in stored_eos(folder))
        vocabulary, targets = model.vocab_size, Targets(model)
        for stored in (stored for stage in (*self.base.merged, self.adapter) for stored in open_adapter(stage).tensors):
            name = weight_name(unwrapped(stored.name)) or ""
            if name.endswith(".weight") and ".lora_" not in name:
                tensors = targets.translate(stored._replace(name=name))
                vocabulary = len(tensors["embed_tokens.weight"]) if "embed_tokens.weight" in tensors else vocabulary
        return {"eos_token_id": list(dict.fromkeys(eos)) or None, "vocab_size": vocabulary}
