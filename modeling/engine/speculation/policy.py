"""How many drafts a step should verify: the number that is expected to give the most tokens a second."""

from collections import defaultdict, deque
from statistics import median_low

import numpy as np

from modeling.arrays import Array
from modeling.engine.runner.cuda_graphs import decode_shape
from modeling.speculation import MAX_DRAFTS

CHOICES = np.array([0, 1, 2, 3, 4, 6, 8, 12, 16])
MARGIN = 1.05
"""Drafts must promise this gain, since timings are noisy."""
DECAY = 0.9
"""What is left of the evidence on acceptance after a step."""
UNTRIED_COST = 0.02
"""The share of a step that each further draft is assumed to cost, until that is measured."""
STALE_STEPS = 2048
"""Timings are taken anew after so many steps, because they change with the length of the contexts."""


class DraftPolicy:
    """Chooses from measured step times, for each batch size and number of drafts, and from observed acceptance.

    Acceptance is two rates: of a request's first draft, where having none counts as a miss, and of each one after.
    """

    def __init__(self, max_drafts: int = MAX_DRAFTS) -> None:
        self._choices = np.unique(CHOICES.clip(max=max_drafts))
        self._times: dict[object, dict[int, deque[tuple[int, float]]]] = defaultdict(dict)
        self._steps = 0
        self._first_draft_stats = np.array([1.2, 2.0])
        """Hits and trials. A new drafter gets a chance."""
        self._later_draft_stats = np.zeros(2)

    def choose(self, requests: int) -> int:
        self._steps += 1
        first_rate = self._first_draft_stats[0] / self._first_draft_stats[1]
        if first_rate < MARGIN - 1 or 0 not in (costs := self._costs(requests)):
            return 0
        tried = max(costs)
        later_rate = min((self._later_draft_stats[0] + 2 * first_rate) / (self._later_draft_stats[1] + 2), 0.99)
        drafts = self._choices[: self._choices.searchsorted(2 * tried + 1, "right")]
        seconds = np.interp(drafts, list(costs), list(costs.values())) * (1 + UNTRIED_COST * (drafts - tried).clip(0))
        rates = (1 + first_rate * (1 - later_rate**drafts) / (1 - later_rate)) / seconds
        rates[0] *= MARGIN
        return int(drafts[rates.argmax()])

    def record_time(self, requests: int, drafts: int, seconds: float) -> None:
        self._times[decode_shape(requests)].setdefault(drafts, deque(maxlen=5)).append((self._steps, seconds))

    def record_acceptance(self, num_drafts: Array, accepted: Array, steps: int = 1) -> None:
        """The drafts of each request, and how many were right. The last evidence came so many `steps` ago."""
        hit = accepted > 0
        kept = DECAY**steps
        self._first_draft_stats = kept * self._first_draft_stats + (hit.mean(), 1)
        trials = np.minimum(accepted, num_drafts - 1)[hit].sum()
        self._later_draft_stats = kept * self._later_draft_stats + np.array([(accepted[hit] - 1).sum(), trials]) / len(
            hit
        )

    def _costs(self, requests: int) -> dict[int, float]:
        """Seconds a step, by rising number of drafts."""
        costs = {}
        for drafts, samples in sorted(self._times[decode_shape(requests)].items()):
            if len(fresh := [seconds for step, seconds in samples if step > self._steps - STALE_STEPS]) > 1:
                costs[drafts] = median_low(fresh)
        return costs
