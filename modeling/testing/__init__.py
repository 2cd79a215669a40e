"""Checks a backend against a float64 definition. In a plug-in's tests: `check_backend("mine").require()`."""

from modeling.testing.check import Report, check_backend

__all__ = ["Report", "check_backend"]
