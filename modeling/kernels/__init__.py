"""Functions of tensors and numbers. `reference` defines each in torch, and `triton` implements it for GPUs."""
