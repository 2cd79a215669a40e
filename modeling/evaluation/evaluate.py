"""Runs a task on a model, and keeps a record of each example."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

import numpy as np
from tqdm.auto import tqdm

from modeling.api.completion import Completion
from modeling.api.language_model import Held, LanguageModel, internals
from modeling.api.text.detokenizer import checked_stops, decode
from modeling.api.text.reasoning import reasoning_format
from modeling.arrays import Array
from modeling.errors import ModelingError
from modeling.evaluation.conversations import as_text
from modeling.evaluation.drift import Policy, drift
from modeling.evaluation.encoding import Encoder, Span
from modeling.evaluation.example_images import pictures
from modeling.evaluation.examples import Example
from modeling.evaluation.matching import DEFAULT_MAX_NEW_TOKENS, doubts, judge
from modeling.evaluation.metrics import Record, metric_named
from modeling.evaluation.scorers import judged
from modeling.evaluation.splitting import share_out
from modeling.evaluation.tables import Data
from modeling.evaluation.task import Task, TaskOptions

EXAMPLES_A_CALL = {"cpu": 16, "other": 512}
"""Few enough for the progress bar to move, and enough to fill the device."""
_EXAMPLES_A_TOKENIZER_CALL = 256


@dataclass(frozen=True)
class Evaluation:
    """`task` is "perplexity", "choice", "generate" or "preference". `examples` has a record for each, in order."""

    task: str
    metrics: dict[str, float]
    examples: list[Record] = field(repr=False)
    notes: list[str] = field(default_factory=list)
    """What had to be assumed about the data, and what casts doubt on the metrics."""


def summarise(task: Task, records: list[Record], notes: Sequence[str]) -> Evaluation:
    """The first metric is the one that a sweep compares by default."""
    records = judged(task, records)
    names = [*records[0].get("scores", ()), *task.metrics, *["drift"] * ("kl" in records[0])]
    metrics = {name: metric_named(name, records).value(records) for name in names}
    return Evaluation(task.kind, metrics, records, [*task.notes, *notes])


def evaluate(lm: LanguageModel, data: Data, *, progress: bool = False, **options: Unpack[TaskOptions]) -> Evaluation:
    """Evaluate `lm`, with the adapter that is active now, on a file, a data set or a list of examples."""
    task = Task(data, options)
    return summarise(task, *run_task(lm, task, "evaluating" if progress else None))


def run_task(
    lm: LanguageModel, task: Task, label: str | None, reference: Policy | None = None
) -> tuple[list[Record], list[str]]:
    """The records before any scorer has seen them, with their drift from `reference` if there is one; and notes.

    With a `label` there is a progress bar. Several ranks share out the examples, and each gets all the records.
    """
    engine, size = internals(lm).engine, EXAMPLES_A_CALL.get(lm.device.type, EXAMPLES_A_CALL["other"])
    everyone, (dp_rank, dp_size) = engine.world.everyone, engine.world.dp_rank_and_size
    if everyone.size > 1 and len(set(everyone.gather("evaluate", task.fingerprint))) > 1:
        raise ModelingError(f"The ranks read different examples or options for {task.origin}. All need the same.")
    shares, records, quiet = share_out(task.examples, dp_size), dict[int, Record](), label is None or everyone.rank > 0
    with (
        internals(lm).hold() as held,
        tqdm(total=len(task.examples), desc=label, unit="example", leave=False, disable=quiet) as bar,
    ):
        with everyone.together("evaluate"):
            run = _Run(lm, held, task, shares[dp_rank], reference)
        for start in range(0, max(map(len, shares)), size):
            indices = shares[dp_rank][start : start + size]
            with everyone.together("evaluate"):
                try:
                    found = run.records(indices) if indices else {}
                finally:
                    engine.meet("evaluate")
                held.check_unchanged()
            for part in everyone.gather("evaluate", found):
                records |= part
            bar.update(len(records) - bar.n)
    ordered = [records[index] for index in range(len(task.examples))]
    notes = list(dict.fromkeys(note for own in everyone.gather("evaluate", run.notes) for note in own))
    return ordered, notes + (doubts(task, ordered) if task.kind == "generate" else [])


def _shown(example: Example) -> str:
    return example.prompt or "\n".join(f"{m['role']}: {as_text(m.get('content')) or ''}" for m in example.messages)


def _seed(seed: int, index: int) -> int:
    """Examples draw independently of each other, and alike for every checkpoint."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=7).digest())


