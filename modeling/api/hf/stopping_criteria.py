"""The stopping criteria of transformers that the options of `generate` stand for, and how they are asked."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from modeling import checks
from modeling.api.hf.generation_config import GenerateSettings
from modeling.api.hf.logits_processors import describe, make_hooks, with_custom
from modeling.api.text.detokenizer import checked_stops
from modeling.arrays import Array
from modeling.errors import ModelingError

_STOP_STRINGS: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()
"""For each tokenizer, its last stop strings and size, with their criterion. Making one sorts the whole vocabulary."""


def stopping_criteria(settings: GenerateSettings, model_tokenizer: Any) -> list[Any]:
    if not any(map(settings.is_set, ("max_time", "stop_strings", "stopping_criteria"))):
        return []
    from transformers.generation.stopping_criteria import MaxTimeCriteria, StopStringCriteria

    def stop_at(strings: Any) -> Any:
        if (tokenizer := model_tokenizer if settings["tokenizer"] is None else settings["tokenizer"]) is None:
            raise ModelingError("stop_strings need a tokenizer, and this model has none. Pass tokenizer=.")
        stops = checked_stops("stop_strings", strings)
        key, criterion = _STOP_STRINGS.get(tokenizer, (None, None))
        if key != (stops, len(tokenizer)):
            _STOP_STRINGS[tokenizer] = (stops, len(tokenizer)), (criterion := StopStringCriteria(tokenizer, stops))
        return criterion

    makers = {"max_time": lambda value: MaxTimeCriteria(checks.positive("max_time", value)), "stop_strings": stop_at}
    return with_custom(make_hooks(settings, makers), settings, "stopping_criteria")


def should_stop(
    criteria: Sequence[Any], host_ids: Array, device_ids: Callable[[], Tensor], scores: tuple[Tensor, ...] | None
) -> Array:
    """For each row, whether a criterion ends it. The built-in ones get the host's ids, and so wait for no device."""
    from transformers.generation.stopping_criteria import MaxTimeCriteria, StopStringCriteria

    stop = np.zeros(len(host_ids), bool)
    for criterion in criteria:
        if type(criterion) is StopStringCriteria and not _may_end_string(criterion, host_ids[:, -1]):
            continue
        is_built_in = type(criterion) in (MaxTimeCriteria, StopStringCriteria)
        answer = criterion(torch.from_numpy(host_ids) if is_built_in else device_ids(), scores)
        if isinstance(answer, str | None) or np.shape(answer) not in ((), (1,), stop.shape):
            raise ModelingError(f"A stopping criterion returned {describe(answer)}, not a bool or one for each row.")
        stop |= torch.as_tensor(answer).bool().cpu().numpy()
    return stop


def _may_end_string(criterion: Any, tokens: Array) -> bool:
    """Whether one of `tokens` overlaps the end of a stop string, by the criterion's own table."""
    table = criterion.embedding_vec.cpu().numpy()
    overlaps = table[tokens.clip(max=len(table) - 1), criterion.max_valid_positions * criterion.num_stop_strings : -1]
    return bool((overlaps > 0).any())
