"""Checks a backend against a float64 definition. In a plug-in's tests: `check_backend("mine").require()`."""

from modeling.testing.cases import Cases, Draw
from modeling.testing.check import Report, check_backend

__all__ = ["Cases", "Draw", "Report", "check_backend"]
