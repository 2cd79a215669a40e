"""The two sides of an image-text wrapper: its language model, and the vision tower, which is all the rest."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from modeling.fallback.handover import spell_ids


def is_within(name: str, paths: Sequence[str]) -> bool:
    return any(name == path or name.startswith(f"{path}.") for path in paths)


def _language_modules(network: Any) -> list[Any]:
    head = getattr(network, "score", None) or network.get_output_embeddings()
    return [network.get_decoder(), network.get_input_embeddings(), head]


def tower_owners(network: Any) -> list[Any]:
    """The modules that have `get_image_features`. The last is the one that the forward pass calls."""
    return [part for part in (network, network.base_model) if hasattr(part, "get_image_features")]


def tower_paths(network: Any) -> tuple[str, ...]:
    """The largest modules, and the parameters, that hold no part of the language model."""
    language = _language_modules(network)

    def outside(module: nn.Module, prefix: str) -> Iterator[str]:
        if module in language:
            return
        yield from (prefix + name for name, held in (module._parameters | module._buffers).items() if held is not None)
        for name, child in module.named_children():
            if any(part in language for part in child.modules()):
                yield from outside(child, f"{prefix}{name}.")
            elif child.state_dict():
                yield prefix + name

    return tuple(outside(network, ""))


def remove_tower(network: nn.Module, paths: Sequence[str]) -> None:
    for path in paths:
        parent, _, name = path.rpartition(".")
        setattr(network.get_submodule(parent), name, None)


def remove_language_weights(network: Any) -> None:
    """Leave what the wrapper needs until it calls its decoder."""
    embedding = network.get_input_embeddings()
    width = embedding.weight.shape[1]
    for module in (part for whole in _language_modules(network) for part in whole.modules()):
        module._parameters, module._buffers = dict.fromkeys(module._parameters), dict.fromkeys(module._buffers)

    embedding.forward = lambda ids: spell_ids(ids, width, network.dtype)
