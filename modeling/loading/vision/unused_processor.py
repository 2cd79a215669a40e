"""Stands in for the part of a processor that takes video or audio, whose dependencies may be missing."""

from collections.abc import Mapping
from typing import Any, NoReturn

from transformers.utils import PushToHubMixin

from modeling.errors import ModelingError


class UnusedProcessor(PushToHubMixin):
    """Has just what transformers asks of each part when it saves a processor, as a trainer does at each checkpoint."""

    _auto_class = None
    model_input_names = ()

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings

    def to_dict(self) -> dict[str, Any]:
        return dict(self._settings)

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelingError("Video and audio are not implemented. Only text and images are.")
