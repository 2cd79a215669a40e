"""The rows that hold snapshots of recurrent state, from which a cached prefix resumes, and their eviction."""

from collections import OrderedDict

from modeling.cache.radix_tree import Node


class Snapshots:
    """A snapshot is wanted if requests were seen to branch or resume there. Otherwise it is a guess, that one may.

    Every request that ends makes a guess, so guesses push out wanted snapshots only until they hold half the rows.
    """

    def __init__(self, first_row: int, count: int) -> None:
        self.safe = count - count // 2
        """No guess pushes out any of the last so many wanted snapshots."""
        self._spare = list(range(first_row + count - 1, first_row - 1, -1))
        # Least recently used first.
        self._wanted: OrderedDict[Node, None] = OrderedDict()
        self._guesses: OrderedDict[Node, None] = OrderedDict()

    @property
    def rows(self) -> list[int]:
        return [*self._spare, *(node.snapshot for node in (*self._wanted, *self._guesses))]

    def add(self, node: Node, wanted: bool) -> bool:
        """Give `node` a row. False if it is a guess that there is no room for."""
        if not self._spare:
            losers = self._wanted if not wanted and len(self._wanted) > self.safe else self._guesses
            if not losers and not wanted:
                return False
            self.drop(next(iter(losers or self._wanted)))
        node.snapshot = self._spare.pop()
        (self._wanted if wanted else self._guesses)[node] = None
        return True

    def want(self, node: Node) -> None:
        self._forget(node)
        self._wanted[node] = None

    def drop(self, node: Node) -> None:
        self._forget(node)
        self._spare.append(node.snapshot)
        node.snapshot = 0

    def _forget(self, node: Node) -> None:
        del (self._wanted if node in self._wanted else self._guesses)[node]
