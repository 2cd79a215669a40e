"""The result of `generate` while it grows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.api.hf.generation_config import GenerateSettings
from modeling.api.hf.stopping_criteria import should_stop
from modeling.arrays import Array, upload


class Sequences:
    """The padded [batch, length] result, which grows by a column at a time and runs the caller's callbacks."""

    def __init__(self, ids: Tensor, count: int, settings: GenerateSettings, criteria: Sequence[Any]) -> None:
        self._all = torch.cat([ids, ids.new_full((len(ids), count), settings.pad)], 1)
        self._on_host = self._all.cpu().numpy()
        self._width = self._uploaded = ids.shape[1]
        self._settings, self._criteria, self._eos = settings, criteria, np.array(settings.eos)
        self.finished, self.new_tokens = np.zeros(len(ids), bool), 0
        self.scores: tuple[Tensor, ...] | None = None
        self.logits: tuple[Tensor, ...] | None = None
        if settings["return_dict_in_generate"]:
            self.scores, self.logits = (() if settings[name] else None for name in ("output_scores", "output_logits"))

    @property
    def ids(self) -> Tensor:
        """On the prompt's device, which gets new columns only when they are asked for."""
        if self._uploaded < self._width:
            new, self._uploaded = slice(self._uploaded, self._width), self._width
            upload(self._on_host[:, new].copy(), self._all.device, into=self._all[:, new])
        return self._all[:, : self._width]

    @property
    def host_ids(self) -> Array:
        return self._on_host[:, : self._width]

    def append(self, tokens: Array) -> None:
        self._on_host[:, self._width] = column = np.where(self.finished, self._settings.pad, tokens)
        self._width, self.new_tokens = self._width + 1, self.new_tokens + 1
        if (streamer := self._settings["streamer"]) is not None:
            streamer.put(torch.from_numpy(column))
        self.finished |= (tokens[:, None] == self._eos).any(1)
        if self._criteria:
            self.finished |= should_stop(self._criteria, self.host_ids, lambda: self.ids, self.scores)
