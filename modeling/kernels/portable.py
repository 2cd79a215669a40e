"""The switch that keeps a card to the kernels that every card can run."""

import os

import torch

PORTABLE = os.environ.get("MODELING_PORTABLE_KERNELS") == "1"
"""Treat any card as the least of NVIDIA's since Ampere. Like Triton's own switches, it holds for the process."""


def runs_hopper_kernels(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and not torch.version.hip
    return nvidia and not PORTABLE and torch.cuda.get_device_capability(device)[0] == 9
