"""The option that spreads work over copies of the model."""

from typing import Annotated

from typing_extensions import TypedDict

from modeling.options.definition import Count, option


class ReplicaKeywords(TypedDict, total=False):
    replicas: Annotated[
        Count | None, option(None, "Run so many copies of the model on Ray, one on each GPU", le=1 << 12)
    ]
