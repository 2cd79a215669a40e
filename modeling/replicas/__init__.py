"""Copies of a model on Ray, which is imported only when they are asked for."""
