"""The argument of `evaluate` and `batch` that is a loaded model, or names one."""

import os
from collections.abc import Mapping
from typing import Any

from modeling.api.language_model import Internals, LanguageModel
from modeling.errors import ModelingError
from modeling.lora.base import model_or_adapter
from modeling.options.loading import LoadOptions
from modeling.options.replicas import ReplicaOptions


def model_source(model: object, options: Mapping[str, Any]) -> tuple[LoadOptions, int | None]:
    """The options with which `model` is or was loaded, and the number of replicas. `options` are given for these."""
    given = dict(options)
    replicas = ReplicaOptions(replicas=given.pop("replicas", None)).replicas
    if isinstance(model, str | os.PathLike):
        checked = LoadOptions(**given)
        if replicas:  # A wrong name is refused before Ray starts.
            model_or_adapter(model, checked)
        return checked, replicas
    if not isinstance(model, LanguageModel):
        raise ModelingError(f"The model must be a LanguageModel, a hub id or a folder, not {model!r:.60}.")
    if replicas:
        raise ModelingError("Each replica loads the model itself, so replicas= needs a hub id or a folder.")
    for name in given:
        raise ModelingError(f"{name} applies to loading, and this model is loaded already.")
    return Internals(model).adapters.options, None
