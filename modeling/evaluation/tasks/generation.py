"""The task whose answers the model generates."""

import functools
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from modeling.api.completion import Completion
from modeling.api.text.reasoning import reasoning_format
from modeling.arrays import Array
from modeling.errors import ModelingError
from modeling.evaluation.data.examples import Example
from modeling.evaluation.metrics import matching, scorers
from modeling.evaluation.metrics.metric import Record
from modeling.evaluation.tasks.encoding import Encoder, Span
from modeling.evaluation.tasks.task import Task
from modeling.options.sampling import TRUNCATION, CompletionKeywords


def _example_seed(seed: int, index: int) -> int:
    """Examples draw independently of each other, and alike for every checkpoint."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=7).digest())


class Generation(Task):
    kind, title = "generate", "generated answers"

    def encode(self, encoder: Encoder, example: Example) -> Array:
        return encoder.prompt(example, self.options.max_new_tokens)

    def run(self, encoder: Encoder, encoded: Mapping[int, Any]) -> Iterator[tuple[Record, list[Span]]]:
        outputs, markers = self._complete(encoder, encoded, self._stops), reasoning_format(encoder.tokenizer)

        def stopped_in_reasoning(index: int, output: Completion) -> bool:
            began = output.text or markers.opened_by(encoder.tokenizer, encoder.prompts.token_ids(encoded[index]))
            return output.finish_reason == "stop" and not output.content and bool(began)

        # A stop string is meant for the answer. Output that it ended before the answer began is generated without it.
        early = [(i, n) for i in encoded for n, output in enumerate(outputs[i]) if stopped_in_reasoning(i, output)]
        special = [stop for stop in self._stops if stop in encoder.tokenizer.all_special_tokens]
        again = self._complete(encoder, {index: encoded[index] for index, _ in early}, special) if early else {}
        for index, sample in early:
            outputs[index][sample] = again[index][sample]
        for index, prompt in encoded.items():
            samples = [self._sample(encoder, self.examples[index], prompt, output) for output in outputs[index]]
            spans = [Span(prompt, np.array(output.token_ids)) for output in outputs[index]]
            yield {"prompt": self.examples[index].shown_prompt, **self._summary(samples)}, spans

    def judged(self, records: list[Record]) -> list[Record]:
        if self.options.scorer:
            records = scorers.scored(self.options.scorer, self.origin, self.examples, records)
        return [{**record, **scorers.votes(record, self._pass_at)} for record in records] if self._pass_at else records

    def doubts(self, records: Sequence[Record]) -> list[str]:
        return matching.doubts(records, self.options, self.chat)

    def merit(self, record: Record) -> tuple[float, str]:
        return record["exact"] + record["loose"], f"wrote “{record['output'].strip()}”"

    @functools.cached_property
    def _stops(self) -> list[str]:
        """A chat or a constraint ends by itself. Plain text is cut at the first break that no answer has."""
        if "stop" in self.given:
            return [self.options.stop] if isinstance(self.options.stop, str) else list(self.options.stop)
        answers = [answer.strip() for example in (*self.shots, *self.examples) for answer in example.answers]
        breaks = () if self.chat or self._grammar or not self.has_answers else ("\n", "\n\n")
        return [stop for stop in breaks if not any(stop in answer for answer in answers)][:1]

    def _complete(self, encoder: Encoder, prompts: Mapping[int, Array], stops: Sequence[str]) -> dict[int, list[Any]]:
        """The samples of each prompt."""
        count, seeds = self.options.samples, [_example_seed(self.options.seed, index) for index in prompts]
        options = self._completion_options | {"stop": stops, "seed": seeds, "n": count}
        outputs = encoder.lm.complete(
            [*map(encoder.prompts.sealed, prompts.values())], adapter=encoder.adapter, **options
        )
        return {index: outputs[place * count : (place + 1) * count] for place, index in enumerate(prompts)}

    def _sample(self, encoder: Encoder, example: Example, prompt: Array, output: Completion) -> dict[str, Any]:
        content = min((output.content.partition(stop)[0] for stop in self._stops), key=len, default=output.content)
        answers = example.answers if self.has_answers else ()
        match = matching.match(answers, content, self.options.extract, reasoning_format(encoder.tokenizer).end)
        return {
            **({"answer": match.pop("answer")} if answers else {}),
            "output": output.text,
            **match,
            "finish_reason": output.finish_reason if content == output.content else "stop",
            "reasoning": output.reasoning or "",
            "content": content,
            "room": min(encoder.prompts.context + 1 - len(prompt), self.options.max_new_tokens),
        }

    def _summary(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        if not self._pass_at:
            return samples[0]
        means = {name: np.mean([sample.get(name, 0) for sample in samples]).item() for name in ("exact", "loose")}
        return ({"answer": samples[0]["answer"], **means} if self.has_answers else {}) | {"samples": samples}

    def _scopes(self) -> set[str]:
        return super()._scopes() | {"generated answers"}

    def _check_options(self) -> None:
        super()._check_options()
        options, sampled = self.options, "samples" in self.given
        defaults = {"temperature": float(sampled), "max_new_tokens": options.max_new_tokens}
        self._completion_options = defaults | options.given(CompletionKeywords.__annotations__)
        if not self._completion_options["temperature"]:
            for name in self.given.keys() & {*TRUNCATION, "seed", *["samples"] * (options.samples > 1)}:
                raise ModelingError(f"{name} applies only to sampling. Give a temperature above 0.")
        if options.pass_at and not sampled:
            raise ModelingError("pass_at needs samples= (--samples).")
        if max(options.pass_at, default=0) > options.samples:
            raise ModelingError(f"pass@{max(options.pass_at)} cannot be estimated from {options.samples} samples.")
        self._pass_at = sorted({1, *options.pass_at, options.samples}) if sampled else []
        self.metrics = [f"pass@{k}" for k in self._pass_at] + ["majority"] * sampled
        self.metrics += ["exact_match", "loose_match"] * self.has_answers
        try:
            re.compile(options.extract or "")
        except (re.error, OverflowError) as error:
            raise ModelingError(f"extract is not a regular expression: {error}.") from error
