"""Gives the common parts of a transformers model our fused kernels.

transformers copies Llama's RMSNorm, MLP and RoPE into most of its model files. A part is replaced only if its bytecode
is that of Llama's, or for RoPE its result, so whatever a family has changed stays its own code. Only this model's
instances are touched.
"""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.experts import Stacked, mix_experts
from modeling.kernels.reference.linear import linear
from modeling.kernels.reference.mamba2 import gate_and_norm
from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.kernels.reference.rope_tables import rotate_by_tables
from modeling.kernels.reference.routing import Routes
from modeling.layers.dispatch import KernelOp

_ROPE = "apply_rotary_pos_emb"
_FUNCTIONS = {type(ACT2FN[theirs]): ours for theirs, ours in (("silu", "silu"), ("gelu_pytorch_tanh", "gelu_tanh"))}
_EXPERT_LAYOUT = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}


def _outline(function: Any) -> Any:
    """A decorator's bytecode is the same around any function, so what it wraps counts too."""
    if (code := getattr(function, "__code__", None)) is None:
        return None
    inner = _outline(getattr(function, "__wrapped__", None))
    return code.co_code, code.co_names, code.co_consts[1:], function.__defaults__, inner  # First is the docstring.


def _same_code(function: Any, known: Any) -> bool:
    return _outline(known) is not None and _outline(function) == _outline(known)


@cache
def _rotates_as_llama(rope: Callable[..., Any]) -> bool:
    """By its result, since with the package `kernels` installed it is a module that hides its code."""
    with torch.device("cpu"):
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        inputs = draw(1, 4, 3, 128), draw(1, 2, 3, 128), draw(1, 3, 128), draw(1, 3, 128)
        try:
            pairs = zip(rope(*inputs), llama.apply_rotary_pos_emb(*inputs), strict=True)
            return all(torch.equal(found, expected) for found, expected in pairs)
        except (TypeError, ValueError, IndexError, RuntimeError):  # It takes other arguments or shapes.
            return False


def _with_rope(function: Any, rope: Callable[..., Any]) -> FunctionType:
    """A copy of `function`, with any decorators around it, that calls another RoPE."""
    names, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(CellType(_with_rope(inner, rope)) if own.cell_contents is inner else own for own in cells or ())
    else:
        names = names | {_ROPE: rope}
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


class Fusions(nn.Module):
    """It is a module so that the loader binds its operations to the device's kernels."""

    linear, normalise, gate = KernelOp(linear), KernelOp(normalise), KernelOp(gate_and_norm)
    rotate, mix = KernelOp(rotate_by_tables), KernelOp(mix_experts)

    def install(self, network: nn.Module) -> None:
        for module in network.modules():
            if forward := self._forward_for(module):
                module.forward = forward

    def _forward_for(self, module: Any) -> Callable[..., Any] | None:
        forward, function = type(module).forward, _FUNCTIONS.get(type(getattr(module, "act_fn", None)))
        if forward is nn.Linear.forward:
            return partial(self._linear, module)
        if _same_code(forward, llama.LlamaRMSNorm.forward) and module.weight.dim() == 1:
            return partial(self._norm, module)
        if _same_code(forward, llama.LlamaMLP.forward) and function == "silu":
            return partial(self._mlp, module)
        plain_experts = all(getattr(module, key, None) is value for key, value in _EXPERT_LAYOUT.items())
        if plain_experts and function and type(module)._apply_gate is MixtralExperts._apply_gate:
            return partial(self._experts, module, Activation(function, gated=True))
        body = inspect.unwrap(forward)
        if _ROPE in body.__code__.co_names and (rope := body.__globals__.get(_ROPE)) and _rotates_as_llama(rope):
            return MethodType(_with_rope(forward, partial(self._rope, rope)), module)
        return None

    def _linear(self, module: nn.Linear, x: Tensor) -> Tensor:
        if not x.numel():
            return nn.Linear.forward(module, x)
        return self.linear(_rows(x), module.weight, module.bias).view(*x.shape[:-1], -1)

    def _norm(self, module: Any, x: Tensor) -> Tensor:
        if not x.numel() or x.dtype != module.weight.dtype:
            return type(module).forward(module, x)
        return self.normalise(_rows(x), Normalisation(module.weight, module.variance_epsilon)).view(x.shape)

    def _mlp(self, module: Any, x: Tensor) -> Tensor:
        if not x.numel():
            return type(module).forward(module, x)
        gate, up = module.gate_proj(x), module.up_proj(x)
        gated = self.gate(_rows(up), _rows(gate), None, math.gcd(up.shape[-1], 2048), 0.0, True)
        return module.down_proj(gated.view(up.shape))

    def _experts(
        self, module: Any, activation: Activation, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        routes = Routes(top_k_index.int(), top_k_weights.float())
        return self.mix(hidden_states, routes, Stacked(module.gate_up_proj), Stacked(module.down_proj), activation)

    def _rope(self, own: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> Any:
        usual = q.dim() == k.dim() == 4 and cos.shape == (1, *q.shape[2:]) == (1, *k.shape[2:])
        if more or named or not usual or not q.dtype == k.dtype == torch.promote_types(q.dtype, cos.dtype):
            return own(q, k, cos, sin, *more, **named)
        rotated = self.rotate(q[0].transpose(0, 1), k[0].transpose(0, 1), cos[0], sin[0])
        return tuple(x.transpose(0, 1)[None] for x in rotated)
