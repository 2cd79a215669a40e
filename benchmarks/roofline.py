"""The limit of every benchmark of a whole model: the least time of a call, from its sizes and the GPU's ceilings."""

import math
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.measure import Ceilings
from modeling.attention import EveryToken, LastTokens, StatePart
from modeling.attention.specs.indexed import PooledIndexSpec
from modeling.attention.specs.qsa import QSASpec
from modeling.attention.specs.token_history import TokenHistorySpec
from modeling.attention.specs.variants import SharedKVSpec
from modeling.kernels.reference.packed import PackedWeight
from modeling.layers import CausalLM, Linear, MixtureOfExperts

Counts = NDArray[np.int64]


class Matrix(NamedTuple):
    values: int
    size: int
    """In bytes."""
    speed: int
    """The multiple of the bfloat16 rate at which the tensor cores can multiply this matrix."""
    share: float
    """The part of the matrix that one token uses."""

    @classmethod
    def of(cls, weight: Tensor, share: float = 1.0) -> "Matrix":
        if isinstance(weight, PackedWeight):
            return cls(weight.numel(), weight.packed_bytes, 1 + weight.scheme.rounds_inputs, share)
        return cls(weight.numel(), weight.nbytes, 1, share)


def distinct_tokens(prompts: Sequence[Sequence[int]]) -> Counts:
    """For each prompt, its tokens that follow the longest prefix shared with a prompt before it in sorted order."""
    distinct, previous = np.zeros(len(prompts), np.int64), list[int]()
    for index in sorted(range(len(prompts)), key=lambda index: list(prompts[index])):
        prompt = list(prompts[index])
        distinct[index] = len(prompt) - sum(takewhile(bool, map(eq, previous, prompt)))
        previous = prompt
    return distinct


class Roofline:
    """Each matrix costs the longer of reading it and multiplying by it. Attention's arithmetic is not counted.

    In a decode step each layer reads its KV cache once, also if that is another layer's, and reads and writes its
    recurrent state. An indexer over groups bounds what is read by its budget, and past that its keys are read too.

    All requests are taken to run at once, with their prompts in one step. Tokens are taken to choose
    experts uniformly and independently: where they agree more than that, fewer weights are read, and the limit can be
    passed.
    """

    def __init__(self, model: CausalLM, gpu: Ceilings, cache_itemsize: int = 2) -> None:
        self.gpu, self.head = gpu, Matrix.of(model.lm_head.weight)
        self.layers: list[Matrix] = []
        for module in model.modules():
            if isinstance(module, MixtureOfExperts):
                share = module.gate.routing.top_k / module.experts.count
                self.layers += [Matrix.of(w, share) for w in (module.experts.gate_up_proj, module.experts.down_proj)]
            elif isinstance(module, Linear) and module is not model.lm_head:
                self.layers.append(Matrix.of(module.weight))
        self._cache_itemsize = cache_itemsize
        self.sparse = [spec for spec in model.specs if isinstance(spec, QSASpec | PooledIndexSpec)]
        self.parts = [
            (part.lifetime, self._bytes(part))
            for spec in model.specs
            if not isinstance(spec, QSASpec | PooledIndexSpec | TokenHistorySpec)
            for part in (spec.dense if isinstance(spec, SharedKVSpec) else spec).state()
        ]

    def _bytes(self, part: StatePart) -> int:
        return math.prod(part.shape) * (part.dtype.itemsize if part.dtype else self._cache_itemsize)

    def _matrix_seconds(self, matrices: Sequence[Matrix], tokens: Counts) -> float:
        """The time of `matrices` in steps of `tokens` tokens each."""
        values, size, speed, share = np.array(matrices).T[:, :, None]
        reading = size * (1 - (1 - share) ** tokens) / self.gpu.copy
        return float(np.maximum(reading, 2 * values * share * tokens / (speed * self.gpu.matmul)).sum())

    def decode_seconds(self, lengths: Counts, distinct: Counts, steps: Counts) -> float:
        """For requests of `lengths` tokens, `distinct` of them shared with no other, that take `steps` steps each."""
        step = np.arange(1, steps.max() + 1)
        running = step <= steps[:, None]
        tokens, reads = running.sum(0), 0
        for lifetime, size in self.parts:
            if isinstance(lifetime, EveryToken):
                reads += size * int(((distinct[:, None] + step) * running).sum())
            elif isinstance(lifetime, LastTokens):
                reads += size * int((np.minimum(lengths[:, None] + step, lifetime.count) * running).sum())
            else:
                reads += 2 * size * int(tokens.sum())
        for spec in self.sparse:
            budget, attention = (
                spec.indexer.top_k * spec.ratio,
                spec.dense if isinstance(spec, QSASpec) else spec.latent,
            )
            held, has_choice = distinct[:, None] + step, lengths[:, None] + step > budget
            reads += sum(map(self._bytes, attention.state())) * int((np.minimum(held, budget) * running).sum())
            reads += 2 * spec.indexer.size * int((held // spec.ratio * has_choice * running).sum())
        return self._matrix_seconds([*self.layers, self.head], tokens) + reads / self.gpu.copy

    def prefill_seconds(self, tokens: int, scored: int) -> float:
        """For one step of `tokens` tokens, of which `scored` need logits."""
        return self._matrix_seconds(self.layers, np.array([tokens])) + self._matrix_seconds(
            [self.head], np.array([scored])
        )

    def call_seconds(self, prompts: Sequence[Sequence[int]], new: Sequence[int]) -> float:
        lengths, distinct = np.array([len(prompt) for prompt in prompts]), distinct_tokens(prompts)
        prefill = self.prefill_seconds(int(distinct.sum()), np.count_nonzero(distinct))
        return prefill + self.decode_seconds(lengths, distinct, np.array(new) - 1)
