"""One of our models behind vLLM's model interface."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from modeling.integrations.hosted import interface, refuse
from modeling.integrations.hosted_files import HostedFiles
from modeling.integrations.hosted_model import HostedModel
from modeling.integrations.vllm.attention import VllmAttention
from modeling.integrations.vllm.lora import LoRALayers

_NOT_SERVED = {
    "quantization": ("quant_config", None),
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

SupportsLoRA: Any = interface("vllm.model_executor.models.interfaces:SupportsLoRA")


def _is_set(config: Any, path: str, served: object) -> bool:
    try:
        return attrgetter(path)(config) != served
    except AttributeError:  # A release without that option.
        return False


class ModelingForCausalLM(nn.Module, SupportsLoRA):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        config, loading = vllm_config.model_config, vllm_config.load_config
        refuse(self._options_not_served(vllm_config), "vLLM")
        backend, group = VllmAttention(vllm_config), interface("vllm.distributed:get_tp_group")()
        hub = {"token": config.hf_token, "cache_dir": loading.download_dir}
        files = HostedFiles.find(config.model, config.revision, **hub) if config.hf_config.own_loader else None
        kv_pool = "mha" if hasattr(config.hf_config, "kv_lora_rank") and not config.use_mla else "paged"
        self._hosted = HostedModel(config.hf_config, backend, group, files, kv_pool, loading.load_format == "dummy")
        self.model, self.attention = self._hosted.model, backend.layers
        backend.add_layers(self.model, prefix)
        self._limit_cuda_graphs(vllm_config.compilation_config)
        self.config, self.lora = config.hf_config, None
        if vllm_config.lora_config:
            unfit = {
                "enable_lora with tensor_parallel_size": group.world_size > 1,
                "enable_lora on an adapter": files and files.adapter,
                "enable_lora on transformers' code": self.model.implementation == "transformers",
            }
            refuse(unfit, "vLLM")
            self.lora = LoRALayers(self.model, "lora")
            self.packed_modules_mapping, self.hf_to_vllm_mapper = self.lora.packed_modules, self.lora.name_mapper()

    def _options_not_served(self, vllm_config: Any) -> dict[str, object]:
        config = vllm_config.model_config
        asked: dict[str, object] = {name: _is_set(vllm_config, *where) for name, where in _NOT_SERVED.items()}
        too_long = config.max_model_len > config.hf_config.max_position_embeddings
        return asked | {
            "max_model_len past the model's context": too_long,
            "hf_config_path with a quantised checkpoint": config.hf_config_path and config.hf_config.own_loader,
            "VLLM_BATCH_INVARIANT": interface("vllm:envs").VLLM_BATCH_INVARIANT,
        }

    def _limit_cuda_graphs(self, compilation: Any) -> None:
        """Piecewise graphs need torch.compile, which our kernels do not go through, or vLLM's breakable graphs."""
        modes = type(compilation.cudagraph_mode)
        if not self._hosted.capturable:
            compilation.cudagraph_mode = modes.NONE
        elif compilation.cudagraph_mode.has_piecewise_cudagraphs() and not self._takes_breakable_graphs():
            decode = compilation.cudagraph_mode.has_full_cudagraphs()
            compilation.cudagraph_mode = modes.FULL_DECODE_ONLY if decode else modes.NONE

    def _takes_breakable_graphs(self) -> bool:
        return bool(interface("vllm:envs").VLLM_USE_BREAKABLE_CUDAGRAPH)

    def modules(self, *_: Any, **__: Any) -> Iterator[nn.Module]:
        """Only the attention layers, because vLLM's layerwise reload swaps the parameters of these for meta tensors."""
        return iter([self, *self.attention])

    def embed_input_ids(self, input_ids: Tensor) -> None:
        """vLLM looks for this method, and calls it only for prompts that come as embeddings."""
        refuse({"enable_prompt_embeds": True}, "vLLM")

    def forward(self, input_ids: Tensor, positions: Tensor, inputs_embeds: Tensor | None = None, **_: Any) -> Tensor:
        if inputs_embeds is not None:
            self.embed_input_ids(input_ids)
        with self.lora.applied() if self.lora else nullcontext():
            return self._hosted.forward(input_ids, positions)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        self._hosted.load_weights(weights)
        return {name for name, _ in self.named_parameters()}


class ModelingHybridForCausalLM(ModelingForCausalLM):
    """With recurrent layers. vLLM asks the class for the size of their state, once a model has been built."""

    is_hybrid = True

    def _options_not_served(self, vllm_config: Any) -> dict[str, object]:
        cache = vllm_config.cache_config
        return super()._options_not_served(vllm_config) | {
            "speculative_config with recurrent layers": vllm_config.speculative_config,
            "mamba_cache_dtype": cache.mamba_cache_dtype != "auto",
            "mamba_ssm_cache_dtype": cache.mamba_ssm_cache_dtype not in ("auto", "float32"),
        }

    def _takes_breakable_graphs(self) -> bool:
        return False

    @staticmethod
    def _recurrent_layer(vllm_config: Any) -> Any:
        layers = vllm_config.compilation_config.static_forward_context.values()
        return next(layer for layer in layers if hasattr(layer, "get_state_shape"))

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> tuple[tuple[int, ...], ...]:
        return cls._recurrent_layer(vllm_config).get_state_shape()

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> tuple[torch.dtype, ...]:
        return cls._recurrent_layer(vllm_config).get_state_dtype()

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[Callable[..., Any], ...]:
        """Both parts of a state are copied whole."""
        return (interface("vllm.model_executor.layers.mamba.mamba_utils:get_temporal_copy_spec"),) * 2

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: Iterable[Any]) -> dict[Any, tuple[Callable[..., Any], ...]]:
        return dict.fromkeys(mamba_types, cls.get_mamba_state_copy_func())
