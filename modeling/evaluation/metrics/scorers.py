"""Scores of outputs that exist already: the user's scorer, pass@k and majority vote."""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, cast

from modeling.errors import ModelingError
from modeling.evaluation.data.examples import Example
from modeling.evaluation.metrics.concurrency import as_finished, is_async, result_of
from modeling.evaluation.metrics.metric import Record, mean_of_scored, samples_of
from modeling.evaluation.spool import spooled

MAX_SCORE = 1e100
"""Sums of larger scores could overflow."""
ASYNC_CALLS = 32
"""The calls of an async scorer that run at once."""
_PARTS = ("content", "reasoning", "tool_calls")
"""The fields of a record that a scorer gets if it names them."""


class ScorerError(ModelingError):
    """A scorer or a judge failed. `examples` has every record, with its output and no scores."""

    examples: Sequence[Record] = ()


class Scorer:
    """Calls the user's function with a row, the whole output, and the parts of the output that it names."""

    def __init__(self, function: Callable[..., Any], origin: str) -> None:
        self._function, self._origin = function, origin
        self._names: list[str] = []
        parameters: list[inspect.Parameter] = []
        with suppress(TypeError, ValueError):  # Some built-in functions have no signature.
            parameters = list(inspect.signature(function).parameters.values())
        self._keywords = [parameter.name for parameter in parameters[1:] if parameter.name in _PARTS]
        self._takes_output = len(parameters) < 2 or parameters[1].name not in _PARTS
        if not self._takes_output and any(parameter.name == "output" for parameter in parameters):
            self._keywords.append("output")

    def scored(self, examples: Sequence[Example], records: Sequence[Record]) -> Sequence[Record]:
        """The records with the scorer's values, which for several samples are their means, and with its reasons."""
        calls = ((e, sample) for e, record in zip(examples, records, strict=True) for sample in samples_of(record))
        if is_async(self._function):
            finished = dict(as_finished(self._call, calls, ASYNC_CALLS))
            results = [finished[index] for index in range(len(finished))]
        else:
            results = list(map(self._call, calls))
        if not self._names:
            raise ScorerError(f"{self._origin}: the scorer returned None for every output.")
        remaining = iter(results)
        return spooled(self._with_scores(record, remaining) for record in records)

    def _with_scores(self, record: Record, results: Iterator[tuple[Mapping[str, Any], str | None]]) -> Record:
        samples = []
        for sample in samples_of(record):
            values, reason = next(results)
            added = {"scores": {name: values.get(name) for name in self._names}}
            samples.append({**sample, **added, **({} if reason is None else {"reason": reason})})
        if "samples" not in record:
            return samples[0]
        means = {name: mean_of_scored(sample["scores"][name] for sample in samples) for name in self._names}
        return {**record, "scores": means, "samples": samples}

    def _call(self, call: tuple[Example, Record]) -> tuple[dict[str, float | None], str | None]:
        example, sample = call
        failure = f"{self._origin}, {example.place}: the scorer"
        try:
            arguments = [copy.deepcopy(dict(example.row)), *[sample["output"]] * self._takes_output]
            keywords = {name: copy.deepcopy(sample[name]) for name in self._keywords}
            result = result_of(self._function(*arguments, **keywords))
        except (Exception, SystemExit) as error:  # Generated code that a scorer runs may call exit().
            raise ScorerError(f"{failure} raised {error!r:.200} on the output {sample['output']!r:.200}.") from error
        score, reason = _split_reason(result)
        if score is None:
            return {}, reason
        name = getattr(self._function, "__name__", "")
        named = score if isinstance(score, Mapping) else {name if name.isidentifier() else "score": score}
        values = {key: value.item() if getattr(value, "ndim", None) == 0 else value for key, value in named.items()}
        if any(isinstance(value, Real) and MAX_SCORE < abs(cast(float, value)) < math.inf for value in values.values()):
            raise ScorerError(f"{failure} returned a number beyond the limit of {MAX_SCORE:g}.")
        if not values or not all(isinstance(k, str) and (v is None or _is_finite(v)) for k, v in values.items()):
            raise ScorerError(
                f"{failure} returned {result!r:.80}, not a finite number, None or a dict of them by name."
            )
        self._names = self._names or list(values)
        if values.keys() != set(self._names):
            raise ScorerError(f"{failure} returned {', '.join(values)}, but before that {', '.join(self._names)}.")
        return {key: None if value is None else float(value) for key, value in values.items()}, reason


def _split_reason(result: Any) -> tuple[Any, str | None]:
    """A reason comes as (score, reason), or in a dict of scores under "reason"."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], str | None):
        return result
    if isinstance(result, Mapping) and isinstance(result.get("reason", 0), str | None):
        return {key: value for key, value in result.items() if key != "reason"} or None, result["reason"]
    return result, None


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def scorer_notes(records: Sequence[Record]) -> list[str]:
    left_out = Counter(name for record in records for name, value in record["scores"].items() if value is None)
    return [
        f"{name} leaves out {n} of {len(records)} examples, where the scorer gave None." for name, n in left_out.items()
    ]


def pass_at(k: int, samples: int, passed: int) -> float:
    """The unbiased estimate of the chance that one of k samples passes (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def votes(record: Record, sizes: Sequence[int], match: str) -> dict[str, Any]:
    """pass@k for each k of `sizes`, and the majority vote. Without a scorer, the field `match` says what passes.

    Of predictions with equal votes the earliest wins. An empty one wins only if there is no other.
    """
    samples = record["samples"]
    if "scores" in record:
        samples = [sample for sample in samples if next(iter(sample["scores"].values())) is not None]
        passed = [next(iter(sample["scores"].values())) >= 1 for sample in samples]
    else:
        passed = [sample.get("tool_match", sample.get(match)) for sample in samples]
    if not samples:
        return {}
    predictions = [sample["prediction"] for sample in samples]
    ((winner, _),) = Counter(list(filter(None, predictions)) or predictions).most_common(1)
    estimates = {f"pass@{k}": pass_at(k, len(samples), sum(passed)) for k in sizes if k <= len(samples)}
    return estimates | {"majority": passed[predictions.index(winner)]}
