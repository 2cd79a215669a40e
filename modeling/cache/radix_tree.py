"""The radix tree of the prefix cache."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from modeling.arrays import Array, common_prefix

NO_PAGES = np.zeros(0, np.int32)


@dataclass(eq=False, slots=True)
class Node:
    """A run of whole pages. `snapshot` is the row that holds the recurrent state after its last token, or 0."""

    parent: "Node | None"
    key: Hashable
    tokens: bytes
    """int32. Most comparisons find a whole node, which takes bytes a tenth of the time of an array."""
    pages: Array
    locks: int = 0
    snapshot: int = 0
    children: "dict[Hashable, Node]" = field(default_factory=dict)


Path: TypeAlias = list[tuple[Node, int]]
"""Nodes from the top down, each with the number of its pages that match. Only the last may match in part."""


def _as_bytes(tokens: Array) -> bytes:
    return tokens.astype(np.int32, copy=False).tobytes()


def pages_on(path: Path) -> Array:
    pages = [node.pages[:shared] for node, shared in path]
    return np.concatenate(pages) if pages[1:] else pages[0] if pages else NO_PAGES


class RadixTree:
    """Maps (cache_salt, int32 tokens) to pages. A salt stands for the weights and adapter that made the entry.

    A lock on a node covers its whole path, and locked pages are never evicted.
    """

    def __init__(self, page_size: int) -> None:
        self._page_bytes = 4 * page_size
        self.pages = 0
        self.unlocked_pages = 0
        self._top = Node(None, None, b"", NO_PAGES)
        # Least recently used first. A path is unlocked from its leaf up, so a node always precedes its parent.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()

    def match(self, cache_salt: Hashable, tokens: Array) -> Path:
        """The longest cached prefix. Nothing changes, and the result holds until something does."""
        root = self._top.children.get(cache_salt)
        return self._walk(root, _as_bytes(tokens)) if root else []

    def lock(self, cache_salt: Hashable, path: Path, pages: int) -> Node:
        """Lock and return the node that ends after the first `pages` of a match."""
        if not (root := self._top.children.get(cache_salt)):
            root = self._top.children[cache_salt] = Node(self._top, cache_salt, b"", NO_PAGES)
        return self._descend(self._lock(root), path, pages)

    def extend(self, node: Node, tokens: Array, pages: Array) -> tuple[Node, Array]:
        """Carry the lock on `node` down along `tokens`, whole pages that lie in `pages`.

        Returns the node that ends with them, and the pages that the tree already had for their start. The tree now
        owns the rest of `pages`.
        """
        new_tokens, cached_pages = _as_bytes(tokens), NO_PAGES
        if path := self._walk(node, new_tokens):
            cached_pages = pages_on(path)
            node, new_tokens = self._descend(node, path, len(pages)), new_tokens[len(cached_pages) * self._page_bytes :]
        if new_tokens:
            leaf = Node(node, new_tokens[: self._page_bytes], new_tokens, pages[len(cached_pages) :].copy(), 1)
            node.children[leaf.key] = leaf
            self.pages += len(leaf.pages)
            node = leaf
        return node, cached_pages

    def unlock(self, node: Node) -> None:
        while node.parent is not None:
            node.locks -= 1
            if not node.locks:
                self._unlocked[node] = None
                self.unlocked_pages += len(node.pages)
            node = node.parent

    def unlocked_under(self, matches: Callable[[Node], bool]) -> list[Node]:
        """The unlocked nodes that are `matches` or lie below one, each before its parent."""
        nodes = [(root, matches(root)) for root in self._top.children.values()]
        for node, matched in nodes:
            nodes.extend((child, matched or matches(child)) for child in node.children.values())
        return [node for node, matched in reversed(nodes) if matched and not node.locks]

    def roots(self, matches: Callable[[Hashable], bool]) -> set[Node]:
        """The first nodes of the salts that are `matches`."""
        return {root for cache_salt, root in self._top.children.items() if matches(cache_salt)}

    def evict(self, node: Node | None = None) -> Node:
        """Remove and return a leaf, by default the least recently used. Its pages and snapshot become the caller's."""
        node = node or next(iter(self._unlocked))
        del self._unlocked[node]
        assert node.parent is not None and not node.children
        del node.parent.children[node.key]
        self.pages -= len(node.pages)
        self.unlocked_pages -= len(node.pages)
        return node

    def _walk(self, node: Node, tokens: bytes) -> Path:
        path: Path = []
        start = 0
        while child := node.children.get(tokens[start : start + self._page_bytes]):
            if not tokens.startswith(child.tokens, start):
                shared = common_prefix(
                    np.frombuffer(child.tokens, np.int32), np.frombuffer(tokens, np.int32, -1, start)
                )
                return [*path, (child, 4 * shared // self._page_bytes)]
            path.append((child, len(child.pages)))
            node, start = child, start + len(child.tokens)
        return path

    def _descend(self, node: Node, path: Path, pages: int) -> Node:
        """Carry the lock on `node` down `path`, for no more than `pages`."""
        for child, shared in path:
            if not (shared := min(shared, pages)):
                break
            node, pages = (
                self._lock(child if shared == len(child.pages) else self._split(child, shared)),
                pages - shared,
            )
        return node

    def _lock(self, node: Node) -> Node:
        if node in self._unlocked:
            del self._unlocked[node]
            self.unlocked_pages -= len(node.pages)
        node.locks += 1
        return node

    def _split(self, node: Node, pages: int) -> Node:
        """Move the first `pages` of `node` into a new parent, which the caller must lock."""
        assert node.parent is not None
        cut = pages * self._page_bytes
        head = Node(node.parent, node.key, node.tokens[:cut], node.pages[:pages].copy(), node.locks)
        node.parent.children[head.key] = head
        node.parent, node.tokens, node.pages = head, node.tokens[cut:], node.pages[pages:]
        node.key = node.tokens[: self._page_bytes]
        head.children[node.key] = node
        if not node.locks:
            self.unlocked_pages -= pages
        return head
