"""Judges: a model or a function that grades outputs by a rubric, or says which of two is better."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, TypeAlias

from tenacity import Retrying, stop_after_attempt, wait_random_exponential

from modeling import checks
from modeling.api.language_model import LanguageModel, internals
from modeling.api.text.chat_template import render
from modeling.errors import ModelingError
from modeling.evaluation.function_key import function_key
from modeling.evaluation.identity import model_key
from modeling.evaluation.metrics.concurrency import as_finished, result_of
from modeling.evaluation.metrics.judge_prompts import Question
from modeling.evaluation.metrics.metric import Record, samples_of
from modeling.evaluation.spool import batched
from modeling.evaluation.store import digest

Judgement: TypeAlias = dict[str, str]
"""A "verdict" and a "reason", or an "error"."""
RETRY_SECONDS = 1.0
"""The longest wait before the first retry. It doubles with each."""
_LOCAL_BATCH = (16, 512)
"""The judgements in flight on a CPU and on an accelerator."""
_VERDICT_TOKENS = 32
"""Room in the context for what follows a local judge's reasons."""


class Judge:
    """Grades answers from 1 to 5 by `rubric`. In a sweep or a comparison it says which of two is better: A, B or tie.

    `model` is a `LanguageModel`, which gives reasons of up to `max_new_tokens` and is then held to a verdict. Or it is
    a function, plain or async, from messages to a text that ends with the verdict. `concurrency` calls of it run at
    once, and one that fails is retried `retries` times.

    Judgements are stored by the model's weights or the function's code, or by `name` if there is one.
    """

    @checks.keywords
    def __init__(
        self,
        model: LanguageModel | Callable[[list[dict[str, str]]], Any],
        rubric: str,
        *,
        name: str | None = None,
        concurrency: int = 16,
        retries: int = 3,
        max_new_tokens: int = 256,
    ) -> None:
        if not callable(model) or hasattr(model, "generate") != isinstance(model, LanguageModel):
            raise ModelingError(f"A judge is a model of from_pretrained, or a function of messages, not {model!r:.60}.")
        if not isinstance(rubric, str) or not rubric.strip():
            raise ModelingError(f"The rubric must be text that says what a good answer is, not {rubric!r:.60}.")
        if isinstance(model, LanguageModel) and not getattr(model.tokenizer, "chat_template", None):
            raise ModelingError(f"{model.name_or_path} has no chat template, so it cannot be a judge.")
        self.model, self.rubric, self.name = model, rubric, name
        self.concurrency = checks.integer("concurrency", concurrency, least=1)
        self.retries = checks.integer("retries", retries, least=0)
        self.max_new_tokens = checks.integer("max_new_tokens", max_new_tokens, least=1)
        self._function_key = None if isinstance(model, LanguageModel) else function_key(model)

    def __repr__(self) -> str:
        model = getattr(self.model, "name_or_path", None) or getattr(self.model, "__name__", type(self.model).__name__)
        return f"Judge({self.name or model}, {self.rubric!r})"

    def key(self) -> str:
        if self.name is not None or not isinstance(self.model, LanguageModel):
            return digest("judge", self.name or self._function_key)
        with internals(self.model).hold() as locked:
            return digest("judge", model_key(self.model, locked, False), self.max_new_tokens)

    def ask(self, question: Question, prompts: Sequence[str]) -> Iterator[dict[int, Judgement]]:
        """Yields judgements by index, as they finish."""
        if isinstance(self.model, LanguageModel):
            for batch in map(dict, batched(enumerate(prompts), _LOCAL_BATCH[self.model.device.type != "cpu"])):
                yield _ask_model(self.model, question, batch, self.max_new_tokens)
        else:
            calls = as_finished(lambda prompt: self._ask_function(question, prompt), prompts, self.concurrency)
            with closing(calls):  # type: ignore[type-var]
                yield from ({index: judgement} for index, judgement in calls)

    def _ask_function(self, question: Question, prompt: str) -> Judgement:
        def ask() -> Judgement:
            reply = result_of(self.model([{"role": "user", "content": prompt}]))
            if not isinstance(reply, str):
                raise TypeError(f"the reply must be text, not {reply!r:.80}")
            if (verdict := question.verdict(reply)) is None:
                raise ValueError(f"the reply ends with none of {', '.join(question.verdicts)}: {reply[-80:]!r}")
            return {"verdict": verdict, "reason": reply.strip()}

        wait = wait_random_exponential(RETRY_SECONDS, max=60)
        try:
            return Retrying(stop=stop_after_attempt(1 + self.retries), wait=wait, reraise=True)(ask)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error!s:.300}"}


def _ask_model(lm: LanguageModel, question: Question, prompts: dict[int, str], new_tokens: int) -> dict[int, Judgement]:
    """The model writes its reasons freely. Its verdict is then the likeliest of those that are allowed."""
    judgements: dict[int, Judgement] = {}
    with internals(lm).hold() as locked:
        messages, encoded = {index: [{"role": "user", "content": text}] for index, text in prompts.items()}, {}
        for index in prompts:
            try:
                ids = locked.prompts.conversation(messages[index], {}, "the judge's prompt")
                if len(ids) + new_tokens + _VERDICT_TOKENS > locked.prompts.context:
                    raise ModelingError(f"The judge's prompt of {len(ids):,} tokens leaves no room for its reasons.")
                locked.check_cache(ids, new_tokens + _VERDICT_TOKENS)
                encoded[index] = ids
            except ModelingError as error:
                judgements[index] = {"error": str(error)}
        outputs = (
            lm.complete(list(encoded.values()), adapter=locked.adapter, max_new_tokens=new_tokens) if encoded else []
        )
        reasons = [(out.content or out.reasoning or "").rsplit(question.label, 1)[0].rstrip("*# \n") for out in outputs]
        pairs = []
        for index, reason in zip(encoded, reasons, strict=True):
            reply = {"role": "assistant", "content": f"{reason}\n\n{question.label}".lstrip()}
            context = render(lm.tokenizer, [*messages[index], reply], continue_final_message=True)
            pairs += [(context, f" {verdict}") for verdict in question.verdicts]
        scores = iter(lm.score(pairs, adapter=locked.adapter) if pairs else ())
    for index, reason in zip(encoded, reasons, strict=True):
        logprobs = {verdict: next(scores).logprob for verdict in question.verdicts}
        verdict = max(logprobs, key=logprobs.__getitem__)
        judgements[index] = {"verdict": verdict.lower(), "reason": f"{reason}\n\n{question.label} {verdict}".strip()}
    return judgements


def judge_notes(records: Sequence[Record]) -> list[str]:
    errors = [sample.get("judge_error") for record in records for sample in samples_of(record)]
    if not (failed := list(filter(None, errors))):
        return []
    count = f"{len(failed)} of {len(errors)} outputs"
    return [f"The judge failed on {count}, which its metric leaves out. {failed[0]}"]
