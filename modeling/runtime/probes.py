"""Two ways of looking into a model from outside."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from modeling.errors import ModelingError
from modeling.layers import CausalLM


class WeightWatch:
    """Notices parameters that were written in place or replaced. A write through `.data` leaves no trace."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [module._parameters for module in model.modules() if module._parameters]
        self._addresses, self._versions = self._look()

    def poll(self) -> tuple[bool, bool]:
        """Since the last call: whether any parameter has changed, and whether any has moved."""
        addresses, versions = self._look()
        moved, written = addresses != self._addresses, versions != self._versions
        self._addresses, self._versions = addresses, versions
        return moved or written, moved

    def _look(self) -> tuple[list[int], list[int]]:
        parameters = [p for table in self._tables for p in table.values() if p is not None]
        return [p.data_ptr() for p in parameters], [0 if p.is_inference() else p._version for p in parameters]


def blocks_of(model: CausalLM) -> nn.ModuleList:
    count = getattr(model.config, "num_hidden_layers", None)
    for child in model.children():
        if isinstance(child, nn.ModuleList) and len(child) == count:
            return child
    raise ModelingError(f"output_hidden_states is not implemented for {model.config.model_type} models.")


def with_every_layer(model: CausalLM, forward: Callable[[], Tensor]) -> Tensor:
    """[tokens, layers + 1, hidden]: the input of each block, and then what `forward` returns."""
    states: list[Tensor] = []
    hooks = [b.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0].clone())) for b in blocks_of(model)]
    try:
        final = forward()
    finally:
        for hook in hooks:
            hook.remove()
    if not states or any(state.shape != final.shape for state in states):
        raise ModelingError(f"output_hidden_states is not implemented for {model.config.model_type} models.")
    return torch.stack([*states, final], 1)
