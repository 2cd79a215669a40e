"""Finds out whether a model was trained to get its questions through the chat template, or as raw text."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from modeling.api.language_model import LanguageModel, LockedModel
from modeling.arrays import Array
from modeling.errors import ModelingError
from modeling.evaluation.metrics.metric import Record
from modeling.evaluation.metrics.scorers import Scorer, ScorerError
from modeling.evaluation.tasks.encoding import Encoder, Span
from modeling.evaluation.tasks.task import Encoded, Task, as_continuation

FLUENT = math.log(0.25)
"""A mean log-probability a token above this shows that the model writes such text in that format."""
FAMILIAR, CONFIDENT = math.log(0.025), math.log(0.5)
_CLEAR_LEAD = 1 / 3
"""The share of the examples by which one format must do better than the other."""
_OPENING_TOKENS = 24


class _Likelihood(NamedTuple):
    """The log-probabilities of some reference answers in one format."""

    alone: Array
    ended: Array
    """With the EOS or line break after each answer."""
    tokens: int

    @property
    def is_fluent(self) -> bool:
        return bool(self.ended.sum() / self.tokens > FLUENT)


class _Outputs(NamedTuple):
    """What the model generates for some examples in one format."""

    records: list[Record]
    ended: float
    """The share that says something and ends, with EOS or at a stop."""
    right: float
    """The share that matches the answer."""
    whole: float
    """The share that reasons, or that says something and then ends by itself."""
    confidence: float
    """The mean log-probability of their first tokens."""


def prefers_chat(lm: LanguageModel, locked: LockedModel, task: Task) -> bool | None:
    """Decides by the first examples: by the likelihood of their answers, and where that is unclear by generating.

    None for a model that shows no sign of knowing either format.
    """
    if not getattr(locked.prompts.tokenizer, "chat_template", None):
        return False
    raw = Encoder(task.trial(chat=False), lm, locked)
    raw_batch = list(raw.encode(enumerate(raw.task.examples)))
    try:
        chat = Encoder(task.trial(chat=True), lm, locked)
        chat_batch = list(chat.encode(enumerate(chat.task.examples)))
    except ModelingError:  # The template rejects these messages, or they do not fit with it.
        return False
    raw_fits = chat_fits = False
    if likelihoods := task.has_answers and _likelihoods(raw, chat):
        as_raw, as_chat = likelihoods
        chat_leads = bool(as_chat.ended.sum() > as_raw.ended.sum())
        if np.exp((as_chat if chat_leads else as_raw).alone).mean() > 0.5:
            return chat_leads
        raw_fits, chat_fits = not chat_leads and as_raw.is_fluent, chat_leads and as_chat.is_fluent
    if not task.generates:
        return bool(likelihoods and chat_leads and as_chat.ended.sum() / as_chat.tokens > FAMILIAR)
    # A model that reasons or explains first finds the bare answer unlikely in any format.
    in_raw, in_chat = _outputs(raw, raw_batch), _outputs(chat, chat_batch)
    if abs(in_chat.right - in_raw.right) > _CLEAR_LEAD:
        return in_chat.right > in_raw.right
    if likelihoods and not in_chat.right and np.exp(as_raw.alone).mean() > math.exp(FLUENT):
        return False  # It knows the answers as raw text, though it may never have been taught to end them.
    knows_chat = chat_fits or in_chat.whole > 0.5 or in_chat.confidence > CONFIDENT
    if task.options.scorer and knows_chat and in_raw.ended > 0.5 and (lead := _scorers_lead(task, in_raw, in_chat)):
        return lead > 0
    if not task.has_answers:
        raw_fits = in_raw.whole > 0.5 and (in_raw.whole, in_raw.confidence - 0.1) > (in_chat.whole, in_chat.confidence)
    return False if raw_fits else knows_chat or None


def _scorers_lead(task: Task, in_raw: _Outputs, in_chat: _Outputs) -> int:
    """1 if the user's scorer clearly prefers the outputs in chat, -1 if those on raw text, or else 0."""
    try:
        scorer = Scorer(task.options.scorer, task.origin)
        scored = (scorer.scored(task.examples, outputs.records) for outputs in (in_raw, in_chat))
        raw, chat = (np.array([next(iter(r["scores"].values())) for r in records], float) for records in scored)
    except ScorerError:  # It will fail again, once the outputs are safe.
        return 0
    lead = np.sign(np.nan_to_num(chat - raw)).mean()
    return int(np.sign(lead)) if abs(lead) > _CLEAR_LEAD else 0


def _likelihoods(raw: Encoder, chat: Encoder) -> tuple[_Likelihood, _Likelihood] | None:
    try:
        return _raw_likelihood(raw), _chat_likelihood(chat)
    except ModelingError:  # An answer that is only compared need not fit in the context.
        return None


def _raw_likelihood(encoder: Encoder) -> _Likelihood:
    """A trainer may or may not have put a space before the answer, and an EOS or a line break after it."""
    ends = [*encoder.prompts.eos_ids, *encoder.prompts.encode("\n", "a line break", special_tokens=False)[-1:]]
    alone, ended, tokens = [], [], 0
    for example in encoder.task.examples:
        answer = example.answers[0]
        spans = encoder.continuations(example, list(dict.fromkeys([as_continuation(example.prompt, answer), answer])))
        closed = [Span(span.context, np.append(span.continuation, end)) for span in spans for end in ends]
        scores = encoder.score([*spans, *closed])
        alone.append(np.logaddexp.reduce(scores[: len(spans)]))
        ended.append(np.logaddexp.reduce(scores[len(spans) :]))
        tokens += len(closed[0].continuation)
    return _Likelihood(np.array(alone), np.array(ended), tokens)


def _chat_likelihood(encoder: Encoder) -> _Likelihood:
    """What a template writes after the end of the turn is often not trained, and is left out."""
    spans = []
    for example in encoder.task.examples:
        ((context, reply, _),) = encoder.replies(example, example.as_replies(example.answers[:1]))
        ends = np.flatnonzero(np.isin(reply, encoder.prompts.eos_ids))
        spans.append(Span(context, reply[: ends[0] + 1] if len(ends) else reply))
    scores = np.array(encoder.score(spans))
    return _Likelihood(scores, scores, sum(len(span.continuation) for span in spans))


def _outputs(encoder: Encoder, batch: Sequence[Encoded]) -> _Outputs:
    task, stored = encoder.task, dict[int, Record]()
    for finished in task.run(encoder, batch):
        stored |= finished
    records = [task.record(item.example, stored[item.index]) for item in batch]
    spans = [span for item in batch for span in task.spans(item, stored[item.index])]
    openings = [Span(span.context, span.continuation[:_OPENING_TOKENS]) for span in spans]
    whole = [bool(r["reasoning"] or (r["content"].strip() and r["finish_reason"] == "eos")) for r in records]
    return _Outputs(
        records=records,
        ended=float(np.mean([bool(r["content"].strip()) and r["finish_reason"] != "length" for r in records])),
        right=float(np.mean([record.get("loose", False) for record in records])),
        whole=float(np.mean(whole)),
        confidence=sum(encoder.score(openings)) / sum(len(span.continuation) for span in openings),
    )
