"""Replaces the common parts of a transformers model by fused kernels.

transformers copies Llama's RMSNorm, MLP and RoPE into most of its model files. A part is replaced only if it gives the
same bits as Llama's on trial inputs, so whatever a family has changed keeps running its code. Only this model's
instances are touched.
"""

import copy
import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.experts import Stacked, mix_experts
from modeling.kernels.reference.linear import linear, rounded_linear
from modeling.kernels.reference.mamba2 import gate_and_norm
from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.kernels.reference.rope_tables import rotate_by_tables
from modeling.kernels.reference.routing import Routes
from modeling.layers.dispatch import KernelOp
from modeling.layers.linear import Linear, is_plain_linear
from modeling.layers.user_hooks import is_hooked

_ROPE = "apply_rotary_pos_emb"
_FUNCTIONS = {type(ACT2FN["silu"]): "silu", type(ACT2FN["gelu_pytorch_tanh"]): "gelu_tanh"}
_EXPERT_LAYOUT = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}
_STACKS = ("gate_up_proj", "down_proj")
_PROJECTIONS = {"gate_proj": torch.neg, "up_proj": lambda x: x.flip(-1), "down_proj": lambda x: x.roll(1, -1)}


def _trial_values() -> Callable[..., Tensor]:
    return partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _mixes_as_mixtral(module: Any) -> bool:
    """Whether `module` gives the same bits as Mixtral's stack of experts. A copy with four small experts runs."""
    layout = all(getattr(module, key, None) is value for key, value in _EXPERT_LAYOUT.items())
    if not layout or {*module._modules, *module._parameters, *module._buffers} - {"act_fn"} != {*_STACKS}:
        return False
    trial, draw = copy.copy(module), _trial_values()
    trial.num_experts, trial._parameters = 4, dict(zip(_STACKS, (draw(4, 16, 8), draw(4, 8, 8)), strict=True))
    with torch.device("cpu"):
        inputs = draw(9, 8) * torch.logspace(-4, 4, 9)[:, None], draw(9, 4).topk(2).indices, draw(9, 2)
        try:
            actual, expected = (inspect.unwrap(kind.forward)(trial, *inputs) for kind in (type(module), MixtralExperts))
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError):  # It takes something else.
            return False
    return type(module)._apply_gate is MixtralExperts._apply_gate and torch.equal(actual, expected)


def _computes_as(reference: type[nn.Module], module: nn.Module, width: int) -> bool:
    """Whether `module` gives the bits of `reference.forward`, on tokens large enough to show a clamp and on tiny ones.

    A copy of the module runs, with a random weight and with cheap stand-ins for its linear layers.
    """
    trial: Any = copy.copy(module)
    trial._modules = {name: _PROJECTIONS.get(name, child) for name, child in module._modules.items()}
    draw = _trial_values()
    for dtype in (torch.float32, torch.bfloat16):
        trial._parameters = {name: draw(width).to(dtype) for name in module._parameters}
        x = (draw(1, 9, width) * torch.logspace(-4, 4, 9, device="cpu")[:, None]).to(dtype)
        try:
            actual, expected = type(module).forward(trial, x), reference.forward(trial, x)
            if actual.dtype != dtype or not torch.equal(actual, expected):
                return False
        except (TypeError, ValueError, AttributeError, RuntimeError):  # It takes or returns something else.
            return False
    return True


@cache
def _rotates_as_llama(rope: Callable[..., Any]) -> bool:
    """Whether `rope` gives the same bits as Llama's RoPE function."""
    with torch.device("cpu"):
        draw = _trial_values()
        inputs = draw(1, 4, 3, 128), draw(1, 2, 3, 128), draw(1, 3, 128), draw(1, 3, 128)
        try:
            pairs = zip(rope(*inputs), llama.apply_rotary_pos_emb(*inputs), strict=True)
            return all(torch.equal(actual, expected) for actual, expected in pairs)
        except (TypeError, ValueError, IndexError, RuntimeError):  # It takes other arguments or shapes.
            return False


