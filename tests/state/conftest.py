from tests.support.stateful import stateful

__all__ = ["stateful"]
