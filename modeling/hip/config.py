"""What a query attends to: the sink tokens, the window, and what the stages keep of the tokens between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

BLOCK = 64
"""In a prompt, the queries between two multiples of this share one selection."""
MOST_TOKENS = 1 << 24


class Stage(NamedTuple):
    """A pruning stage scores chunks of `chunk` tokens and keeps `keep` tokens. It reruns every `refresh` steps."""

    chunk: int
    keep: int
    refresh: int


def _count(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= MOST_TOKENS:
        raise ValueError(f"{name} must be an integer from {minimum} to {MOST_TOKENS:,}, not {value!r}.")
    return int(value)


def parse_stages(settings: Any) -> tuple[Stage, ...]:
    """Stages from a list of {chunk, keep, refresh}. `refresh` defaults to 8 for the last, 16 before it, and else 64."""
    if isinstance(settings, str) or not isinstance(settings, Sequence):
        raise ValueError(f"stages must be a list of {{chunk, keep, refresh}}, not {settings!r}.")
    stages = []
    for index, stage in enumerate(settings):
        if not isinstance(stage, Mapping) or not {"chunk", "keep"} <= stage.keys() <= set(Stage._fields):
            raise ValueError(f"stages[{index}] must have the keys chunk, keep and perhaps refresh, but is {stage!r}.")
        stages.append(Stage(**{"refresh": {1: 8, 2: 16}.get(len(settings) - index, 64), **stage}))
    return tuple(stages)


@dataclass(frozen=True)
class Config:
    """The settings of HiP. Bad values raise a ValueError."""

    sink_tokens: int = 256
    window: int = 1024
    stages: tuple[Stage, ...] = (Stage(128, 32768, 64), Stage(32, 8192, 16), Stage(8, 2048, 8))

    def __post_init__(self) -> None:
        object.__setattr__(self, "sink_tokens", _count("sink_tokens", self.sink_tokens, 0))
        object.__setattr__(self, "window", _count("window", self.window, 1))
        stages = tuple(
            Stage(*(_count(f"stages[{index}].{name}", value, 1) for name, value in stage._asdict().items()))
            for index, stage in enumerate(self.stages)
        )
        object.__setattr__(self, "stages", stages)
        if not stages:
            raise ValueError("stages must hold at least one stage.")
        for index, (chunk, keep, _) in enumerate(stages):
            if chunk & (chunk - 1):
                raise ValueError(f"stages[{index}].chunk must be a power of two, not {chunk}.")
            if keep % chunk:
                raise ValueError(f"stages[{index}].keep must be a multiple of its chunk of {chunk}, not {keep}.")
        for index, (coarse, fine) in enumerate(pairwise(stages), 1):
            if fine.chunk > coarse.chunk or fine.keep > coarse.keep:
                raise ValueError(f"stages[{index}] has a larger chunk or keep than the stage before it.")

    @property
    def mask_offsets(self) -> tuple[int, ...]:
        """Where each stage's list starts in a mask, and then the mask's end. A list holds the starts of kept chunks."""
        sizes = [stage.keep // stage.chunk for stage in self.stages]
        return tuple(sum(sizes[:index]) for index in range(len(sizes) + 1))

    @property
    def most_attended(self) -> int:
        """The most tokens that a query attends to. The window grows through a block, or until stage 0 reruns."""
        first, last = self.stages[0], self.stages[-1]
        return self.sink_tokens + last.keep + self.window + first.chunk + max(BLOCK, first.refresh) - 2
