"""Gives the common parts of a transformers model our fused kernels.

transformers copies Llama's RMSNorm, MLP and RoPE into most of its model files. A part is replaced only if its bytecode
is that of Llama's, so whatever a family has changed stays its own code. Only this model's instances are touched.
"""

import math
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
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
from modeling.layers.twins import Twinned

_ROPE = "apply_rotary_pos_emb"
_FUNCTIONS = {type(ACT2FN[theirs]): ours for theirs, ours in (("silu", "silu"), ("gelu_pytorch_tanh", "gelu_tanh"))}
_EXPERT_LAYOUT = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}


def _same_code(function: Any, known: Any) -> bool:
    def outline(own: Any) -> Any:
        code = getattr(own, "__code__", None)
        return code and (code.co_code, code.co_names, code.co_consts[1:], own.__defaults__)  # First is the docstring.

    return outline(known) is not None and outline(function) == outline(known)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


class Fusions(nn.Module):
    """It is a module so that the loader binds its operations to the device's kernels."""

    linear, normalise, gate = Twinned(linear), Twinned(normalise), Twinned(gate_and_norm)
    rotate, mix = Twinned(rotate_by_tables), Twinned(mix_experts)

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
        rope: Any = forward.__globals__.get(_ROPE) if _ROPE in forward.__code__.co_names else None
        if _same_code(rope, llama.apply_rotary_pos_emb) and _same_code(
            rope.__globals__["rotate_half"], llama.rotate_half
        ):
            names = forward.__globals__ | {_ROPE: partial(self._rope, rope)}
            copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
            copy.__kwdefaults__ = forward.__kwdefaults__
            return MethodType(copy, module)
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
