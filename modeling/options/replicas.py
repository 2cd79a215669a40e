"""The option that spreads work over copies of the model."""

from typing import Annotated

from typing_extensions import TypedDict

from modeling.options.definition import Count, model_of, option
from modeling.options.loading import PretrainedKeywords


class ReplicaKeywords(TypedDict, total=False):
    replicas: Annotated[
        Count | None, option(None, "Run so many copies of the model on Ray, one on each GPU", le=1 << 12)
    ]


class ModelSourceKeywords(ReplicaKeywords, PretrainedKeywords, total=False):
    """For a call that is given a hub id or a folder in place of a loaded model."""


ReplicaOptions = model_of(ReplicaKeywords)
