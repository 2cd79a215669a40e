"""Brings a row of a sweep or a comparison into a `SharedModel`, in this process or on a replica."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from modeling.api.language_model import internals
from modeling.errors import ModelingError
from modeling.evaluation.runner import LocalModel, Reference
from modeling.evaluation.sweep.checkpoints import Checkpoint
from modeling.evaluation.sweep.shared_model import SharedModel
from modeling.evaluation.sweep.tokenizers import RunTokenizers
from modeling.loading.source import Source
from modeling.options.loading import LoadOptions
from modeling.parallel.process_group import ALONE, RankLost, Ranks


def replica_base(options: LoadOptions, rows: Sequence[Checkpoint]) -> tuple[SharedModel, Sequence[Checkpoint]]:
    """What a replica keeps. The rows arrive together and once, since `SharedModel` knows them by identity."""
    return SharedModel(options), rows


class RowLoader(NamedTuple):
    number: int
    """Of the row."""
    tokenizer: Any
    has_images: bool
    processor: Source | None
    drift_key: str | None
    """With one, the first row is loaded too, as the reference."""
    reference_tokenizers: RunTokenizers
    reference_source: Source

    def on_replica(self, base: tuple[SharedModel, Sequence[Checkpoint]]) -> LocalModel:
        return self.load(*base, ALONE)

    def load(self, model: SharedModel, rows: Sequence[Checkpoint], all_ranks: Ranks) -> LocalModel:
        row = rows[self.number]
        with all_ranks.fail_together(row.name):
            lm = model.load_checkpoint(row, self.tokenizer)
            if self.has_images:
                adapters = internals(lm).adapters
                adapters.set_processor(adapters.stored_processor(self.processor))
        if not self.drift_key:
            return LocalModel(lm)
        try:
            with all_ranks.fail_together(row.name):
                tokenizer, _ = self.reference_tokenizers.of(self.reference_source)
                return LocalModel(lm, Reference(self.drift_key, model.load_reference(rows[0], tokenizer)))
        except RankLost:
            raise
        except ModelingError as error:
            return LocalModel(lm, notes=[f"Drift was not measured. {error}"])
