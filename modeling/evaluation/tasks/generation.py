"""The task whose answers the model generates."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import Any, Self

import numpy as np
import regex

from modeling.api.completion import completion_of
from modeling.api.text.tool_calls import tool_call_parser
from modeling.arrays import Array
from modeling.engine.request import Job, Request
from modeling.errors import ModelingError
from modeling.evaluation.data.examples import Example
from modeling.evaluation.data.images import images_of
from modeling.evaluation.metrics import matching, tool_match
from modeling.evaluation.metrics.diagnostics import diagnose
from modeling.evaluation.metrics.judge import Judge, judge_notes
from modeling.evaluation.metrics.metric import Record
from modeling.evaluation.metrics.scorers import Scorer, scorer_notes, votes
from modeling.evaluation.spool import spooled
from modeling.evaluation.tasks.encoding import Encoder, Span
from modeling.evaluation.tasks.ending import LOOP_CHECK_INTERVAL, LOOP_TOKENS, Ending
from modeling.evaluation.tasks.task import Encoded, Task
from modeling.options.sampling import CONSTRAINTS, TRUNCATION, CompletionKeywords, Tools

TRIAL_TOKENS = 256
"""The longest output while the chat format and the raw format are compared."""
_TOOL_METRICS = ("tool_accuracy", "tool_match", "tool_abstain")
_OTHER_SCORES = ("scorer", "judge", "extract")


class Generation(Task):
    """A stored record holds only the outputs. They are matched and scored anew each time."""

    kind, title = "generate", "generated answers"
    batch_sizes = (64, 4096)
    generates = True

    def encode(self, encoder: Encoder, example: Example) -> Array:
        if example.tool_calls and not tool_call_parser(encoder.tokenizer).knows_format:
            raise ModelingError(
                "the answer calls a tool, and this chat template writes calls in a way that cannot be read back. Give "
                "the tokenizer a response_template, as TRL's add_response_schema does."
            )
        return encoder.prompt(example, self.options.max_new_tokens or 1)

    def run(self, encoder: Encoder, batch: Sequence[Encoded]) -> Iterator[dict[int, Record]]:
        count, requests = self._completion_options["n"], self._requests(encoder, batch)
        running = {idx: requests[idx * count : (idx + 1) * count] for idx in range(len(batch))}
        job, unfinished = Job(requests), len(requests)
        with closing(encoder.engine.steps(job)) as steps:
            for _ in chain(steps, [None]):  # Another thread may have made the last step.
                if job.unfinished < unfinished and not job.error:
                    unfinished = job.unfinished
                    ended = [idx for idx, group in running.items() if all(r.finish_reason for r in group)]
                    yield {
                        batch[idx].index: self._stored(encoder, batch[idx].example, running.pop(idx)) for idx in ended
                    }

    def spans(self, encoded: Encoded, stored: Record) -> list[Span]:
        return [Span(encoded.tokens, np.array(sample["token_ids"])) for sample in stored["samples"]]

    def input_ids(self, encoded: Encoded) -> Array:
        return encoded.tokens

    def has_spans(self, stored: Record) -> bool:
        return "token_ids" in stored["samples"][0]

    def record(self, example: Example, stored: Record) -> Record:
        samples = []
        for sample in stored["samples"]:
            shown = {name: value for name, value in sample.items() if name != "token_ids"}
            shown |= {"tool_calls": sample.get("tool_calls", [])}
            shown |= {"output_tokens": len(sample["token_ids"])} if "token_ids" in sample else {}
            match = self._match(example, shown)
            if self._has_calls_and_text and (right := match.get("tool_match", match.get("tool_abstain"))) is not None:
                match["tool_accuracy"] = right
            answer = {"answer": match.pop("answer")} if "answer" in match else {}
            samples.append({**answer, "output": sample["output"], **match, **shown})
        if not self._pass_at:
            return {"prompt": example.shown_prompt, **samples[0]}
        names = [name for name in ("exact", "loose", *_TOOL_METRICS) if name in samples[0]]
        means = {name: sum(sample[name] for sample in samples) / len(samples) for name in names}
        return {"prompt": example.shown_prompt, **answer, **means, "samples": samples}

    def _match(self, example: Example, sample: Record) -> dict[str, Any]:
        """An answer with tool calls is matched by those alone. One without is not matched by an output with any.

        Some data spells its calls out in the answer's text. Then, as for `extract`, the output's are text too.
        """
        if expected := example.tool_calls:
            return tool_match.match(expected, sample["tool_calls"])
        answers, is_whole = (
            example.answers if self.has_answers or example.turn else (),
            sample["finish_reason"] in ("eos", "stop"),
        )
        names, extract = [call["name"] for call in sample["tool_calls"]], self.options.extract
        if names and (extract or any(name in answer and "{" in answer for name in names for answer in answers)):
            return matching.match(answers, matching.without_reasoning(sample["output"]), extract, is_whole)
        match = matching.match(answers, sample["content"], extract, is_whole)
        match |= {"tool_abstain": not sample["tool_calls"]} if answers and self._has_calls else {}
        if sample["tool_calls"]:
            match |= {"prediction": tool_match.canonical(sample["tool_calls"])}
            match |= {"exact": False, "loose": False} if answers else {}
        return match

    def scored_records(self, records: Sequence[Record]) -> Sequence[Record]:
        if self.options.scorer:
            records = Scorer(self.options.scorer, self.origin).scored(self.examples, records)
        match = "loose" if self._is_math else "exact"
        return spooled({**r, **votes(r, self._pass_at, match)} for r in records) if self._has_votes else records

    def diagnostics(self, records: Sequence[Record]) -> list[str]:
        of_scorer = scorer_notes(records) if self.options.scorer else []
        return [*diagnose(records, self.options), *of_scorer, *(judge_notes(records) if self.options.judge else ())]

    def rank_key(self, record: Record) -> tuple[float, str]:
        return record.get("exact", 0) + record.get("loose", 0), ""

    def shown_options(self) -> dict[str, Any]:
        defaults = {"max_new_tokens": "no limit", "temperature": self._completion_options["temperature"]}
        return defaults | super().shown_options() | {"stop": self.stops}

    def trial(self, chat: bool) -> Self:
        task = super().trial(chat)
        task._completion_options = {"n": 1}
        task._token_limit, task._pass_at, task._grammar = TRIAL_TOKENS, [], None
        task.options = self.options.replace(max_new_tokens=None)
        return task

    @property
    def metrics(self) -> list[str]:  # type: ignore[override]
        """A formula has many spellings, so on mathematics the loose match comes first."""
        has_answers = self.has_answers or self.options.turns == "all"
        matches = ["exact_match", "loose_match"][:: -1 if self._is_math else 1] * has_answers
        of_votes = [*(f"pass@{k}" for k in self._pass_at), "majority"] * self._has_votes
        return [*of_votes, *_TOOL_METRICS * self._has_calls, *matches]

    @property
    def sampling(self) -> dict[str, Any]:
        """The temperature and truncation with which its outputs are drawn."""
        return {name: value for name, value in self._completion_options.items() if name in ("temperature", *TRUNCATION)}

    @property
    def _has_votes(self) -> bool:
        return bool(self._pass_at and (self.has_answers or self.options.scorer))

    @property
    def stops(self) -> list[str]:
        """A chat or a constraint ends by itself. Plain text is cut at the first break that no answer has."""
        if "stop" in self.given:
            return [self.options.stop] if isinstance(self.options.stop, str) else list(self.options.stop)
        return [] if self.chat or self._grammar else self._line_breaks[:1]

    def _settings(self) -> list[Any]:
        options = {name: value for name, value in self._completion_options.items() if name not in CONSTRAINTS}
        options |= {"stop": self.stops, "seed": self.options.seed}
        # Earlier releases stored outputs without reading their calls.
        return [*super()._settings(), options, self._grammar, *["tool calls"] * self._has_tools]

    def _requests(self, encoder: Encoder, batch: Sequence[Encoded]) -> list[Request]:
        """Each example draws independently of the others, and alike for every checkpoint and place in the data."""
        digests = (hashlib.blake2b(f"{self.options.seed} ".encode() + item.key, digest_size=7) for item in batch)
        options = self._completion_options | {
            "stop": self.stops,
            "seed": [int.from_bytes(digest.digest()) for digest in digests],
            "max_new_tokens": [self._token_limit or encoder.prompts.context] * len(batch),
        }
        requests = encoder.requests([item.tokens for item in batch], options)
        special = encoder.tokenizer.all_special_tokens  # These are among the EOS ids now.
        stops = [stop for stop in self.stops if stop not in special]
        for idx, request in enumerate(requests):
            room = encoder.engine.layout.longest_request + 1 - len(request.tokens)
            request.max_new_tokens = min(request.max_new_tokens, room)
            # An answer may itself repeat, as a grid of zeros does.
            longest = max((len(answer.encode()) for answer in batch[idx // options["n"]].example.answers), default=0)
            loop_tokens = None if self._token_limit else max(LOOP_TOKENS, 2 * longest)
            if stops or loop_tokens:
                request.stop_condition = Ending(encoder.tokenizer, request.tokens, stops, loop_tokens)
                request.stop_interval = LOOP_CHECK_INTERVAL if loop_tokens else 0
        return requests

    def _stored(self, encoder: Encoder, example: Example, requests: Sequence[Request]) -> Record:
        tools = tool_match.implied_tools(example.tool_calls) or {**example.variables, **self.variables}.get("tools")
        samples = [self._sample(encoder, request, tools) for request in requests]
        return {"samples": samples, "filled_cache": any(sample.get("cut_by") == "cache" for sample in samples)}

    def _sample(self, encoder: Encoder, request: Request, tools: Tools | None) -> dict[str, Any]:
        output, tokens_left = completion_of(encoder.tokenizer, request, tools), request.max_new_tokens
        content = min((output.content.partition(stop)[0] for stop in self.stops), key=len, default=output.content)
        reason = "stop" if content != output.content else output.finish_reason
        sample = {
            "output": output.text[
                : None if output.tool_calls else len(output.text) - len(output.content) + len(content)
            ],
            "finish_reason": "loop" if getattr(request.stop_condition, "looped", False) else reason,
            "reasoning": output.reasoning or "",
            "content": content,
            "tool_calls": output.tool_calls,
            "room": tokens_left,
            "token_ids": output.token_ids,
        }
        if reason == "length" and request.prompt_length + tokens_left <= encoder.prompts.context:
            sample["cut_by"] = "max_new_tokens" if tokens_left == self._token_limit else "cache"
        return sample | ({"error": output.error} if reason == "error" else {})

    def _scopes(self) -> set[str]:
        conversations = {"the perplexity of conversations, or their generation"} if self.chat else set()
        return super()._scopes() | {"generated answers"} | conversations

    def _selected(self, examples: Iterable[Example]) -> Iterable[Example]:
        rows = super()._selected(examples)
        return (turn for row in rows for turn in row.each_turn()) if self.options.turns == "all" else rows

    def _check_options(self) -> None:
        super()._check_options()
        options, sampled = self.options, "samples" in self.given
        defaults = {"temperature": float(sampled), "n": options.samples}
        self._completion_options = defaults | options.given(CompletionKeywords.__annotations__.keys() - {"seed"})
        self._token_limit, self.has_open_metrics = options.max_new_tokens, bool(options.scorer)
        if not isinstance(options.judge, Judge | None):
            raise ModelingError(f"judge must be a modeling.Judge(model, rubric), not {options.judge!r:.60}.")
        if not self._completion_options["temperature"]:
            for name in self.given.keys() & {*TRUNCATION, "seed", *["samples"] * (options.samples > 1)}:
                raise ModelingError(f"{name} applies only to sampling. Give a temperature above 0.")
        if options.pass_at and not sampled:
            raise ModelingError("pass_at needs samples= (--samples).")
        if max(options.pass_at, default=0) > options.samples:
            raise ModelingError(f"pass@{max(options.pass_at)} cannot be estimated from {options.samples} samples.")
        self._pass_at = sorted({1, *options.pass_at, options.samples}) if sampled else []
        try:
            regex.compile(options.extract or "")
        except (regex.error, OverflowError, RecursionError) as error:
            raise ModelingError(f"extract is not a regular expression: {error}.") from error

    def _check_examples(self) -> None:
        self._line_breaks, self._is_math = ["\n", "\n\n"] * self.has_answers, False
        self._has_calls = any(example.tool_calls for example in self.examples)
        self._has_calls_and_text = self._has_calls and any(e.answers and not e.tool_calls for e in self.examples)
        self._has_tools = (
            self._has_calls or "tools" in self.variables or any("tools" in e.variables for e in self.examples)
        )
        if self.options.judge and self.has_images:
            if blind := next((e for e in self.examples if images_of(e) and not (e.answers or e.tool_calls)), None):
                raise ModelingError(
                    f"{self.origin}, {blind.place}: a judge is given only text, so it cannot grade an answer about "
                    "an image without a reference. Give the row an answer, or use a scorer."
                )
            self._notes.append("The judge does not see the images, and goes by the reference answers.")
        for example in chain(self.shots, self.examples):
            for answer in () if example.tool_calls else example.answers:
                self._line_breaks = [stop for stop in self._line_breaks if stop not in answer.strip()]
                is_latex = matching.is_latex(answer := matching.without_reasoning(answer))
                self._is_math = self._is_math or is_latex or "\n####" in answer
                if is_latex and not (matching.has_math_verify() or self.options.given(_OTHER_SCORES)):
                    raise ModelingError(
                        f"{self.origin}, {example.place}: the answer holds LaTeX, which math-verify compares. "
                        f"Install the extra `math`: {matching.MATH_EXTRA}"
                    )
