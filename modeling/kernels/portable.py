"""The switch that turns off the kernels and settings which only Hopper GPUs can run."""

import os

import torch

PORTABLE = os.environ.get("MODELING_PORTABLE_KERNELS") == "1"
"""Treat any NVIDIA GPU as the smallest Ampere one. Like Triton's switches, this holds for the whole process."""


def runs_hopper_kernels(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and not torch.version.hip
    return nvidia and not PORTABLE and torch.cuda.get_device_capability(device)[0] == 9
