"""Quantised weights: what a config declares, how each format stores them, and which layers hold them packed."""
