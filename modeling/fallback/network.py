"""A transformers model with no storage, and its two halves: ids to hidden states, and those to logits."""

import copy
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

_known_output: ContextVar[Any] = ContextVar("output of the body", default=None)


def auto_class(config: Any) -> Any:
    return AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText


def build(config: Any, dtype: torch.dtype, **options: Any) -> Any:
    settings = {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": False}
    with torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config), **settings, **options).eval()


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

    def hidden(self, ids: Tensor, positions: Tensor) -> Tensor:
        inputs = {"input_ids": ids[None].long(), "position_ids": positions[None].long()}
        return self._body(**inputs, use_cache=False, output_hidden_states=False).last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        context = copy_context()  # Unlike a `finally`, leaving a context cannot be interrupted.
        context.run(_known_output.set, self._output(last_hidden_state=hidden[None]))
        ids = hidden.new_zeros((1, len(hidden)), dtype=torch.long)
        return context.run(self.network, input_ids=ids, use_cache=False).logits[0].to(hidden.dtype)


def _skippable(forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any, **keywords: Any) -> Any:
        known = _known_output.get()
        return forward(*arguments, **keywords) if known is None else known

    return run
