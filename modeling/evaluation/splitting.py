"""Splits examples among data-parallel ranks."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from modeling.arrays import common_prefix
from modeling.evaluation.data.examples import Example

SLACK = 0.1
"""A cut may move by so much of one copy's work, to fall between examples that have less in common."""


def _opening(example: Example) -> str:
    """What the model reads first, apart from the shots, which all examples share."""
    turns = "".join(f"{message['role']}\n{message.get('content')}\n" for message in example.messages)
    return turns + example.prompt or example.answers[0]


def share_out(examples: Sequence[Example], copies: int) -> list[list[int]]:
    """The indices of each copy's examples. Examples that start alike go to one copy, for its prefix cache."""
    if copies == 1 or not examples:
        return [list(range(len(examples)))] * copies
    openings = [_opening(example).encode(errors="replace") for example in examples]
    order = sorted(range(len(examples)), key=openings.__getitem__)
    arrays = (np.frombuffer(openings[index], np.uint8) for index in order)
    shared = np.array([0, *(common_prefix(previous, following) for previous, following in pairwise(arrays)), 0])
    total_work = np.cumsum([0, *(len(openings[index]) + 1 for index in order)])
    cuts, work = [0], total_work[-1] / copies
    for copy in range(1, copies):
        distance = np.abs(total_work - copy * work)
        near = np.flatnonzero(distance <= distance.min() + SLACK * work)
        cuts.append(max(int(min(near, key=lambda cut: (shared[cut], distance[cut]))), cuts[-1]))
    return [order[start:end] for start, end in pairwise([*cuts, len(order)])]
