"""Functions of tensors and numbers. `reference` defines each in torch; `triton` holds twins under the same names."""
