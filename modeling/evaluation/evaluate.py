"""Runs a task on a model, and keeps a record of each example."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

from tqdm.auto import tqdm

from modeling.api.language_model import LanguageModel, internals
from modeling.errors import ModelingError
from modeling.evaluation.data.images import pictures
from modeling.evaluation.data.rows import Data
from modeling.evaluation.metrics.metric import Record, metric_named
from modeling.evaluation.splitting import share_out
from modeling.evaluation.tasks import read_task
from modeling.evaluation.tasks.drift import Policy, drift
from modeling.evaluation.tasks.encoding import Encoder
from modeling.evaluation.tasks.task import Task
from modeling.options.evaluation import EvaluationKeywords

EXAMPLES_A_CALL = {"cpu": 16, "other": 512}
"""Few enough for the progress bar to move, and enough to fill the device."""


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
    records = task.judged(records)
    names = [*records[0].get("scores", ()), *task.metrics, *["drift"] * ("kl" in records[0])]
    metrics = {name: metric_named(name, records).value(records) for name in names}
    return Evaluation(task.kind, metrics, records, [*task.notes, *notes])


def evaluate(
    lm: LanguageModel, data: Data, *, progress: bool = False, **options: Unpack[EvaluationKeywords]
) -> Evaluation:
    """Evaluate `lm`, with the adapter that is active now, on a file, a data set or a list of examples."""
    task = read_task(data, options)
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
        with everyone.together("evaluate"):  # No example may be refused after others have been computed.
            encoder = Encoder(task, lm, held)
            encoded = dict(encoder.encode(shares[dp_rank]))
        for start in range(0, max(map(len, shares)), size):
            batch = {index: encoded.pop(index) for index in shares[dp_rank][start : start + size]}
            with everyone.together("evaluate"):
                try:
                    computed = _records(task, encoder, batch, reference) if batch else {}
                finally:
                    engine.meet("evaluate")
                held.check_unchanged()
            for of_rank in everyone.gather("evaluate", computed):
                records |= of_rank
            bar.update(len(records) - bar.n)
    ordered = [records[index] for index in range(len(task.examples))]
    notes = dict.fromkeys(note for of_rank in everyone.gather("evaluate", encoder.notes) for note in of_rank)
    return ordered, [*notes, *task.doubts(ordered)]


def _records(task: Task, encoder: Encoder, batch: dict[int, Any], reference: Policy | None) -> dict[int, Record]:
    records, spans = zip(*task.run(encoder, batch), strict=True)
    policy = Policy(internals(encoder.lm).engine, encoder.prompts.adapter)
    drifts = drift(policy, reference, spans, encoder.prompts.images) if reference else [{}] * len(batch)
    complete: dict[int, Record] = {}
    for index, record, kl in zip(batch, records, drifts, strict=True):
        example = task.examples[index]
        images = {"images": [picture.name for picture in pictures(example)]} if task.has_images else {}
        complete[index] = {"place": example.place, **record, **kl, **images}
    return complete
