"""Expert parallelism. Each rank routes the tokens of its requests, and runs its experts on the tokens of all ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from modeling.attention import ForwardBatch
from modeling.errors import ModelingError
from modeling.kernels.reference.routing import Routes
from modeling.layers import CausalLM, Experts
from modeling.parallel.process_group import Ranks
from modeling.parallel.shards import shard_parameter


class _RunningStep:
    """The token counts of the running forward pass. The experts need them, and a model hands its MLPs no batch."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.static = ranks, False
        self.counts: tuple[int, ...] = ()

    def begin(self, model: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        batch: ForwardBatch = named["batch"] if "batch" in named else arguments[1]
        counts, ranks = batch.dp_token_counts, self.ranks
        if len(counts) != ranks.size or counts[ranks.rank] != len(batch.positions):
            raise ModelingError(
                f"dp_token_counts is {counts}, but rank {ranks.rank} of {ranks.size} has {len(batch.positions)} tokens."
            )
        self.counts, self.static = counts, batch.static


@dataclass
class _ExpertDispatch:
    """The `forward` of an `Experts` that holds only the `local` ones: all-to-all, the experts, and all-to-all back."""

    part: Callable[[Tensor, Routes], Tensor]
    local: range
    running: _RunningStep

    def __call__(self, x: Tensor, routes: Routes, residual: Tensor | None = None) -> Tensor:
        ranks, counts = self.running.ranks, self.running.counts
        sent = [len(x)] * ranks.size
        fields = (x, routes.ids.int(), routes.weights)
        packed = [field.contiguous().view(torch.uint8) for field in fields]
        gathered = ranks.all_to_all(torch.cat(packed, 1).repeat(ranks.size, 1), sent, counts)
        columns = gathered.split([field.shape[1] for field in packed], 1)
        tokens, ids, weights = (
            column.clone(memory_format=torch.contiguous_format).flatten().view(field.dtype).view(len(column), -1)
            for column, field in zip(columns, fields, strict=True)
        )
        outputs = ranks.all_to_all(self._mix(tokens, ids - self.local.start, weights), counts, sent)
        y = outputs.unflatten(0, (ranks.size, -1)).sum(0)
        return y if residual is None else y.add_(residual)

    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        here = (ids >= 0) & (ids < len(self.local))
        if self.running.static:  # No shape may depend on the routes, so other ranks' pairs get expert 0 and no weight.
            return self.part(x, Routes(ids * here, weights * here))
        tokens, choices = here.nonzero().unbind(1)
        total = torch.zeros_like(x, dtype=torch.float32)
        if len(tokens):
            pairs = Routes(ids[tokens, choices, None], weights[tokens, choices, None])
            total.index_add_(0, tokens, self.part(x[tokens], pairs).float())
        return total.to(x.dtype)


def is_expert_parallel(module: nn.Module) -> bool:
    return isinstance(module.forward, _ExpertDispatch)


def apply_expert_parallel(model: CausalLM, ranks: Ranks) -> list[str]:
    """Keep this rank's experts of each MoE layer. Returns lines for `explain`."""
    running = _RunningStep(ranks)
    descriptions = dict[str, None]()
    for path, module in model.named_modules():
        if not isinstance(module, Experts):
            continue
        count, remainder = divmod(module.count, ranks.size)
        if remainder:
            raise ModelingError(f"expert_parallel={ranks.size} does not divide the {module.count} experts of {path}.")
        local = range(ranks.rank * count, (ranks.rank + 1) * count)
        for name, _ in list(module.named_parameters()):
            shard_parameter(module, name, ranks, 0, local)
        module.forward = _ExpertDispatch(module.forward, local, running)  # type: ignore[method-assign]
        descriptions[f"experts {local.start} to {local.stop - 1} of {module.count}"] = None
    if not descriptions:
        raise ModelingError(
            f"expert_parallel needs experts, and this {model.config.model_type} model has none. "
            "Use tensor_parallel or data_parallel."
        )
    model.register_forward_pre_hook(running.begin, with_kwargs=True)
    return list(descriptions)
