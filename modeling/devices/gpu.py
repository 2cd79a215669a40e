"""What CUDA and XPU devices share: Triton where it works, and a dtype for cards without bfloat16."""

import warnings
from functools import cached_property

import torch

from modeling.devices.base import Device
from modeling.devices.queued import fall_back
from modeling.kernels.availability import triton_problem


class Gpu(Device):
    backends = ("triton", "torch")
    numbered = True
    asynchronous = True

    @cached_property
    def kernels(self) -> str:
        if problem := triton_problem(self.torch):
            warnings.warn(
                f"Layers and attention run in plain torch, which is slower: {problem}. Triton needs "
                "sm80 or later, a C compiler and Python.h. Pass triton=False to choose torch without this warning.",
                stacklevel=2,
            )
        return "reference" if problem else "triton"

    def turn_off_triton(self) -> None:
        self.kernels = "reference"

    def choose_dtype(self, asked: torch.dtype | None, stored: torch.dtype) -> tuple[torch.dtype, str]:
        """bfloat16 that is asked for is emulated by torch."""
        if asked is None and stored == torch.bfloat16 and (reason := self.lacks_bfloat16()):
            return fall_back(torch.float16, reason)
        return super().choose_dtype(asked, stored)
