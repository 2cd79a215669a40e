"""Bridges to other packages, each of which is imported only by its own module."""
