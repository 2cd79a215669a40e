"""A spec's constants, such as RoPE frequencies and ALiBi slopes, as tensors that are uploaded once for each device."""

import torch

from modeling.arrays import upload


class Constants:
    def __init__(self) -> None:
        self._tensors: dict[tuple[tuple[float, ...], torch.device], torch.Tensor] = {}

    def __call__(self, values: tuple[float, ...], device: torch.device) -> torch.Tensor:
        if (values, device) not in self._tensors:
            self._tensors[values, device] = upload(torch.tensor(values, dtype=torch.float32, device="cpu"), device)
        return self._tensors[values, device]
