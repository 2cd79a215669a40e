"""Engines for one rank of a tensor-parallel or expert-parallel model."""
