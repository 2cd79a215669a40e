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
    """Scores chunks of `chunk` tokens and passes on the best `keep` tokens. Decoding reruns it each `refresh` steps."""

    chunk: int
    keep: int
    refresh: int


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= MOST_TOKENS:
        raise ValueError(f"{name} must be an integer from {least} to {MOST_TOKENS:,}, not {value!r}.")
    return int(value)


def parse_stages(given: Any) -> tuple[Stage, ...]:
    """From a list of {chunk, keep, refresh}. Left out, `refresh` is 8 for the last stage, 16 before it, and else 64."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise ValueError(f"stages must be a list of {{chunk, keep, refresh}}, not {given!r}.")
    stages = []
    for index, stage in enumerate(given):
        if not isinstance(stage, Mapping) or not {"chunk", "keep"} <= stage.keys() <= set(Stage._fields):
            raise ValueError(f"stages[{index}] must have the keys chunk, keep and perhaps refresh, but is {stage!r}.")
        stages.append(Stage(**{"refresh": {1: 8, 2: 16}.get(len(given) - index, 64), **stage}))
    return tuple(stages)


@dataclass(frozen=True)
class Config:
    """Bad values raise a ValueError."""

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
        """A mask lists where each kept chunk begins, stage after stage. Where each list starts, then the end."""
        sizes = [stage.keep // stage.chunk for stage in self.stages]
        return tuple(sum(sizes[:index]) for index in range(len(sizes) + 1))

    @property
    def most_attended(self) -> int:
        """The window starts on a chunk's edge, and grows through a block or until the first stage runs again."""
        first, last = self.stages[0], self.stages[-1]
        return self.sink_tokens + last.keep + self.window + first.chunk + max(BLOCK, first.refresh) - 2
