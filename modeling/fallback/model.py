"""transformers' model code, with its attention calls bound to `RadixAttention`."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from modeling.attention import AttentionInputs, ForwardBatch, RadixAttention
from modeling.errors import ModelingError
from modeling.fallback import handover, network, weights
from modeling.fallback.capture import can_capture
from modeling.fallback.errors import Refusal
from modeling.fallback.fusion import Fusions
from modeling.fallback.interface import RUN, Call, attending, select
from modeling.fallback.probes import probe
from modeling.fallback.vision import AnyVision
from modeling.layers import CausalLM
from modeling.layers.linear import is_plain_linear
from modeling.layers.model import Product, is_classifier
from modeling.layers.weights import FixedParameter

_OF_THE_TEXT_PART = ("hidden_size", "num_hidden_layers", "vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")
_TORCH_TABLES = ("_modules", "_parameters", "_buffers")
"""Shared with the network, so that it sees whatever an adapter swaps in."""


class Model(CausalLM):
    """A transformers network as a `CausalLM`. Its modules keep their names, so checkpoints and adapters fit."""

    implementation = "transformers"
    refused_options = ("deterministic", "tensor_parallel", "expert_parallel")

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        try:
            self._findings = findings = probe(config)
        except Refusal as reason:
            raise ModelingError(f"transformers' code for {config.model_type} cannot run here: {reason}.") from reason
        hf_model = network.build(config, torch.bfloat16)
        select(hf_model, RUN)
        self.weight_rules, names = weights.prepare(hf_model, findings.tower)
        if findings.images:
            self.vision = AnyVision(config, findings.images, findings.tower, names)
            handover.intercept(hf_model.get_decoder())
        self._context = findings.context
        self._halves = network.Halves(hf_model, findings.body, findings.output)
        vars(self).update({table: vars(hf_model)[table] for table in _TORCH_TABLES})
        if is_classifier(config):
            self._modules["lm_head"], self._headless_vocab_size = None, len(hf_model.get_input_embeddings().weight)
        else:
            projection = hf_model.get_output_embeddings()  # BERT's `lm_head` is a module around it.
            self.lm_head.widths = projection.widths = [len(projection.weight)]
        self.fusions = Fusions()
        self.fusions.install(hf_model)
        self._layers = [RadixAttention(spec) for spec in findings.specs]
        for number, (layer, caller) in enumerate(zip(self._layers, findings.callers, strict=True)):
            layer.sinks = None  # The model's code holds them, and passes them with each call.
            hf_model.get_submodule(caller).add_module(f"radix_attention_{number}", layer)
        for key in _OF_THE_TEXT_PART:
            if getattr(config, key, None) is None:
                setattr(config, key, getattr(config.get_text_config(), key, None))

    def fill_buffers(self, device: torch.device, dtype: torch.dtype) -> None:
        filled = network.with_buffers(self.config, dtype)
        for name, module, attribute in network.computed_buffers(self._halves.network):
            setattr(module, attribute, filled.get_buffer(name).to(device))
        for module in self._halves.network.modules():
            if hasattr(getattr(module, "config", None), "dtype"):
                module.config.dtype = dtype

    def forward(self, input_ids: Tensor, batch: ForwardBatch) -> Tensor:
        layers, dtype = iter(self._layers), self._halves.network.config.dtype

        def attend(call: Call) -> Tensor:
            inputs = AttentionInputs(call.q.to(dtype), call.k.to(dtype), call.v.to(dtype), call.keywords.get("s_aux"))
            return next(layers).run(inputs, batch).to(call.v.dtype)

        images = batch.images
        positions = batch.positions if images.rope_positions is None else images.rope_positions
        hidden = partial(self._halves.hidden, input_ids, positions)
        with attending(attend):
            if images.features is None:
                return hidden()
            assert isinstance(self.vision, AnyVision) and self.vision.handover
            return self.vision.handover.run(images.features, hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._halves.logits(hidden)

    def product_of(self, path: str, module: nn.Module) -> Product | None:
        if is_plain_linear(module) and not isinstance(module.weight, FixedParameter):
            return "head" if path == "score" or module is self._halves.network.get_output_embeddings() else "linear"
        return "experts" if module in self.fusions.experts else None

    @cached_property
    def capturable(self) -> bool:  # type: ignore[override]
        return can_capture(self.config, self._findings, self._halves.network.config.dtype)

    @property
    def lm_head(self) -> Any:  # type: ignore[override]
        return self._modules.get("lm_head", self._halves.network.get_output_embeddings())

    @property
    def context_length(self) -> int:
        return self._context
