"""Where state lives: pools, their sizes, page allocation and the radix tree."""

from modeling.cache.pools import Pool

__all__ = ["Pool"]
