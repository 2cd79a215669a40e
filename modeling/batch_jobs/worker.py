"""What one loaded model does with a batch job's rows."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias

from modeling.api.call_queue import CallQueue, PendingCall
from modeling.api.calls import Call
from modeling.api.completion import Completion
from modeling.api.language_model import Internals, LanguageModel
from modeling.api.text.chat_template import take_template_variables
from modeling.errors import ModelingError
from modeling.evaluation.data.examples import Example
from modeling.evaluation.identity import model_key
from modeling.options.batch import RowGenerationKeywords
from modeling.options.sampling import ToolKeywords

Piece: TypeAlias = Sequence[tuple[int, Example]]
"""Rows that are handed out together, each with its number."""
Results: TypeAlias = dict[int, dict[str, Any]]
"""What finished rows add to their columns, by number."""
Outcome: TypeAlias = Results | BaseException
"""An exception ends the whole job."""

CALL_ROWS = 32
"""Few enough to be encoded or decoded within one step of a GPU."""
_PARTS = ("output_reasoning", "output_content", "output_tool_calls")
_PROBE = "Hello"


def result_names(options: Any) -> set[str]:
    """The keys that a line's result may have."""
    if options.task != "generate":
        return {"output", "error", *["output_label"] * (options.task == "classify")}
    asked = [name for name in ("logprobs", "top_logprobs") if getattr(options, name)]
    return {"output", "finish_reason", "error", *_PARTS, *asked, *["token_ids"] * bool(asked)}


def row_seed(seed: int, row: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed} {row}".encode(), digest_size=7).digest())


def generated(samples: Sequence[Completion]) -> dict[str, Any]:
    """A row's result. With several samples each value is a list, but for the error."""
    columns: dict[str, list[Any]] = {
        "output": [sample.text for sample in samples],
        "finish_reason": [sample.finish_reason for sample in samples],
    }
    if any(sample.content != sample.text for sample in samples):
        columns["output_reasoning"] = [sample.reasoning for sample in samples]
        columns["output_content"] = [sample.content for sample in samples]
    if any(sample.tool_calls for sample in samples):
        columns["output_tool_calls"] = [sample.tool_calls for sample in samples]
    for name in ("logprobs", "top_logprobs"):
        if getattr(samples[0], name) is not None:
            columns["token_ids"] = [sample.token_ids for sample in samples]
            columns[name] = [getattr(sample, name) for sample in samples]
    error = next(({"error": sample.error} for sample in samples if sample.error), {})
    return error | (columns if len(samples) > 1 else {name: values[0] for name, values in columns.items()})


def results_of(outcome: Outcome) -> Results:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


