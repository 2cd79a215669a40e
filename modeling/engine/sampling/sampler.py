"""Samples tokens and verifies drafts on the device, without waiting for it."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, upload
from modeling.engine.request import Request
from modeling.kernels.reference.logits import summarise
from modeling.kernels.reference.sampling import SETTINGS, apply_bitmask, draw, penalise, warp
from modeling.layers.dispatch import KernelOp
from modeling.options.sampling import GREEDY, PENALTIES, TRUNCATION, SamplingParams

T = TypeVar("T", Array, Tensor)
_ANY_TOKEN = 1 << 24


class SamplingNeeds(NamedTuple):
    """The work beyond an argmax. A step needs the most that any of its requests does, and has a CUDA graph for that."""

    noise: bool = False
    truncation: bool = False
    penalties: bool = False
    logprobs: bool = False
    processed_logprobs: bool = False
    top_logprobs: int = 0
    banned_eos: int = 0
    """How many EOS ids a request with `min_new_tokens` has."""

    @classmethod
    def of(cls, params: SamplingParams) -> "SamplingNeeds":
        def any_set(names: tuple[str, ...]) -> bool:
            return any(getattr(params, name) != getattr(GREEDY, name) for name in names)

        noise, processed = params.temperature > 0, params.logprobs_mode == "processed"
        truncation = noise and any_set(TRUNCATION)
        return cls(noise, truncation, any_set(PENALTIES), params.logprobs, processed, params.top_logprobs)


_PROCESSED, _BANNED_EOS = map(SamplingNeeds._fields.index, ("processed_logprobs", "banned_eos"))


class SamplingInputs(NamedTuple, Generic[T]):
    """The sampler's inputs, for R requests with k rows of logits each. What no request needs is None."""

    rows: T
    """[R]"""
    settings: T | None
    """[R * k, SETTINGS]"""
    keys: T | None
    """[R * k, 2]: the seed of each draw."""
    penalties: T | None
    """[R * k, 3]"""
    processed: T | None
    """[R * k, 1]: 1 where logprobs are those of the processed distribution."""
    eos: T | None = None
    """[R * k, banned_eos]"""
    eos_bias: T | None = None
    """[R * k, 1]: minus infinity where the output is still too short to end, and otherwise 0."""

    def map(self: Any, change: Callable[[Tensor], Tensor]) -> "SamplingInputs[Tensor]":
        """With `change` applied to the fields that have an entry for each row of logits."""
        return SamplingInputs(self.rows, *(None if values is None else change(values) for values in self[1:]))


class SamplerOutput(NamedTuple):
    """A `StepOutput` that is still on the device, and may end with padding."""

    tokens: Tensor
    accepted: Tensor | None = None
    """None without drafts."""
    logprobs: Tensor | None = None
    top_tokens: Tensor | None = None
    top_logprobs: Tensor | None = None


def fresh_seeds(count: int) -> list[int]:
    """Seeds from torch's generator, so that `torch.manual_seed` repeats a run."""
    return torch.randint(2**62, (count,), device="cpu").tolist()


