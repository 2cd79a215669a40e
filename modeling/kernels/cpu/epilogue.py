"""What follows a product in the same kernel: bias, activation and residual."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from modeling.kernels.cpu.compiler import Address, Float, Int
from modeling.kernels.cpu.language import Pointer, Value, Variable, fma, maximum, minimum, when
from modeling.kernels.cpu.vectors import normal_cdf, sigmoid
from modeling.kernels.reference.activation import Activation

_IDENTITY, _SIGMOID, _GELU, _RELU, _RELU2 = range(5)
_TANH_FACTOR = 2 * math.sqrt(2 / math.pi)
_FUNCTIONS = {
    "silu": (_SIGMOID, 1.0, 0.0),
    "quick_gelu": (_SIGMOID, 1.702, 0.0),
    "gelu_tanh": (_SIGMOID, _TANH_FACTOR, 0.044715 * _TANH_FACTOR),
    "gelu": (_GELU, 0.0, 0.0),
    "relu": (_RELU, 0.0, 0.0),
    "relu2": (_RELU2, 0.0, 0.0),
}


class ActivationArguments(NamedTuple):
    """An `Activation`. Three of the functions are x * sigmoid(linear * x + cubic * x ** 3)."""

    function: Int
    linear: Float
    cubic: Float
    segments: Int
    """2 if it is gated, and otherwise 1."""
    limit: Float
    shift: Float


@functools.cache
def activation_arguments(activation: Activation | None) -> tuple[Any, ...]:
    if activation is None:
        return _IDENTITY, 0.0, 0.0, 1, math.inf, 0.0
    limit = activation.limit if activation.gated and activation.limit is not None else math.inf
    return *_FUNCTIONS[activation.function], 1 + activation.gated, limit, activation.shift


class Epilogue(NamedTuple):
    """`out` and `residual` are [tokens, width]. `bias` has a value for each row of the weight."""

    out: Address
    width: Int
    bias: Address
    residual: Address
    activation: ActivationArguments


def finish(epilogue: Epilogue, dtype: torch.dtype, token: Value, column: Value, sums: Sequence[Pointer]) -> None:
    """Write 16 outputs of a token, or as many as are left. `sums` are those of the gate and of `up`, if it is gated."""
    activation, count = epilogue.activation, epilogue.width - column

    def with_bias(segment: int) -> Variable:
        vector = Variable(sums[segment].load())
        with when(epilogue.bias != 0):
            vector += Pointer(epilogue.bias, dtype).load(epilogue.width * segment + column, count)
        return vector

    y = Variable(minimum(with_bias(0), activation.limit))
    with when(activation.function == _SIGMOID):
        y.set(y * sigmoid(y * fma(y * activation.cubic, y, activation.linear)))
    with when(activation.function == _GELU):
        y.set(y * normal_cdf(y))
    with when(activation.function >= _RELU):
        y.set(maximum(y, 0.0))
    with when(activation.function == _RELU2):
        y.set(y * y)
    with when(activation.segments == 2):
        y.set(y * (minimum(maximum(with_bias(1), -activation.limit), activation.limit) + activation.shift))
    place = token * epilogue.width + column
    with when(epilogue.residual != 0):
        y += Pointer(epilogue.residual, dtype).load(place, count)
    Pointer(epilogue.out, dtype).store(place, y, count)
