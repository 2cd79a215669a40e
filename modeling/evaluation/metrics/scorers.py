"""Verdicts on outputs that exist already: the user's scorer, pass@k and majority vote."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from modeling.errors import ModelingError
from modeling.evaluation.data.examples import Example
from modeling.evaluation.metrics.metric import Record, samples_of


class ScorerError(ModelingError):
    """A scorer raised, or returned what is no score. `examples` has every record, with its output and no scores."""

    examples: Sequence[Record] = ()


def pass_at(k: int, samples: int, passed: int) -> float:
    """The unbiased estimate of the chance that one of k samples passes (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def scored(
    scorer: Callable[..., Any], origin: str, examples: Sequence[Example], records: Sequence[Record]
) -> list[Record]:
    """`records` with the scorer's values, which for several samples are their means."""
    results, names = list[Record](), list[str]()
    for example, record in zip(examples, records, strict=True):
        try:
            values = [_call(scorer, example, sample["output"]) for sample in samples_of(record)]
            for scores in values:
                if scores.keys() != set(names := names or list(scores)):
                    raise ScorerError(f"returned {', '.join(scores)}, but before that {', '.join(names)}.")
        except ScorerError as error:
            error.args, error.examples = (f"{origin}, {example.place}: the scorer {error}",), records
            raise
        added: dict[str, Any] = {"scores": {name: sum(value[name] for value in values) / len(values) for name in names}}
        if "samples" in record:
            pairs = zip(record["samples"], values, strict=True)
            added["samples"] = [
                {**sample, "scores": {name: scores[name] for name in names}} for sample, scores in pairs
            ]
        results.append({**record, **added})
    return results


def _call(scorer: Callable[..., Any], example: Example, output: str) -> dict[str, float]:
    try:
        result = scorer(copy.deepcopy(dict(example.row)), output)
    except Exception as error:
        raise ScorerError(f"raised {error!r:.200} on the output {output!r:.200}.") from error
    name = getattr(scorer, "__name__", "")
    named = result if isinstance(result, Mapping) else {name if name.isidentifier() else "score": result}
    values = {key: value.item() if getattr(value, "ndim", None) == 0 else value for key, value in named.items()}
    valid = (isinstance(key, str) and isinstance(value, Real) and math.isfinite(value) for key, value in values.items())
    if not values or not all(valid):
        raise ScorerError(f"returned {result!r:.80}, not a finite number or a dict of them by name.")
    return {key: float(value) for key, value in values.items()}


def votes(record: Record, sizes: Sequence[int]) -> dict[str, Any]:
    """pass@k for each k of `sizes`, and the majority vote. Of equals the earliest wins, and an empty one last."""
    samples = record["samples"]
    passed = [
        next(iter(sample["scores"].values())) >= 1 if "scores" in sample else sample["exact"] for sample in samples
    ]
    predictions = [sample["prediction"] for sample in samples]
    ((winner, _),) = Counter(list(filter(None, predictions)) or predictions).most_common(1)
    estimates = {f"pass@{k}": pass_at(k, len(samples), sum(passed)) for k in sizes}
    return estimates | {"majority": passed[predictions.index(winner)]}
