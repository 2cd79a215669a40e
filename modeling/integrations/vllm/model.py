"""One of our models behind vLLM's model interface."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from modeling.attention import ForwardBatch
from modeling.integrations.hosted import interface, refuse
from modeling.integrations.hosted_model import build, load_weights
from modeling.integrations.vllm.attention import VllmAttention

_NOT_SERVED = {
    "quantization": ("quant_config", None),
    "enable_lora": ("lora_config", None),
    "enable_prompt_embeds": ("model_config.enable_prompt_embeds", False),
    "pooling runner": ("model_config.runner_type", "generate"),
    "pipeline_parallel_size": ("parallel_config.pipeline_parallel_size", 1),
    "prefill_context_parallel_size": ("parallel_config.prefill_context_parallel_size", 1),
    "decode_context_parallel_size": ("parallel_config.decode_context_parallel_size", 1),
    "enable_expert_parallel": ("parallel_config.enable_expert_parallel", False),
    "cpu_offload_gb": ("offload_config.uva.cpu_offload_gb", 0),
    "offload_group_size": ("offload_config.prefetch.offload_group_size", 0),
}
"""By the name of vLLM's option: where its config has it, and the one value that is served."""


def _is_set(config: Any, path: str, served: object) -> bool:
    try:
        return attrgetter(path)(config) != served
    except AttributeError:  # A release without that option.
        return False


class ModelingForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config
        too_long = config.max_model_len > config.hf_config.max_position_embeddings
        asked = {name: _is_set(vllm_config, *where) for name, where in _NOT_SERVED.items()}
        refuse(asked | {"max_model_len past the model's context": too_long}, "vLLM")
        backend, group = VllmAttention(), interface("vllm.distributed:get_tp_group")()
        self.model = build(config.hf_config.family_config, backend, group, "paged" if config.use_mla else "mha")
        backend.add_layers(self.model, vllm_config.cache_config, prefix)
        self.attention, self._filled = backend.layers, False

    def embed_input_ids(self, input_ids: Tensor) -> None:
        """vLLM looks for this method, and calls it only for prompts that come as embeddings."""
        refuse({"enable_prompt_embeds": True}, "vLLM")

    def forward(self, input_ids: Tensor, positions: Tensor, inputs_embeds: Tensor | None = None, **_: Any) -> Tensor:
        if inputs_embeds is not None:
            self.embed_input_ids(input_ids)
        return self.model(input_ids, ForwardBatch.from_positions(positions))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        load_weights(self.model, weights, whole=not self._filled)
        self._filled = True
        return {name for name, _ in self.named_parameters()}
