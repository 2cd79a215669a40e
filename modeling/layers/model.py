"""`CausalLM`: what the loader and the engine expect of a model."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor, nn

from modeling.attention import ForwardBatch, Spec
from modeling.attention.layer import stateful_layers
from modeling.errors import ModelingError
from modeling.layers.embedding import Embedding, Head
from modeling.layers.experts import Experts
from modeling.layers.linear import NEVER_CALLED, Linear
from modeling.layers.rotary import context_length
from modeling.layers.user_hooks import UserHooks
from modeling.layers.vision import Vision
from modeling.layers.weights import Buffer, Rules, check_rules

Product: TypeAlias = Literal["linear", "head", "experts"]


def is_classifier(config: Any) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in getattr(config, "architectures", None) or ())


def without_image_ids(input_ids: Tensor, batch: ForwardBatch, stand_in: int) -> Tensor:
    """`input_ids` with `stand_in` for image tokens, whose ids may lie outside the embedding table."""
    features = batch.images.features
    return input_ids if features is None else input_ids.index_fill(0, features.token_indices, stand_in)


class CausalLM(nn.Module):
    """The base of every family. It is built from a config on the meta device, and filled by the loader."""

    weight_rules: Rules = ()
    """How the checkpoint's tensor names lead to this model's parameters."""
    config_defaults: ClassVar[Mapping[str, Any]] = {}
    """Values for the keys that a config.json may leave out, for a family that transformers has no config class for."""
    config_aliases: ClassVar[Mapping[str, str]] = {}
    """For such a family: the usual name of a key, and what its config.json calls it."""
    implemented: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Config keys that change the arithmetic, with the values that the family implements. Others are refused."""
    implementation: ClassVar[str] = "native"
    """The value of the `implementation` option that leads to this class."""
    refused_options: ClassVar[tuple[str, ...]] = ()
    """The options of `from_pretrained` that the family cannot honour."""
    capturable: ClassVar[bool] = True
    """Whether the forward pass never waits for the device, as a CUDA graph needs."""
    overflows_float16: ClassVar[bool] = False
    """Whether the activations of the family's published checkpoints exceed float16's range."""
    vision_class: ClassVar[type[Vision] | None] = None
    """For a family that takes images."""

    embed_tokens: Embedding
    lm_head: Head | Any
    """None for an embedding model or a classifier, whose `logits` is never called."""
    vision: Vision | None = None
    """Set by the loader, if the checkpoint has a vision tower."""
    invariant = False
    """Set by the loader, when the layers are bound to kernels whose results do not depend on the batch."""
    parameters_on_other_ranks = 0
    """The number of parameters that other devices hold in place of this one."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self._user_hooks = UserHooks()
        check_rules(self.weight_rules)
        for key, values in {"is_causal": (True,), **self.implemented}.items():
            if (value := getattr(config, key, None)) is not None and value not in values:
                raise ModelingError(f"{key}={value!r} is not implemented for {config.model_type} models.")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.has_user_hooks()
        hidden = super().__call__(*arguments, **keywords)
        self._user_hooks.refuse_bypassed()
        return hidden

    def has_user_hooks(self) -> bool:
        """Whether any module has a user's forward hook. From now on, such a hook sees what it would in transformers."""
        return self._user_hooks.guard(self)

    @classmethod
    def around(cls, text: "type[CausalLM] | None") -> "type[CausalLM] | None":
        """The class for a checkpoint whose `text_config` is of the family `text`, or None if there is none for it."""
        return cls

    def embed(self, input_ids: Tensor) -> Tensor:
        """The token embeddings. A family overrides this to scale them."""
        return self.embed_tokens(input_ids)

    def embed_inputs(self, input_ids: Tensor, batch: ForwardBatch) -> Tensor:
        """The input of the first layer: `embed`, with the vision tower's features in place of image tokens."""
        return batch.splice(self.embed(without_image_ids(input_ids, batch, 0)))

    def forward(self, input_ids: Tensor, batch: ForwardBatch) -> Tensor:
        """[tokens] ids to [tokens, hidden] states, after the final norm."""
        raise NotImplementedError

    def fill_buffers(self, device: torch.device, dtype: torch.dtype) -> None:
        """Compute the tensors that are not parameters. The loader calls it once."""

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    def product_of(self, path: str, module: nn.Module) -> Product | None:
        """What `module` is, if only our matrix products read its weights. It then honours `roundings` too."""
        if isinstance(module, Linear) and not path.endswith(NEVER_CALLED):
            return "head" if isinstance(module, Head) else "linear"
        return "experts" if isinstance(module, Experts) else None

    def remove_lm_head(self) -> Head:
        head, self._headless_vocab_size = self.lm_head, self.vocab_size
        self._modules["lm_head"] = None
        return head

    def longrope_thresholds(self, context: int) -> list[int]:
        """The rising lengths below `context` past which LongRoPE gives a whole sequence other frequencies."""
        rotaries = [spec.traits.rotary for spec in self.specs]
        lengths = {rotary.max_length for rotary in rotaries if rotary and rotary.long_frequencies}
        return sorted(length for length in lengths if length and length < context)

    @property
    def specs(self) -> list[Spec]:
        """The spec of each stateful layer, in order."""
        return [layer.spec for layer in stateful_layers(self)]

    @property
    def vocab_size(self) -> int:
        return sum(self.lm_head.widths) if self.lm_head else self._headless_vocab_size

    @property
    def parameter_count(self) -> int:
        """As publishers count: tied weights once, and no buffers."""
        local_count = sum(parameter.numel() for parameter in self.parameters() if not isinstance(parameter, Buffer))
        return local_count + self.parameters_on_other_ranks

    @property
    def context_length(self) -> int:
        """The number of positions that the model was made for."""
        return context_length(self.config)
