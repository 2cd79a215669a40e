"""A drafter that is right and wrong as a test wants, and a record of what a network drafts."""

import numpy as np
import torch

from modeling import registry
from modeling.engine.speculation.block import BlockDrafter
from modeling.engine.speculation.rounds import RoundDrafter
from modeling.engine.speculation.speculator import Speculator
from modeling.speculation import Drafter, Drafts
from tests.support.setups import assert_idle, load

OPTIONS = {"max_new_tokens": 10, "ignore_eos": True, "logprobs": True}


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


def recorded_drafts(lm, prompts, expected):
    """(tokens, drafts, logits) of each proposal. The engine gets scripted drafts instead, so that many are accepted.

    A CUDA graph runs no Python, so there the logits are None.
    """
    speculator, verified, records, logits = lm._engine.extension(Speculator), lm._engine.runner.verified, [], []
    script = Scripted([[*p, *out.token_ids] for p, out in zip(prompts, expected, strict=True)], 1, 3)
    drafter, ahead = speculator.drafter, []
    propose, summarise = drafter.propose, drafter.summarise
    drafter.summarise = lambda step: (logits.append(step.clone()), summarise(step))[1]

    def record(requests, counts, drafts):
        steps = counts
        if isinstance(drafter, RoundDrafter) and logits:  # It makes as many drafts for all requests.
            logits[:] = torch.cat(logits).unflatten(0, (counts.max(), -1))
            steps = (
                np.where(counts > 0, counts.max(), 0)
                if isinstance(drafter, BlockDrafter)
                else 0 * counts + counts.max()
            )
        for place, (request, count) in enumerate(zip(requests, counts, strict=True)):
            if count:
                rows = [step[(steps[:place] > number).sum()] for number, step in enumerate(logits[:count])]
                found = None if drafter.graphs else torch.stack(rows)
                records.append((request.tokens.tolist(), drafts[place, :count].tolist(), found))
        logits.clear()
        scripted = script.propose(requests)
        kept = np.minimum(scripted.counts, counts)
        return Drafts(kept, scripted.tokens[:, : kept.max()])

    def record_ahead(requests, pending):
        ahead.append(drafter.propose_ahead(requests, pending))
        more = [verified.tokens[request.key, : verified.drafts_accepted[request.key] + 1].cpu() for request in requests]
        whole = [
            request._replace(tokens=np.append(request.tokens, new)) for request, new in zip(requests, more, strict=True)
        ]
        return record(whole, *ahead[-1])

    drafter.propose = lambda requests: record(requests, *propose(requests))
    speculator._ahead = record_ahead
    for batch in (slice(1), slice(1, None)):
        assert_same_outputs(lm.complete(prompts[batch], **OPTIONS), expected[batch])
    assert_idle(lm)
    assert len(records) >= 2 * len(prompts) and lm.stats.accepted_tokens and bool(ahead) == speculator.overlaps
    return records
