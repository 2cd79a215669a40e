"""A transformers model with no storage, and its two halves: ids to hidden states, and those to logits."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from modeling.layers.model import is_classifier

_positions: ContextVar[Tensor | None] = ContextVar("positions of the step", default=None)
_known_output: ContextVar[Any] = ContextVar("output of the body", default=None)


def auto_class(config: Any) -> Any:
    """Where a type has a class for its text alone and another with images, `architectures` tells which was saved."""
    with_images = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    if with_images and (
        with_images in (config.architectures or ()) or config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    ):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def model_class(config: Any) -> Any:
    return AutoModelForSequenceClassification if is_classifier(config) else auto_class(config)


def build(config: Any, dtype: torch.dtype, **options: Any) -> Any:
    settings = {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": False}
    with torch.device("meta"):
        return model_class(config).from_config(copy.deepcopy(config), **settings, **options).eval()


def computed_buffers(network: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The buffers that no checkpoint stores, such as RoPE frequencies: their full names, modules and attributes."""
    for path, module in network.named_modules():
        for name in module._non_persistent_buffers_set:
            if getattr(module, name, None) is not None:
                yield f"{path}.{name}".lstrip("."), module, name


def with_buffers(config: Any, dtype: torch.dtype, **options: Any) -> Any:
    """The network with its computed buffers on the CPU, filled as `from_pretrained` fills them."""
    network = build(config, dtype, **options)
    for _, module, name in computed_buffers(network):
        setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
    with torch.device("cpu"), torch.random.fork_rng([]):
        network.initialize_weights()
    return network


class Halves:
    """A network cut at its last hidden state. Logits come from its forward pass with the body skipped, caps and all."""

    def __init__(self, network: Any, body: str, output: type) -> None:
        self.network, self._body, self._output = network, network.get_submodule(body), output
        self._body.forward = _skippable(self._body.forward)
        if "position_ids" not in inspect.signature(self._body.forward).parameters:
            for table in filter(_embeds_positions, self._body.modules()):
                table.forward = _at_our_positions(table.forward)

    def hidden(self, ids: Tensor, positions: Tensor) -> Tensor:
        """`positions` are [tokens], or [3, tokens] for M-RoPE."""
        inputs = {"input_ids": ids[None].long(), "position_ids": positions.unsqueeze(-2).long()}
        context = copy_context()
        context.run(_positions.set, positions.long())
        return context.run(self._body, **inputs, use_cache=False, output_hidden_states=False).last_hidden_state[0]

    def last_hidden_state(self, **inputs: Any) -> Tensor:
        """What the body returns when the whole network is called with `inputs`."""
        outputs: list[Any] = []
        with self._body.register_forward_hook(lambda _, __, output: outputs.append(output)):
            self.network(**inputs, use_cache=False)
        return outputs[-1].last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        if is_classifier(self.network.config):
            return self.network.score(hidden)
        context = copy_context()  # Unlike a `finally`, leaving a context cannot be interrupted.
        context.run(_known_output.set, self._output(last_hidden_state=hidden[None]))
        ids = hidden.new_zeros((1, len(hidden)), dtype=torch.long)
        return context.run(self.network, input_ids=ids, use_cache=False).logits[0].to(hidden.dtype)


def _embeds_positions(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and "position_ids" in inspect.signature(module.forward).parameters


def _at_our_positions(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """BART's decoder and its relatives count positions by themselves, and look them up in one table."""

    def run(*arguments: Any, **keywords: Any) -> Tensor:
        positions = _positions.get()
        return forward(*arguments, **keywords | ({} if positions is None else {"position_ids": positions}))

    return run


def _skippable(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def run(*arguments: Any, **keywords: Any) -> Any:
        known = _known_output.get()
        return forward(*arguments, **keywords) if known is None else known

    return run
