"""Mixture of experts (MoE): the top-k router, the routed experts and the shared ones."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from modeling import checks
from modeling.errors import ModelingError, unknown
from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.experts import Shared, Stacked, mix_experts, mix_with_shared
from modeling.kernels.reference.gate import add_gated
from modeling.kernels.reference.rounding import Rounding
from modeling.kernels.reference.routing import SCORES, Routes, Routing, route
from modeling.layers.dispatch import KernelOp
from modeling.layers.linear import Linear, plain_weights
from modeling.layers.mlp import GatedMLP, activation
from modeling.layers.norm import Norm
from modeling.layers.user_hooks import is_hooked
from modeling.layers.weights import Piece, buffer, parameter

__all__ = ["Experts", "MixtureOfExperts", "Router", "Routes", "Routing"]


def _check(routing: Routing, experts: int) -> None:
    if routing.scoring_func not in SCORES:
        raise unknown("router score", routing.scoring_func, SCORES)
    checks.integer("The number of experts for a token", routing.top_k, least=1)
    checks.integer("The number of expert groups", routing.groups, least=1)
    checks.integer("The number of expert groups for a token", routing.top_groups, least=1)
    checks.positive("The scale of the experts' weights", routing.scale)
    if routing.norm_order is not None:
        checks.positive("The order of the norm of the experts' weights", routing.norm_order)
    size, remainder = divmod(experts, routing.groups)
    if remainder or routing.top_groups > routing.groups or routing.top_k_per_group > size:
        raise ModelingError(f"{experts} experts cannot form {routing.groups} groups to keep {routing.top_groups} of.")
    if routing.top_k > size * routing.top_groups:
        raise ModelingError(f"A token cannot choose {routing.top_k} experts out of {size * routing.top_groups}.")


class Router(nn.Module):
    """Chooses and weights each token's experts. With `correction_bias`, a stored bias sways only the choice.

    With a `dtype`, the weight is held in that and not in the model's.
    """

    route = KernelOp(route)

    def __init__(
        self,
        hidden: int,
        experts: int,
        routing: Routing,
        bias: bool = False,
        correction_bias: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check(routing, experts)
        self.routing = routing
        self.weight = parameter(experts, hidden, dtype=dtype)
        self.bias = parameter(experts) if bias else None
        self.e_score_correction_bias = buffer(experts, dtype=torch.float32) if correction_bias else None
        self.quantiser: nn.Module | None = None
        """Rounds the inputs, where a checkpoint has quantised the router too."""

    def forward(self, x: Tensor, norm: Norm | None = None, ids: Tensor | None = None) -> tuple[Tensor, Routes]:
        """norm(x) and its routes. `ids` [tokens, top_k] are experts chosen in another way, which need only weights."""
        if self.quantiser:
            x = norm(x) if norm else x
            return x, self.route(
                self.quantiser(x), self.weight, self.bias, self.routing, self.e_score_correction_bias, ids
            )[1]
        operands = norm.operands() if norm else None
        return self.route(x, self.weight, self.bias, self.routing, self.e_score_correction_bias, ids, operands)


class Experts(nn.Module):
    """`count` gated MLPs in two stacked weights: [count, gate | up, hidden] and [count, hidden, width].

    A checkpoint may store them so, or expert by expert. The gate is cut off above `limit` and `up` on both sides, and
    then `shift` is added to `up`. Unless `gated`, they are plain MLPs, and the first weight holds only `up`.
    """

    mix = KernelOp(mix_experts)

    def __init__(
        self,
        count: int,
        hidden: int,
        width: int,
        function: str = "silu",
        bias: bool = False,
        limit: float | None = None,
        shift: float = 0.0,
        gated: bool = True,
    ) -> None:
        super().__init__()
        self.count, self.width = count, width
        self.segments = ("gate_proj", "up_proj") if gated else ("up_proj",)
        self.gate_up_proj = parameter(count, len(self.segments) * width, hidden)
        self.down_proj = parameter(count, hidden, width)
        self.gate_up_proj_bias = parameter(count, len(self.segments) * width) if bias else None
        self.down_proj_bias = parameter(count, hidden) if bias else None
        self.activation = activation(function, gated=gated, limit=limit, shift=shift)
        self.roundings: dict[str, Rounding] = {}
        """The rounding of each weight's inputs that the checkpoint declares, by the weight's name."""

    @property
    def has_scales_by_expert(self) -> bool:
        return any(len(rounding.calibrated) > 1 for rounding in self.roundings.values())

    def operands(self) -> tuple[Stacked, Stacked, Activation]:
        gate_up = Stacked(self.gate_up_proj, self.gate_up_proj_bias, self.roundings.get("gate_up_proj"))
        down = Stacked(self.down_proj, self.down_proj_bias, self.roundings.get("down_proj"))
        return gate_up, down, self.activation

    def forward(self, x: Tensor, routes: Routes, residual: Tensor | None = None) -> Tensor:
        return self.mix(x, routes, *self.operands(), residual)

    def pieces(self, path: str) -> Iterator[Piece]:
        for expert in range(self.count):
            for index, name in enumerate(self.segments):
                rows = slice(index * self.width, (index + 1) * self.width)
                yield Piece(f"{path}.{expert}.{name}.weight", "gate_up_proj", (expert, rows))
            yield Piece(f"{path}.{expert}.down_proj.weight", "down_proj", (expert,))

    def extra_repr(self) -> str:
        return f"{self.count} of width {self.width}"


class MixtureOfExperts(nn.Module):
    """The routed experts, plus an MLP that all tokens share. With `gated`, a learned sigmoid weights that MLP."""

    add_gated = KernelOp(add_gated)
    mix_with_shared = KernelOp(mix_with_shared)

    def __init__(self, gate: Router, experts: Experts, shared: nn.Module | None = None, gated: bool = False) -> None:
        super().__init__()
        self.gate, self.experts, self.shared_experts = gate, experts, shared
        self.shared_expert_gate = Linear(gate.weight.shape[1], 1) if gated else None

    def forward(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, ids: Tensor | None = None
    ) -> Tensor:
        """residual + mixture(norm(x)). `residual` is as for `Linear`, and `ids` as for `Router`."""
        x, routes = self.gate(x, norm, ids)
        shared = self._plain_shared() if len(x) == 1 else None
        if shared and (y := self.mix_with_shared(x, routes, *self.experts.operands(), shared, residual)) is not None:
            return y
        if self.shared_experts and self.shared_expert_gate:
            residual = self._add_shared(self.shared_experts(x), self.shared_expert_gate, x, residual)
        elif self.shared_experts:
            residual = self.shared_experts(x, residual=residual)
        return self.routed(x, routes, residual)

    def _plain_shared(self) -> Shared | None:
        """The shared expert, if it is like the routed ones, and nothing stands between this module and either."""
        mlp, experts = self.shared_experts, self.experts
        unchanged = type(self).routed is MixtureOfExperts.routed and type(experts) is Experts
        if not (unchanged and type(mlp) is GatedMLP) or "forward" in vars(experts) or is_hooked(mlp, experts):
            return None
        weights = plain_weights(mlp.gate_up_proj, mlp.down_proj, *filter(None, [self.shared_expert_gate]))
        alike = weights and weights[0].shape == experts.gate_up_proj.shape[1:] and mlp.activation == experts.activation
        return Shared(*weights) if weights and alike else None

    def _add_shared(self, shared: Tensor, gate: Linear, x: Tensor, residual: Tensor | None) -> Tensor:
        if weights := plain_weights(gate):
            return self.add_gated(shared, x, weights[0], residual)
        return shared * gate(x).sigmoid() if residual is None else residual.addcmul(shared, gate(x).sigmoid())

    def routed(self, x: Tensor, routes: Routes, residual: Tensor | None) -> Tensor:
        """residual + the routed experts' part. It must be linear in their outputs, which ranks may sum."""
        return self.experts(x, routes, residual)
