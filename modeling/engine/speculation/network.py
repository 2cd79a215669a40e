"""What all drafters that run a network share: their drafts stay on the device, and are drawn with the model's noise."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling.arrays import Array, upload
from modeling.attention import Capture
from modeling.cache.layout import Layout
from modeling.devices import Device
from modeling.engine.runner.cuda_graphs import CudaGraphs
from modeling.engine.sampling.sampler import Sampler, SamplingInputs, SamplingNeeds
from modeling.engine.sleep import kv_cache
from modeling.engine.speculation.speculator import Speculator
from modeling.engine.speculation.verification import LastVerification
from modeling.kernels.reference.logits import summarise
from modeling.kernels.reference.sampling import draw
from modeling.layers import CausalLM
from modeling.layers.dispatch import KernelOp, bind_kernels
from modeling.layers.draft_head import DraftHead
from modeling.speculation import MAX_DRAFTS, Drafter, DraftRequest, Drafts


class Network(NamedTuple):
    """A drafter's model with its storage, and how it may run."""

    model: CausalLM
    device: Device
    layout: Layout
    recurrent: Sequence[Tensor]
    capture: Capture
    context: int
    chunk_tokens: int
    sampler: Sampler
    """The target's, whose settings and noise the drafts are drawn with."""
    verified: LastVerification | None
    """The outcome of the target's last verification, if the network will be asked to draft ahead."""


class NetworkDrafter(Drafter):
    """Draws each draft with the Gumbel noise that the target will use at that position.

    So the closer its distribution is to the target's, the more often both draw the same token, at any temperature.
    """

    summarise = KernelOp(summarise)
    draw = KernelOp(draw)

    def __init__(self, network: Network) -> None:
        self.network, device = network, network.device
        bind_kernels(self, device.kernels)
        self.graphs = CudaGraphs[None](device)
        self._drafts = torch.zeros(network.layout.requests + 1, MAX_DRAFTS, dtype=torch.int32, device=device.torch)
        """By the rows of the network's KV cache."""

    @abstractmethod
    def propose_ahead(self, requests: Sequence[DraftRequest], pending: Array) -> Drafts:
        """Draft after a verification in flight, which gives request i from 1 to `pending[i]` more tokens."""

    def _drafts_of(self, rows: Array, counts: Array) -> Drafts:
        return Drafts(counts, self._drafts[upload(rows, self._drafts.device), : counts.max()])

    def _pick(self, logits: Tensor, sampling: SamplingInputs[Tensor] | None, needs: SamplingNeeds) -> Tensor:
        """The target's id of a token for each row of `logits`."""
        model = self.network.model
        if sampling is None:
            tokens = self.summarise(logits)[0].clamp(min=0)
            return model.target_ids(tokens) if isinstance(model, DraftHead) else tokens
        assert sampling.settings is not None and sampling.keys is not None
        logits = model.target_logits(logits) if isinstance(model, DraftHead) else logits
        return self.draw(logits, sampling.settings, sampling.keys, needs.truncation).clamp(min=0)


class NetworkSpeculator(Speculator):
    """Tells the engine of the network's weights, KV cache and CUDA graphs."""

    def __init__(self, drafter: NetworkDrafter, *settings: Any) -> None:
        super().__init__(drafter, drafter.propose_ahead if drafter.network.verified else None, *settings)
        self._model, self.layout = drafter.network.model, drafter.network.layout
        self.graphs = [drafter.graphs]
        self.scratch = list(kv_cache(self._model, self.layout))

    def weights(self) -> Iterable[Tensor]:
        return self._model.parameters()
