"""The channel file, in the layout that Double Sparsity's authors publish.

It is one JSON object. The key "model.layers.{i}.self_attn.{q|k|qk}_proj" holds a row for each head, which lists all of
the head's channels, the most important first. Other keys are ignored.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modeling.attention import AttentionSpec
from modeling.errors import ModelingError
from modeling.user_files import read_json, user_path

TYPES = ("q", "k", "qk")
VERSION_KEY, VERSION = "modeling_channels_version", 1
MAX_BYTES = 256 << 20
REMEDY = "Make one for this model with `modeling calibrate MODEL TEXT`"


def key(layer: int, kind: str) -> str:
    return f"model.layers.{layer}.self_attn.{kind}_proj"


class ChannelFile:
    """The channel orders of one type (q, k or qk) by layer, from a path or from the content of a channel file."""

    def __init__(self, source: object, kind: str) -> None:
        if not isinstance(source, str | os.PathLike | Mapping):
            raise ModelingError(f"double_sparsity needs the option channels, the path of a channel file. {REMEDY}.")
        self._name = "given as channels" if isinstance(source, Mapping) else str(source)
        content = source if isinstance(source, Mapping) else self._read(user_path(source))
        self._kind = kind
        version = content.get(VERSION_KEY, VERSION)
        if version not in range(1, VERSION + 1):
            raise self._error(f"has version {version!r}, where this release needs a number from 1 to {VERSION}")
        pattern = re.compile(rf"model\.layers\.(\d{{1,6}})\.self_attn\.{kind}_proj")
        matches = {name: pattern.fullmatch(str(name)) for name in content}
        self._tables = {int(match[1]): self._table(name, content[name]) for name, match in matches.items() if match}
        if not self._tables:
            raise self._error(f"has no key like {key(0, kind)!r}")

    def _error(self, fault: str) -> ModelingError:
        return ModelingError(f"The channel file {self._name} {fault}. {REMEDY}.")

    def _read(self, path: Path) -> Mapping[str, Any]:
        try:
            return read_json(path, MAX_BYTES)
        except ModelingError as error:
            raise ModelingError(f"The channel file {error} {REMEDY}.") from error

    def _table(self, name: str, rows: Any) -> Tensor:
        if not isinstance(rows, list) or not rows:
            raise self._error(f"has no list of rows under {name!r}")
        for index, row in enumerate(rows):
            numbers = isinstance(row, list) and all(type(channel) in (int, float) for channel in row)
            if not numbers or not row or sorted(row) != list(range(len(rows[0]))):
                raise self._error(f"does not list each channel once in row {index} of {name!r}")
        return torch.tensor(rows, dtype=torch.int64, device="cpu")

    def check_layers(self, count: int) -> None:
        if max(self._tables) >= count:
            raise self._error(f"describes layer {max(self._tables)}, but the model has {count} layers")

    def order(self, layer: int, spec: AttentionSpec) -> Tensor:
        """[KV heads, head size]: the channels of each KV head, by their mean rank among its query heads."""
        if (table := self._tables.get(layer)) is None:
            raise self._error(f"has no key {key(layer, self._kind)!r}")
        if len(table) not in (spec.heads, spec.kv_heads) or table.shape[1] != spec.head_dim:
            raise self._error(
                f"has {len(table)} heads of {table.shape[1]} channels in layer {layer}, where the model has "
                f"{spec.heads} on {spec.kv_heads} KV heads of {spec.head_dim}"
            )
        return table.argsort(1).view(spec.kv_heads, -1, spec.head_dim).sum(1).argsort(dim=1, stable=True)
