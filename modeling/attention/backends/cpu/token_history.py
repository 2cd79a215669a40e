"""Each token's preceding ids, which need no kernel."""

from modeling.attention.backends.reference.token_history import TokenHistory

__all__ = ["TokenHistory"]