def _with_rope(function: Any, rope: Callable[..., Any]) -> FunctionType:
    """A copy of `function`, with any decorators around it, that calls another RoPE."""
    names, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(CellType(_with_rope(inner, rope)) if c.cell_contents is inner else c for c in cells or ())
    else:
        names = names | {_ROPE: rope}
    changed = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    changed.__kwdefaults__ = function.__kwdefaults__
    return changed


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


class Fusions(nn.Module):
    """The fused operations. This is a module so that the loader binds them to the device's kernels."""

    linear, normalise, gate = KernelOp(linear), KernelOp(normalise), KernelOp(gate_and_norm)
    rounded_linear = KernelOp(rounded_linear)
    rotate, mix = KernelOp(rotate_by_tables), KernelOp(mix_experts)

    def __init__(self) -> None:
        super().__init__()
        self.experts = set[nn.Module]()
        """The stacks of experts that run on our kernel."""

    def install(self, network: nn.Module) -> None:
        for module in network.modules():
            if forward := self._forward_for(module):
                module.forward = forward

    def _forward_for(self, module: Any) -> Callable[..., Any] | None:
        forward = type(module).forward
        function = _FUNCTIONS.get(type(getattr(module, "act_fn", None)))
        if is_plain_linear(module):
            module.roundings = ()
            return partial(self._linear, module)
        if len(inspect.signature(forward).parameters) == 2 and not list(module.buffers(recurse=False)):
            parts = {*module._modules, *module._parameters}
            norm_like = parts == {"weight"} and module.weight is not None and module.weight.dim() == 1
            if norm_like and _computes_as(llama.LlamaRMSNorm, module, len(module.weight)):
                return partial(self._norm, module)
            if parts == {*_PROJECTIONS, "act_fn"} and function == "silu" and _computes_as(llama.LlamaMLP, module, 64):
                return partial(self._mlp, module)
        if function and _mixes_as_mixtral(module):
            module.roundings = {}
            self.experts.add(module)
            return partial(self._experts, module, Activation(function, gated=True))
        body = inspect.unwrap(forward)
        if _ROPE in body.__code__.co_names and (rope := body.__globals__.get(_ROPE)) and _rotates_as_llama(rope):
            return MethodType(_with_rope(forward, partial(self._rope, rope)), module)
        return None

    def _linear(self, module: Any, x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], module.out_features)
        if module.roundings:
            layer: Any = SimpleNamespace(linear=self.linear, rounded_linear=self.rounded_linear, **module._parameters)
            layer.roundings = module.roundings
            y = Linear.forward(layer, _rows(x))
        else:
            y = self.linear(_rows(x), module.weight, module.bias)
        return y.view(*x.shape[:-1], -1)

    def _norm(self, module: Any, x: Tensor) -> Tensor:
        if not x.numel() or x.dtype != module.weight.dtype:
            return type(module).forward(module, x)
        return self.normalise(_rows(x), Normalisation(module.weight, module.variance_epsilon)).view(x.shape)

    def _mlp(self, module: Any, x: Tensor) -> Tensor:
        if not x.numel() or is_hooked(module):
            return type(module).forward(module, x)
        gate, up = module.gate_proj(x), module.up_proj(x)
        gated = self.gate(_rows(up), _rows(gate), None, math.gcd(up.shape[-1], 2048), 0.0, True)
        return module.down_proj(gated.view(up.shape))

    def _experts(
        self, module: Any, activation: Activation, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        routes = Routes(top_k_index.int(), top_k_weights.float())
        gate_up, down = (Stacked(getattr(module, name), None, module.roundings.get(name)) for name in _STACKS)
        return self.mix(hidden_states, routes, gate_up, down, activation)

    def _rope(self, original: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        usual = q.dim() == k.dim() == 4 and cos.shape == (1, *q.shape[2:]) == (1, *k.shape[2:])
        if args or kwargs or not usual or not q.dtype == k.dtype == torch.promote_types(q.dtype, cos.dtype):
            return original(q, k, cos, sin, *args, **kwargs)
        rotated = self.rotate(q[0].transpose(0, 1), k[0].transpose(0, 1), cos[0], sin[0])
        return tuple(x.transpose(0, 1)[None] for x in rotated)