class Worker:
    """Runs rows through the model's own calls, a few at a time. If such a call fails, each of its rows runs alone."""

    def __init__(self, lm: LanguageModel, options: Any) -> None:
        self._lm, self._model, self._options = lm, Internals(lm), options
        self._adapter = lm.active_adapter
        if lm.tokenizer is None:
            raise ModelingError("A batch job needs a tokenizer, and this model has none.")
        names = RowGenerationKeywords.__annotations__.keys() - ToolKeywords.__annotations__.keys()
        self._generation = options.given(names)
        self._variables = take_template_variables(options.given(ToolKeywords.__annotations__))
        by_default = options.task == "generate" and bool(lm.tokenizer.chat_template or self._variables)
        self._chat = by_default if options.chat is None else options.chat
        self._working_inputs: set[bool] = set()
        """Whether conversations (True) and plain prompts (False) have been seen to work."""

    def key(self) -> str:
        """Equal for models that give equal rows. A job may go on with another GPU."""
        with self._model.hold() as locked:
            return model_key(self._lm, locked, "image" in self._lm.input_modalities, any_machine=True)

    def run(self, pieces: Iterator[Piece]) -> Generator[Results, None, None]:
        """Results as they come, computed in this thread. Reading pieces and using results overlap with the steps."""
        outcomes, exhausted = deque[Outcome](), False

        def feed() -> bool:
            nonlocal exhausted
            piece = next(pieces, None)
            exhausted = piece is None
            self.start(piece or (), queue.add, outcomes.append)
            return not exhausted

        with closing(CallQueue(self._model.engine, catch_up_seconds=0.1)) as queue:
            while queue or not exhausted:
                for _ in queue.work(feed):
                    while outcomes:
                        yield results_of(outcomes.popleft())
                queue.wait()

    def start(self, piece: Piece, add: Callable[[PendingCall], None], deliver: Callable[[Outcome], None]) -> None:
        """`add` takes the calls, and `deliver` gets each row's outcome from the thread that runs them."""
        alike: dict[Any, list[tuple[int, Example]]] = defaultdict(list)
        for index, example in piece:
            alike[bool(example.messages), repr(example.variables)].append((index, example))
        for rows in alike.values():
            for start in range(0, len(rows), CALL_ROWS):
                self._start(rows[start : start + CALL_ROWS], add, deliver)

    def _start(self, rows: Piece, add: Callable[[PendingCall], None], deliver: Callable[[Outcome], None]) -> None:
        def on_end(outcome: Outcome) -> None:
            if not isinstance(outcome, ModelingError):
                deliver(outcome)
            elif len(rows) > 1:
                for row in rows:
                    self._start([row], add, deliver)
            else:
                add(PendingCall(self._probe(rows[0][1]), partial(after_probe, outcome)))

        def after_probe(error: ModelingError, of_probe: BaseException | None) -> None:
            message = re.sub(r"\b(prompt|conversation|text|input) 0\b", r"the \1", str(error), count=1)
            deliver(of_probe or {rows[0][0]: {"error": message}})

        add(PendingCall(self._results(rows), on_end))

    def _probe(self, failed: Example) -> Call[None]:
        """What fails for the simplest input too is no fault of a row, but of the options or the model."""
        is_chat = bool(failed.messages)
        if is_chat not in self._working_inputs:
            turns = ({"role": "user", "content": _PROBE},) if is_chat else ()
            yield from self._results([(0, Example("", (), _PROBE, turns))])
            self._working_inputs.add(is_chat)

    def _results(self, rows: Piece) -> Call[Results]:
        first, task = rows[0][1], self._options.task
        is_chat = bool(first.messages or self._chat)
        inputs = [list(example.opening) if is_chat else example.prompt for _, example in rows]
        results: Sequence[dict[str, Any]]
        if task == "generate":
            results = yield from self._generate(rows, inputs, is_chat)
        elif task == "embed":
            vectors = yield from self._model.embed(inputs, self._adapter, None, self._options.prompt_name)
            results = [{"output": vector} for vector in vectors.tolist()]
        else:
            logits = yield from self._model.classify(inputs, self._adapter)
            results = [{"output": values, **self._label(values)} for values in logits.tolist()]
        self._working_inputs.add(bool(first.messages))
        return {index: result for (index, _), result in zip(rows, results, strict=True)}

    def _generate(self, rows: Piece, inputs: Sequence[Any], is_chat: bool) -> Call[list[dict[str, Any]]]:
        options, count = dict(self._generation), self._options.n
        if self._options.temperature:
            options["seed"] = [row_seed(self._options.seed, index) for index, _ in rows]
        if is_chat:
            options["chat_template_kwargs"] = {**rows[0][1].variables, **self._variables}
        found = yield from (self._model.chat if is_chat else self._model.complete)(inputs, self._adapter, options)
        return [generated(found[start : start + count]) for start in range(0, len(found), count)]

    def _label(self, logits: list[float]) -> dict[str, str]:
        names = self._lm.config.id2label
        is_named = len(logits) == len(names) > 1
        return {"output_label": names[logits.index(max(logits))]} if is_named else {}
