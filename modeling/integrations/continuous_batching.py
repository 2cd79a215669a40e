"""Runs our families under transformers' continuous batching: `ContinuousModel(path).generate_batch(...)`."""

import os
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor, nn
from transformers.generation.continuous_batching import ContinuousMixin

from modeling.api.load import load_model
from modeling.attention import AttentionInputs, AttentionSpec, Backend, ForwardBatch, LayerState
from modeling.attention.backends.reference.dense import Dense, DensePlan, rotated
from modeling.errors import ModelingError
from modeling.integrations.hosted import beyond_keys_and_values, plain_config


class _OverHostCache(Backend[AttentionSpec]):
    """The host's cache stores a layer's new entries, and returns those of each sequence back to back.

    Our own attention then reads them, since transformers' functions drop soft caps, ALiBi and sinks without a word.
    """

    def __init__(self, host_version: tuple[int, ...]) -> None:
        self.step: dict[str, Any] = {}
        self._dense, self._host_version = Dense(), host_version

    def unsupported(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return beyond_keys_and_values(spec)

    def plan(self, spec: AttentionSpec, batch: ForwardBatch, into: None = None) -> DensePlan:
        return self._dense.plan(spec, batch)

    def run(self, spec: AttentionSpec, inputs: AttentionInputs, state: LayerState, plan: DensePlan) -> Tensor:
        q, k = rotated(inputs, plan.cos_sin)
        keys, values = self._update(k.transpose(0, 1)[None], inputs.v.transpose(0, 1)[None], state.layer)
        gathered = LayerState(state.layer, {"keys": keys[:, None], "values": values[:, None]})
        return self._dense.attend(spec, q, gathered, plan, inputs.sinks)

    def _update(self, k: Tensor, v: Tensor, layer: int) -> list[Tensor]:
        if self._host_version < (5, 18):
            return list(self.step["cache"].update(k, v, layer, self.step["read_index"], self.step["write_index"]))
        return [x[0].transpose(0, 1) for x in self.step["cache"].update(k, v, layer, dict(self.step))]


class ContinuousModel(nn.Module, ContinuousMixin):
    """`options` are those of `load_model`. The host keeps every token of window layers too."""

    def __init__(self, name: str | os.PathLike[str], **options: Any) -> None:
        super().__init__()
        host_version = Version(transformers.__version__).release[:2]
        if (5, 17) < host_version < (5, 27):
            raise ModelingError(
                f"Continuous batching is served on transformers 5.17, and from 5.27 on, not {transformers.__version__}."
            )
        if "attention" in options:
            raise ModelingError("attention= cannot be chosen here: the model attends over transformers' cache.")
        self._backend = _OverHostCache(host_version)
        self.model = load_model(name, attention=self._backend, **options)
        weight = next(self.model.parameters())
        self.device, self.dtype = weight.device, weight.dtype
        self.config = transformers.PreTrainedConfig(**plain_config(self.model, "transformers' continuous batching"))
        self.config._attn_implementation = "paged|eager"
        self.generation_config = transformers.GenerationConfig(eos_token_id=self.config.eos_token_id)

    def _get_logits_processor(self, generation_config: Any) -> Any:
        """The logits processors that transformers would build for a model of its own."""
        generation_config._eos_token_tensor = None
        builder = transformers.GenerationMixin()
        builder.config = self.config
        return builder._get_logits_processor(generation_config, device=self.device)

    def _supports_logits_to_keep(self) -> bool:
        return True

    def forward(self, input_ids: Tensor, logits_to_keep: Tensor | None = None, **step: Any) -> Any:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ModelingError("This adapter reads lengths on the host. Pass use_cuda_graph=False to the host.")
        # Newer hosts first send one plain sequence, to learn the shapes of the cache.
        whole = torch.tensor([0, input_ids.shape[1]])
        q_starts, k_starts = step.get("cu_seq_lens_q", whole), step.get("cu_seq_lens_k", whole)
        if isinstance(k_starts, dict):
            (k_starts,) = k_starts.values()
        k_starts = k_starts.cpu()[: len(q_starts)]
        slots = torch.arange(int(k_starts[-1]), device=self.device)
        batch = ForwardBatch.from_csr(q_starts, k_starts, slots, [1] * (len(q_starts) - 1), page_size=1)
        if (longest := batch.kv_lens_host.max()) > self.config.max_position_embeddings:
            raise ModelingError(f"{longest} tokens exceed the context of {self.config.max_position_embeddings}.")
        self._backend.step = step
        hidden = self.model(input_ids[0], batch)
        rows = hidden if logits_to_keep is None else hidden[logits_to_keep]
        return SimpleNamespace(logits=self.model.logits(rows)[None])
