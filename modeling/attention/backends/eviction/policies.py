"""Eviction policies. Each scores the N tokens that a KV head holds, oldest first, and the highest scores are kept.

A policy returns [B, KV heads, N], and gets those of these tensors that it names. B counts layers and requests together.

    keys, values  [B, KV heads, N, size], keys after RoPE
    positions     [B, KV heads, N], in the request
    queries       [B, KV heads, group, window, size]: those of the newest `window` tokens, after RoPE
    attention     [B, KV heads, group, window, N]: their float32 attention weights

Its other parameters are its options. One that names `queries` or `attention` has the option `window`.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling import checks
from modeling.errors import ModelingError, unknown
from modeling.plugins import FunctionRegistry, imported

PolicyFunction: TypeAlias = Callable[..., Tensor]
TENSORS = ("keys", "values", "positions", "queries", "attention")


def streaming(positions: Tensor, sink_tokens: int = 4) -> Tensor:
    """StreamingLLM: the first few tokens, and the newest."""
    return positions.double().masked_fill(positions < checks.integer("sink_tokens", sink_tokens, least=0), torch.inf)


def snapkv(attention: Tensor, window: int = 64, kernel_size: int = 5) -> Tensor:
    """SnapKV: the newest tokens, and those that they attend to most, smoothed over neighbours."""
    if checks.integer("kernel_size", kernel_size, least=1) % 2 == 0:
        raise ModelingError(f"kernel_size must be odd, not {kernel_size}.")
    smoothed = F.avg_pool1d(attention.mean((2, 3))[..., :-window], kernel_size, 1, kernel_size // 2)
    return F.pad(smoothed, (0, window), value=torch.inf)


def tova(attention: Tensor, window: int = 1) -> Tensor:
    """TOVA: the tokens that the newest one attends to most, over all heads of the layer."""
    scores = F.pad(attention.mean((1, 2, 3))[..., :-window], (0, window), value=torch.inf)
    return scores[:, None].expand(-1, attention.shape[1], -1)


def knorm(keys: Tensor) -> Tensor:
    """The keys with the smallest L2 norm."""
    return -torch.linalg.vector_norm(keys, dim=-1, dtype=torch.float32)


def keydiff(keys: Tensor) -> Tensor:
    """KeyDiff: the keys that point furthest from the mean direction."""
    directions = F.normalize(keys.float(), dim=-1)
    return -(directions @ directions.mean(2)[..., None])[..., 0]


policies = FunctionRegistry(
    "eviction policy", "eviction policies", {p.__name__: p for p in (streaming, snapkv, tova, knorm, keydiff)}
)


class Policy:
    """A policy's function with its options, and what it needs."""

    def __init__(self, policy: object, options: object, budget: int) -> None:
        is_name = isinstance(policy, str) and ":" not in policy
        self._function = policies[str(policy)] if is_name else imported(policy, "The eviction policy")
        if not callable(self._function):
            raise ModelingError(f"policy must be a name or a function, not {policy!r}.")
        if not isinstance(options, Mapping):
            raise ModelingError(f"policy_options must be a dict, not {options!r}.")
        self.name = policy if isinstance(policy, str) else getattr(policy, "__name__", type(policy).__name__)
        parameters = inspect.signature(self._function).parameters
        self.tensors = [name for name in TENSORS if name in parameters]
        if not self.tensors:
            raise ModelingError(f"The policy {self.name} must name at least one of {', '.join(TENSORS)}.")
        for name in options.keys() - (known := parameters.keys() - set(TENSORS)):
            raise unknown(f"option of the policy {self.name}", name, known)
        self._options: dict[str, Any] = dict(options)
        self.window = 0
        """How many of the newest queries it needs."""
        if {"queries", "attention"} & set(self.tensors):
            self.window = self._options["window"] = self._window(parameters.get("window"), budget)

    def _window(self, parameter: inspect.Parameter | None, budget: int) -> int:
        if parameter is None or self._options.get("window", parameter.default) is parameter.empty:
            raise ModelingError(
                f"The policy {self.name} needs a parameter such as window=32: the queries that it reads."
            )
        window = checks.integer("window", self._options.get("window", parameter.default), least=1)
        if window >= budget and "window" in self._options:
            raise ModelingError(f"The policy's window of {window} tokens must be less than the budget of {budget}.")
        return window if window < budget else max(budget // 2, 1)

    def __call__(self, tensors: Mapping[str, Tensor], shape: tuple[int, int, int]) -> Tensor:
        scores = self._function(**{name: tensors[name] for name in self.tensors}, **self._options)
        if not isinstance(scores, Tensor) or scores.shape != shape:
            found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ModelingError(
                f"The policy {self.name} must return a score for each token, {list(shape)}, not {found}."
            )
        return scores
