"""The rows that hold snapshots of recurrent state, from which a cached prefix resumes, and their eviction."""

from collections import OrderedDict

from modeling.cache.radix_tree import Node


class Snapshots:
    """A snapshot is at a branch if requests were seen to branch or resume there. Otherwise it is speculative.

    Every request that ends leaves a speculative one, so those evict the others only until they hold half the rows.
    """

    def __init__(self, first_row: int, count: int) -> None:
        self.num_protected = count - count // 2
        """No speculative snapshot evicts any of the last so many at a branch."""
        self._free_rows = list(range(first_row + count - 1, first_row - 1, -1))
        # Least recently used first.
        self._at_branch: OrderedDict[Node, None] = OrderedDict()
        self._speculative: OrderedDict[Node, None] = OrderedDict()

    @property
    def rows(self) -> list[int]:
        return [*self._free_rows, *(node.snapshot for node in (*self._at_branch, *self._speculative))]

    def add(self, node: Node, at_branch: bool) -> bool:
        """Give `node` a row. False if it is speculative and there is no room."""
        if not self._free_rows:
            evictable = (
                self._at_branch if not at_branch and len(self._at_branch) > self.num_protected else self._speculative
            )
            if not evictable and not at_branch:
                return False
            self.drop(next(iter(evictable or self._at_branch)))
        node.snapshot = self._free_rows.pop()
        (self._at_branch if at_branch else self._speculative)[node] = None
        return True

    def mark_branch(self, node: Node) -> None:
        self._forget(node)
        self._at_branch[node] = None

    def drop(self, node: Node) -> None:
        self._forget(node)
        self._free_rows.append(node.snapshot)
        node.snapshot = 0

    def _forget(self, node: Node) -> None:
        del (self._at_branch if node in self._at_branch else self._speculative)[node]
