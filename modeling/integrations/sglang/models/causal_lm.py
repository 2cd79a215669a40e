"""One of our models behind SGLang's model interface."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from modeling.integrations.hosted import interface, refuse
from modeling.integrations.hosted_files import HostedFiles
from modeling.integrations.hosted_model import HostedModel
from modeling.integrations.sglang.attention import SglangAttention
from modeling.layers import CausalLM

_CONTEXT = "sglang.srt.runtime_context"
_SWITCHES = (
    *("quantization", "enable_lora", "lora_paths", "speculative_algorithm", "dllm_algorithm", "is_embedding"),
    *("enable_torch_compile", "enable_deterministic_inference", "enable_fp32_lm_head", "enable_two_batch_overlap"),
    *("cpu_offload_gb", "enable_dp_attention"),
)
_SIZES = ("pp_size", "ep_size", "attn_dp_size", "attn_cp_size", "dcp_size", "moe_dp_size", "offload_group_size")
"""SGLang's options that need its own layers or model code."""


class _Head:
    """SGLang's `LogitsProcessor` leaves a head that has no weight to its `quant_method`."""

    def __init__(self, model: CausalLM) -> None:
        self._model, self.quant_method = model, self

    def apply(self, layer: object, hidden: Tensor, bias: None = None) -> Tensor:
        return self._model.logits(hidden)


def _turn_off_cuda_graphs() -> None:
    graphs = interface(f"{_CONTEXT}:get_exec")().graph.cuda_graph_config
    disabled = interface("sglang.srt.model_executor.cuda_graph_config:Backend").DISABLED
    phases = {phase: replace(getattr(graphs, phase), backend=disabled) for phase in ("decode", "prefill")}
    interface(f"{_CONTEXT}:get_context")().override("modeling", cuda_graph_config=replace(graphs, **phases))


class ModelingForCausalLM(nn.Module):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__()
        arguments = interface(f"{_CONTEXT}:get_server_args")()
        asked = {name: getattr(arguments, name, None) for name in _SWITCHES}
        asked |= {name: (getattr(arguments, name, None) or 1) > 1 for name in _SIZES}
        asked["quantization"] = asked["quantization"] or quant_config
        asked["mamba_ssm_dtype"] = getattr(arguments, "mamba_ssm_dtype", None) not in (None, "float32")
        asked["json_model_override_args"] = json.loads(arguments.json_model_override_args)
        asked["context_length past the model's"] = (arguments.context_length or 0) > config.max_position_embeddings
        refuse(asked, "SGLang")

        self.config, self.backend = config, SglangAttention()
        group = interface("sglang.srt.distributed.parallel_state:get_tp_group")()
        where = {"name": arguments.model_path, "revision": arguments.revision, "cache_dir": arguments.download_dir}
        files = HostedFiles.find(**where) if config.own_loader else None
        self._hosted = HostedModel(config, self.backend, group, files, dummy=arguments.load_format == "dummy")
        if not self._hosted.capturable:
            _turn_off_cuda_graphs()
        # Not `model`: SGLang would capture prefill in CUDA graphs through `model.layers`, as it does for its own.
        self.family = self._hosted.model
        self.backend.add_layers(self.family)
        self.attention, self._head = self.backend.layers, _Head(self.family)
        processor = interface("sglang.srt.layers.logits_processor:LogitsProcessor", "skip_all_gather")
        self.logits_processor = processor(config, skip_all_gather=True)

    @staticmethod
    def sliding_layer_window_size(config: Any) -> int | None:
        """SGLang does not count the query's own token."""
        return config.sliding_window - 1 if hasattr(config, "sliding_window") else None

    def get_attention_sliding_window_size(self) -> int | None:
        return self.sliding_layer_window_size(self.config)

    @torch.no_grad()
    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any, **others: Any) -> Any:
        refuse({name: value is not None and value is not False for name, value in others.items()}, "SGLang")
        self.backend.step = forward_batch
        hidden = self._hosted.forward(input_ids, positions)
        return self.logits_processor(input_ids, hidden, self._head, forward_batch)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._hosted.load_weights(weights)


class ModelingHybridForCausalLM(ModelingForCausalLM):
    """With recurrent layers."""


EntryClass = [ModelingForCausalLM, ModelingHybridForCausalLM]
