"""Scores of outputs that exist already: the user's scorer, pass@k and majority vote."""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, cast

from modeling.errors import ModelingError
from modeling.evaluation.data.examples import Example
from modeling.evaluation.metrics.metric import Record, samples_of

MAX_SCORE = 1e100
"""Sums of larger scores could overflow."""
_PARTS = ("content", "reasoning")
"""The fields of a record that a scorer gets if it names them."""


class ScorerError(ModelingError):
    """A scorer raised, or returned what is no score. `examples` has every record, with its output and no scores."""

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

    def scored(self, example: Example, record: Record) -> Record:
        """`record` with the scorer's values, which for several samples are their means."""
        values = [self._call(example, sample) for sample in samples_of(record)]
        added: dict[str, Any] = {"scores": {name: sum(v[name] for v in values) / len(values) for name in self._names}}
        if "samples" in record:
            pairs = zip(record["samples"], values, strict=True)
            added["samples"] = [{**sample, "scores": scores} for sample, scores in pairs]
        return {**record, **added}

    def _call(self, example: Example, sample: Record) -> dict[str, float]:
        failure = f"{self._origin}, {example.place}: the scorer"
        try:
            arguments = [copy.deepcopy(dict(example.row)), *[sample["output"]] * self._takes_output]
            result = self._function(*arguments, **{name: sample[name] for name in self._keywords})
        except (Exception, SystemExit) as error:  # Generated code that a scorer runs may call exit().
            raise ScorerError(f"{failure} raised {error!r:.200} on the output {sample['output']!r:.200}.") from error
        name = getattr(self._function, "__name__", "")
        named = result if isinstance(result, Mapping) else {name if name.isidentifier() else "score": result}
        values = {key: value.item() if getattr(value, "ndim", None) == 0 else value for key, value in named.items()}
        if any(isinstance(value, Real) and MAX_SCORE < abs(cast(float, value)) < math.inf for value in values.values()):
            raise ScorerError(f"{failure} returned a number beyond the limit of {MAX_SCORE:g}.")
        if not values or not all(isinstance(key, str) and _is_finite(value) for key, value in values.items()):
            raise ScorerError(f"{failure} returned {result!r:.80}, not a finite number or a dict of them by name.")
        self._names = self._names or list(values)
        if values.keys() != set(self._names):
            raise ScorerError(f"{failure} returned {', '.join(values)}, but before that {', '.join(self._names)}.")
        return {key: float(values[key]) for key in self._names}


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def pass_at(k: int, samples: int, passed: int) -> float:
    """The unbiased estimate of the chance that one of k samples passes (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def votes(record: Record, sizes: Sequence[int], match: str) -> dict[str, Any]:
    """pass@k for each k of `sizes`, and the majority vote. Without a scorer, the field `match` says what passes.

    Of predictions with equal votes the earliest wins. An empty one wins only if there is no other.
    """
    samples = record["samples"]
    passed = [next(iter(sample["scores"].values())) >= 1 if "scores" in sample else sample[match] for sample in samples]
    predictions = [sample["prediction"] for sample in samples]
    ((winner, _),) = Counter(list(filter(None, predictions)) or predictions).most_common(1)
    estimates = {f"pass@{k}": pass_at(k, len(samples), sum(passed)) for k in sizes}
    return estimates | {"majority": passed[predictions.index(winner)]}