def _mix_bits(x: Array) -> Array:
    """The SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _encode(params: SamplingParams) -> Array:
    values = {name: getattr(params, name) for name in (*SETTINGS, *PENALTIES)}
    values["top_k"] = min(params.top_k or _ANY_TOKEN, _ANY_TOKEN)
    return np.array(list(values.values()), np.float32)


class Sampler:
    """Holds each row's parameters. A draw depends only on the request's seed, the position and the logits.

    So drafts need no rejection sampling: every position is sampled as it would be alone, and tokens count up to the
    first that differs from its draft.
    """

    summarise = KernelOp(summarise)
    draw = KernelOp(draw)
    warp = KernelOp(warp)
    penalise = KernelOp(penalise)
    apply_bitmask = KernelOp(apply_bitmask)

    def __init__(self, rows: int, vocabulary: int, device: torch.device, minimum: SamplingNeeds | None = None) -> None:
        """Every step does at least the work `minimum`. Where that costs nothing, it saves CUDA graphs."""
        self._vocabulary = vocabulary
        self._device = device
        self._minimum = np.array(minimum or SamplingNeeds(), np.int32)
        self._needs = np.zeros((rows + 1, len(SamplingNeeds._fields)), np.int32)
        self._seeds = np.zeros(rows + 1, np.uint64)
        self._settings = np.tile(_encode(GREEDY), (rows + 1, 1))
        self._encoded = GREEDY, SamplingNeeds(), _encode(GREEDY)
        """Of the last request admitted. Those of one call share their parameters."""
        self._eos = np.zeros((rows + 1, 0), np.int64)
        self._first_eos_positions = np.zeros(rows + 1, np.int64)
        # For each row and token: twice its count in the output, plus one if it is in the prompt. Made at first need.
        self._history: Tensor | None = None
        # The distinct prompt tokens and the output of rows that `_history` does not have yet.
        self._admitted: dict[int, tuple[Array, Array]] = {}

    def grow_vocabulary(self, vocabulary: int) -> bool:
        """Make room for an adapter's larger vocabulary. Returns whether CUDA graphs and running rows are stale."""
        if vocabulary <= self._vocabulary:
            return False
        stale, self._vocabulary = self._history is not None, vocabulary
        self.release()
        return stale

    def release(self) -> None:
        self._history = None
        self._admitted.clear()

    def admit(self, row: int, request: Request) -> None:
        if not request.max_new_tokens:
            return
        if request.sampling is not self._encoded[0]:
            self._encoded = request.sampling, SamplingNeeds.of(request.sampling), _encode(request.sampling)
        _, needs, self._settings[row] = self._encoded
        self._needs[row], self._seeds[row] = needs, request.seed % 2**64
        self._first_eos_positions[row] = 0
        if request.min_new_tokens and len(request.eos):
            self._ban_eos(row, request)
        if needs.penalties:
            if self._history is None:
                self._history = torch.zeros(len(self._needs), self._vocabulary, dtype=torch.int32, device=self._device)
            prompt = request.tokens[: request.prompt_length]  # An image's placeholder may have no logit.
            self._admitted[row] = np.unique(prompt[prompt < self._vocabulary]), np.array(request.output, np.int64)

    def _ban_eos(self, row: int, request: Request) -> None:
        """A row with fewer ids than others repeats them."""
        if (short := len(request.eos) - self._eos.shape[1]) > 0:
            self._eos = np.pad(self._eos, ((0, 0), (0, short)), "edge" if self._eos.size else "constant")
        self._eos[row] = np.resize(request.eos, self._eos.shape[1])
        self._needs[row, _BANNED_EOS] = len(request.eos)
        self._first_eos_positions[row] = request.prompt_length + request.min_new_tokens

    def _write_histories(self) -> None:
        """Write the histories of all newly admitted requests in one transfer, which holds only the tokens they have."""
        assert self._history is not None
        parts = [
            np.stack([row * self._vocabulary + tokens.astype(np.int64), np.full(len(tokens), weight)])
            for row, prompt_and_output in self._admitted.items()
            for weight, tokens in enumerate(prompt_and_output, 1)
        ]
        flat_indices, weights = upload(np.concatenate(parts, 1), self._device)
        self._history.index_fill_(0, upload(np.array(list(self._admitted)), self._device), 0)
        self._history.view(-1).index_add_(0, flat_indices, weights.int())
        self._admitted.clear()

    def needs(self, rows: Array) -> SamplingNeeds:
        return SamplingNeeds(*np.maximum(self._needs[rows].max(0), self._minimum).tolist())

    def draft_needs(self, rows: Array) -> SamplingNeeds:
        """What a drafter repeats of these rows' sampling. Leaving out penalties and masks only loses drafts."""
        needs = SamplingNeeds(*self._needs[rows].max(0).tolist())
        return SamplingNeeds(needs.noise, needs.truncation)

    def inputs(self, rows: Array, positions: Array, needs: SamplingNeeds) -> SamplingInputs[Array]:
        """`positions` [R * k] are those of the tokens to be sampled."""
        if self._admitted:
            self._write_histories()
        if not (needs.noise or needs.penalties or needs.processed_logprobs or needs.banned_eos):
            return SamplingInputs(rows, None, None, None, None)
        logit_rows = rows.repeat(len(positions) // len(rows))
        settings, keys = self._settings[logit_rows], None
        if needs.noise:
            seeds = self._seeds[logit_rows]
            if np.count_nonzero(settings[:, 0]):  # Rows of temperature 0 take any key.
                seeds = _mix_bits(_mix_bits(seeds) + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
            keys = seeds.view(np.int32).reshape(-1, 2)
        eos = eos_bias = None
        if needs.banned_eos:
            too_short = positions < self._first_eos_positions[logit_rows]
            eos = self._eos[logit_rows, : needs.banned_eos] * too_short[:, None]
            eos_bias = np.where(too_short, -np.inf, 0).astype(np.float32)[:, None]
        return SamplingInputs(
            rows,
            settings[:, : len(SETTINGS)] if needs.noise else None,
            keys,
            settings[:, len(SETTINGS) :] if needs.penalties else None,
            self._needs[logit_rows, _PROCESSED, None] if needs.processed_logprobs else None,
            eos,
            eos_bias,
        )

    def warper(self, params: SamplingParams, rows: int) -> Callable[[Tensor], Tensor]:
        """The function that divides so many rows of scores by the temperature, and bans what truncation drops."""
        settings = upload(np.tile(_encode(params)[: len(SETTINGS)], (rows, 1)), self._device)

        def warped(scores: Tensor) -> Tensor:
            return (scores / params.temperature).masked_fill_(self.warp(scores, settings, True).isneginf(), -torch.inf)

        return warped

    def sample(
        self,
        logits: Tensor,
        scores: Tensor,
        inputs: SamplingInputs[Tensor],
        needs: SamplingNeeds,
        drafts: Tensor | None = None,
    ) -> SamplerOutput:
        """Sample from `scores` [R * k, vocabulary], which are the `logits` unless a hook has changed them.

        `drafts` [R, k - 1] is negative past a request's own.
        """
        shape = (len(inputs.rows), len(logits) // len(inputs.rows))
        if inputs.penalties is not None:
            assert self._history is not None
            scores = self.penalise(scores, self._history, inputs.rows, inputs.penalties, drafts)
        if inputs.eos is not None and inputs.eos_bias is not None:
            scores = scores.scatter_add(1, inputs.eos, inputs.eos_bias.to(scores.dtype).expand_as(inputs.eos))
        logsumexp = None
        if inputs.settings is None or inputs.keys is None:
            tokens, logsumexp = self.summarise(scores)
        else:
            tokens = self.draw(scores, inputs.settings, inputs.keys, needs.truncation)
        if scores is not logits:  # A mask may have hidden a NaN.
            best, logsumexp = self.summarise(logits)
            tokens = torch.where(best < 0, best, tokens)
        if inputs.processed is not None:
            processed_logits = (
                scores if inputs.settings is None else self.warp(scores, inputs.settings, needs.truncation)
            )
            logits, logsumexp = torch.where(inputs.processed > 0, processed_logits, logits), None
        output = SamplerOutput(tokens.view(shape))
        if drafts is not None:
            right = output.tokens[:, :-1] == drafts
            output = output._replace(accepted=right.cumprod(1).sum(1, dtype=torch.int32) + 1)
        if not (needs.logprobs or needs.top_logprobs):
            return output
        logsumexp = self.summarise(logits)[1] if logsumexp is None else logsumexp
        if needs.logprobs:
            chosen = logits.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
            output = output._replace(logprobs=(chosen.float() - logsumexp).view(shape))
        if needs.top_logprobs:
            top, ids = logits.topk(min(needs.top_logprobs, logits.shape[1]))
            top = top.float() - logsumexp[:, None]
            output = output._replace(top_tokens=ids.unflatten(0, shape), top_logprobs=top.unflatten(0, shape))
        return output

    def record(self, rows: Tensor, output: SamplerOutput, needs: SamplingNeeds) -> None:
        """Count the accepted tokens, for the penalties."""
        if self._history is not None and needs.penalties:
            tokens, twice = output.tokens, torch.full_like(output.tokens, 2)
            if output.accepted is not None:
                twice *= torch.arange(tokens.shape[1], device=tokens.device) < output.accepted[:, None]
            flat_indices = rows[:, None] * self._vocabulary + tokens.clamp(min=0)
            self._history.view(-1).index_add_(0, flat_indices.flatten(), twice.flatten())
