"""A drafter that is right and wrong as a test wants."""

import numpy as np

from modeling import registry
from modeling.engine.speculation.speculator import Speculator
from modeling.speculation import Drafter, Drafts
from tests.support.setups import load


class Scripted(Drafter):
    """Knows how each sequence goes on. It proposes `least` to `most` tokens, each spoilt by the chance `wrong`."""

    def __init__(self, sequences=(), least=0, most=5, wrong=0.25):
        self._sequences, self._counts, self._wrong = sequences, (least, most + 1), wrong
        self._random = np.random.default_rng(0)

    def propose(self, requests):
        if not self._sequences:
            return Drafts.from_lists([[] for _ in requests])
        counts = np.minimum(
            [request.limit for request in requests], self._random.integers(*self._counts, len(requests))
        )
        drafts = np.full((len(requests), counts.max()), 5, np.int32)
        for draft, request, count in zip(drafts, requests, counts, strict=True):
            known = request.tokens.tolist()
            rest = next(whole[len(known) :] for whole in self._sequences if whole[: len(known)] == known)[:count]
            draft[: len(rest)] = rest
        return Drafts(counts, drafts ^ (self._random.random(drafts.shape) < self._wrong))


registry.register_drafter("scripted", Scripted)


def speculating(folder, setup=None, draft_tokens=16, **options):
    """A model with a `Scripted` drafter, which proposes nothing until `with_script`."""
    return load(folder, setup, speculate="scripted", draft_tokens=draft_tokens, **options)


def with_script(lm, prompts=(), outputs=(), least=0, most=5, wrong=0.25):
    """With no prompts, it stops drafting."""
    drafter = lm._engine.extension(Speculator).drafter
    drafter.__init__([[*p, *out.token_ids] for p, out in zip(prompts, outputs, strict=True)], least, most, wrong)
    return lm


def assert_same_outputs(found, expected, tolerance=2e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
        np.testing.assert_allclose(ours.logprobs or [], theirs.logprobs or [], atol=tolerance)
        for top, other in zip(ours.top_logprobs or [], theirs.top_logprobs or [], strict=True):
            np.testing.assert_allclose(list(top.values()), list(other.values()), atol=tolerance)