class _Run:
    """Making one encodes all its examples, so that none is refused after others have been computed."""

    def __init__(
        self, lm: LanguageModel, held: Held, task: Task, indices: Sequence[int], reference: Policy | None
    ) -> None:
        if held.prompts.tokenizer is None:
            raise ModelingError(f"Evaluating text needs a tokenizer, and {lm.name_or_path or 'this model'} has none.")
        self._lm, self._task, self._adapter, self._prompts = lm, task, held.adapter, held.prompts
        self._tokenizer, self._limit = (
            held.prompts.tokenizer,
            task.options.get("max_new_tokens", DEFAULT_MAX_NEW_TOKENS),
        )
        self._reference = reference
        self._encoded: dict[int, Any] = {}
        encoder = Encoder(task, held.prompts, held.check_cache)
        for start in range(0, len(indices), _EXAMPLES_A_TOKENIZER_CALL):
            batch = {index: task.examples[index] for index in indices[start : start + _EXAMPLES_A_TOKENIZER_CALL]}
            encoder.prepare(list(batch.values()))
            for index, example in batch.items():
                with encoder.naming(example):
                    generates = task.kind == "generate"
                    self._encoded[index] = encoder.prompt(example, self._limit) if generates else encoder.spans(example)
        self.notes = list(encoder.notes)

    def records(self, indices: Sequence[int]) -> dict[int, Record]:
        examples, encoded = [self._task.examples[i] for i in indices], [self._encoded.pop(i) for i in indices]
        if self._task.kind == "generate":
            outputs = self._outputs(encoded, [_seed(self._task.seed, index) for index in indices])
            found = list(map(self._generated, examples, encoded, outputs))
            spans = [
                [Span(prompt, np.array(output.token_ids)) for output in own]
                for prompt, own in zip(encoded, outputs, strict=True)
            ]
        else:
            found = list(self._scored(examples, encoded))
            spans = [[span for choice in own for span in choice] for own in encoded]
        if self._reference:
            own = Policy(internals(self._lm).engine, self._prompts.adapter)
            found = [
                record | kl
                for record, kl in zip(found, drift(own, self._reference, spans, self._prompts.images), strict=True)
            ]
        if self._task.has_images:
            found = [own | {"images": [p.name for p in pictures(e)]} for e, own in zip(examples, found, strict=True)]
        return {i: {"place": e.place} | record for i, e, record in zip(indices, examples, found, strict=True)}

    def _scored(self, examples: Sequence[Example], encoded: Sequence[list[list[Span]]]) -> Iterator[dict[str, Any]]:
        sealed = self._prompts.sealed
        pairs = [
            (sealed(span.context), sealed(span.continuation)) for own in encoded for spans in own for span in spans
        ]
        scores = iter(self._lm.score(pairs, adapter=self._adapter))
        for example, own in zip(examples, encoded, strict=True):
            logprobs = [sum(float(np.array(next(scores).token_logprobs)[s.mask].sum()) for s in spans) for spans in own]
            if self._task.kind == "perplexity":
                yield self._likelihood(example, own[0], logprobs[0])
            else:
                yield (_choice if self._task.kind == "choice" else _preference)(example, np.array(logprobs))

    def _likelihood(self, example: Example, spans: Sequence[Span], logprob: float) -> dict[str, Any]:
        """In a chat, the bytes are those of all that is scored, the template's markers among them."""
        tokens, answer = np.concatenate([span.continuation[span.mask] for span in spans]), example.answers[0]
        text = (
            decode(self._tokenizer, self._prompts.token_ids(tokens), special_tokens=True) if self._task.chat else answer
        )
        shown = {"text": answer} if self._task.whole_texts else {"prompt": _shown(example), "answer": answer}
        return shown | {"logprob": logprob, "tokens": len(tokens), "bytes": len(text.encode()) or 1}

    @property
    def _stops(self) -> Sequence[str]:
        return checked_stops("stop", self._task.options.get("stop", self._task.default_stop or []))

    def _outputs(self, prompts: Sequence[Array], seeds: Sequence[int]) -> list[list[Completion]]:
        """The samples of each prompt."""
        outputs, markers = self._complete(prompts, seeds, self._stops), reasoning_format(self._tokenizer)
        # A stop string is meant for the answer. Output that it ended before the answer began is generated without it.
        early = [
            (i, sample)
            for i, own in enumerate(outputs)
            for sample, output in enumerate(own)
            if output.finish_reason == "stop"
            and not output.content
            and (output.text or markers.opened_by(self._tokenizer, self._prompts.token_ids(prompts[i])))
        ]
        if places := list(dict.fromkeys(i for i, _ in early)):
            special = [stop for stop in self._stops if stop in self._tokenizer.all_special_tokens]
            again = self._complete([prompts[i] for i in places], [seeds[i] for i in places], special)
            for i, sample in early:
                outputs[i][sample] = again[places.index(i)][sample]
        return outputs

    def _complete(self, prompts: Sequence[Array], seeds: Sequence[int], stops: Sequence[str]) -> list[list[Completion]]:
        task, count = self._task, self._task.samples
        options = {"max_new_tokens": self._limit, "stop": stops, "seed": seeds, **task.sampling, **task.constraint}
        outputs = self._lm.complete([*map(self._prompts.sealed, prompts)], adapter=self._adapter, n=count, **options)
        return [outputs[start : start + count] for start in range(0, len(outputs), count)]

    def _generated(self, example: Example, prompt: Array, outputs: Sequence[Completion]) -> dict[str, Any]:
        samples = [self._sample(example, prompt, output) for output in outputs]
        if not self._task.pass_at:
            return {"prompt": _shown(example), **samples[0]}
        record: dict[str, Any] = {"prompt": _shown(example)}
        if self._task.has_answers:
            record["answer"] = samples[0]["answer"]
            record |= {name: sum(own[name] for own in samples) / len(samples) for name in ("exact", "loose")}
        return record | {"samples": samples}

    def _sample(self, example: Example, prompt: Array, output: Completion) -> dict[str, Any]:
        content = min((output.content.partition(stop)[0] for stop in self._stops), key=len, default=output.content)
        verdict = judge(self._task, example, content, reasoning_format(self._tokenizer).end)
        return {
            **({"answer": verdict.pop("answer")} if self._task.has_answers else {}),
            "output": output.text,
            **verdict,
            "finish_reason": output.finish_reason if content == output.content else "stop",
            "reasoning": output.reasoning or "",
            "content": content,
            "room": min(self._prompts.context + 1 - len(prompt), self._limit),
        }


def _choice(example: Example, logprobs: Array) -> dict[str, Any]:
    choices, (answer,) = example.choices, example.answers
    plain, by_length = choices[logprobs.argmax()], choices[(logprobs / list(map(len, choices))).argmax()]
    shares = np.exp(logprobs - np.logaddexp.reduce(logprobs))
    return {
        "prompt": _shown(example),
        "choices": list(choices),
        "answer": answer,
        "prediction": plain,
        "correct": plain == answer,
        "prediction_norm": by_length,
        "correct_norm": by_length == answer,
        "answer_probability": float(shares[[choice == answer for choice in choices]].sum()),
        "logprobs": logprobs.tolist(),
    }


def _preference(example: Example, logprobs: Array) -> dict[str, Any]:
    (chosen, rejected), margin = example.choices, float(logprobs[0] - logprobs[1])
    shown = {"prompt": _shown(example), "chosen": chosen, "rejected": rejected}
    return shown | {"correct": margin > 0, "margin": margin, "logprobs": logprobs.tolist()}
