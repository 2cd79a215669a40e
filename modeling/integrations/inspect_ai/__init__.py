"""Registers the model `modeling/PATH` with inspect-ai, which imports this module by its entry point."""

from inspect_ai.model import ModelAPI, modelapi


@modelapi(name="modeling")
def modeling() -> type[ModelAPI]:
    from modeling.integrations.inspect_ai.provider import ModelingAPI

    return ModelingAPI
