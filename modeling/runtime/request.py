"""What callers hand to the engine."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from modeling import checks
from modeling.arrays import Array


@dataclass(frozen=True)
class Sampling:
    """How a request chooses tokens. Penalties come first, then temperature, top-k, top-p and min-p."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: bool = False

    def __post_init__(self) -> None:
        checks.number("temperature", self.temperature, least=0, most=1e6)
        checks.integer("top_k", self.top_k, least=0)
        checks.positive("top_p", self.top_p, most=1)
        checks.number("min_p", self.min_p, least=0, most=1)
        checks.number("repetition_penalty", self.repetition_penalty, least=1e-6, most=1e6)
        checks.number("presence_penalty", self.presence_penalty, least=-1e6, most=1e6)
        checks.number("frequency_penalty", self.frequency_penalty, least=-1e6, most=1e6)
        checks.flag("logprobs", self.logprobs)


@dataclass(eq=False)
class Request:
    """A sequence to compute. It generates up to `max_new_tokens`, or has its hidden states read at `wanted`."""

    tokens: Array
    """int32. The prompt, followed by the output once the request has left its row."""
    max_new_tokens: int = 0
    sampling: Sampling = Sampling()
    seed: int = 0
    eos: Sequence[int] = ()
    watch: Callable[[Array], bool] | None = None
    """Sees the output after each new token but an EOS, and ends the request by returning True.

    After a fault it may see the same output again.
    """
    steer: Callable[[Array, Tensor], Tensor] | None = None
    """Maps the tokens so far and the next token's float32 logits to the scores that it is chosen from."""
    wanted: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """Rising positions whose hidden states go to the job's reader."""
    identity: Hashable = None
    """Only requests of equal identity share a prefix. With an adapter, its slot is made part of this."""
    adapter: int = 0
    """The slot of the adapter that computes it, or 0 for the base."""

    prompt_length: int = field(init=False)
    logprobs: Array = field(init=False, default_factory=lambda: np.zeros(0, np.float32))
    finish_reason: str | None = field(init=False, default=None)
    job: "Job | None" = field(init=False, default=None)
    started: bool = field(init=False, default=False)
    read: int = field(init=False, default=0)
    """How many of `wanted` have been delivered."""
    first_read: int = field(init=False, default=0)
    """The number of `wanted[0]` among all the wanted positions of the job."""

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        if self.adapter:
            self.identity = (self.adapter, self.identity)

    @property
    def output(self) -> Array:
        return self.tokens[self.prompt_length :]

    @property
    def reusable(self) -> Array:
        """The tokens that may come from the cache: those before the first whose hidden state is needed."""
        return self.tokens[: self.wanted[self.read] if self.read < len(self.wanted) else -1]

    def overdue_reason(self) -> str | None:
        """The reason to finish that a fault kept from being noted, if there is one."""
        if not self.max_new_tokens:
            return "length" if self.read == len(self.wanted) else None
        if len(self.output) and self.output[-1] in self.eos:
            return "eos"
        if len(self.output) and self.watch and self.watch(self.output):
            return "stop"
        return "length" if len(self.output) == self.max_new_tokens else None


class Job:
    """The requests of one call.

    `reader(hidden, numbers)` gets wanted hidden states a step at a time, with their numbers among the wanted positions
    of all the requests in order. It must not keep `hidden`, and may see a number again after a fault. The states of
    one call all come from one adapter, which is in the model meanwhile, so that the reader can apply the head. With
    `every_layer` they are [states, layers + 1, hidden].
    """

    def __init__(
        self,
        requests: Sequence[Request],
        reader: Callable[[Tensor, Array], None] | None = None,
        every_layer: bool = False,
    ) -> None:
        self.requests, self.reader, self.every_layer = requests, reader, every_layer
        self.unfinished = len(requests)
        self.steered = any(request.steer for request in requests)
        self.error: Exception | None = None
        self.cancelled = False
        wanted = 0
        for request in requests:
            request.job, request.first_read = self, wanted
            wanted += len(request.wanted)
