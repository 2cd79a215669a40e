"""The radix tree of the prefix cache."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from modeling.arrays import Array, common_prefix

NO_PAGES = np.zeros(0, np.int32)


@dataclass(eq=False, slots=True)
class Node:
    """A run of whole pages. `snapshot` is the row that holds the recurrent state after its last token, or 0."""

    parent: "Node | None"
    key: Hashable
    tokens: Array
    pages: Array
    locks: int = 0
    snapshot: int = 0
    children: "dict[Hashable, Node]" = field(default_factory=dict)


class RadixTree:
    """Maps (cache_salt, int32 tokens) to pages. A salt stands for the weights and adapter that made the entry.

    A lock on a node covers its whole path, and locked pages are never evicted.
    """

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.pages = 0
        self.unlocked_pages = 0
        self._top = Node(None, None, NO_PAGES, NO_PAGES)
        # Least recently used first. A path is unlocked from its leaf up, so a node always precedes its parent.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()

    def match(self, cache_salt: Hashable, tokens: Array) -> tuple[Array, dict[int, Node]]:
        """The pages of the longest cached prefix, and the nodes on it that have a snapshot, by page count.

        Nothing changes, and the result holds until the next eviction.
        """
        pages, snapshots, count = [NO_PAGES], {}, 0
        if root := self._top.children.get(cache_salt):
            for node, shared in self._walk(root, tokens):
                pages.append(node.pages[:shared])
                count += shared
                if node.snapshot and shared == len(node.pages):
                    snapshots[count] = node
        return np.concatenate(pages) if pages[2:] else pages[-1], snapshots

    def lock_root(self, cache_salt: Hashable) -> Node:
        root = self._top.children.get(cache_salt) or Node(self._top, cache_salt, NO_PAGES, NO_PAGES)
        self._top.children[cache_salt] = root
        return self._lock(root)

    def extend(self, node: Node, tokens: Array, pages: Array) -> tuple[Node, Array]:
        """Carry the lock on `node` down along `tokens`, whole pages that lie in `pages`.

        Returns the node that ends with them, and the pages that the tree already had for their start. The tree now
        owns the rest of `pages`.
        """
        found = [NO_PAGES]
        for child, shared in list(self._walk(node, tokens)):
            node = self._lock(child if shared == len(child.pages) else self._split(child, shared))
            found.append(node.pages)
        cached_pages = np.concatenate(found) if found[2:] else found[-1]
        if len(cached_pages) < len(pages):
            new_tokens = tokens[len(cached_pages) * self.page_size :].copy()
            leaf = Node(node, self._key(new_tokens), new_tokens, pages[len(cached_pages) :].copy(), locks=1)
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

    def _key(self, tokens: Array) -> bytes:
        return tokens[: self.page_size].tobytes()

    def _walk(self, node: Node, tokens: Array) -> Iterator[tuple[Node, int]]:
        """The nodes below `node` along `tokens`, each with the number of its pages that match."""
        while child := node.children.get(self._key(tokens)):
            shared = common_prefix(child.tokens, tokens) // self.page_size
            yield child, shared
            if shared < len(child.pages):
                return
            node, tokens = child, tokens[len(child.tokens) :]

    def _lock(self, node: Node) -> Node:
        if node in self._unlocked:
            del self._unlocked[node]
            self.unlocked_pages -= len(node.pages)
        node.locks += 1
        return node

    def _split(self, node: Node, pages: int) -> Node:
        """Move the first `pages` of `node` into a new parent, which the caller must lock."""
        assert node.parent is not None
        cut = pages * self.page_size
        head = Node(node.parent, node.key, node.tokens[:cut].copy(), node.pages[:pages].copy(), node.locks)
        node.parent.children[head.key] = head
        node.parent, node.tokens, node.pages = head, node.tokens[cut:], node.pages[pages:]
        node.key = self._key(node.tokens)
        head.children[node.key] = node
        if not node.locks:
            self.unlocked_pages -= pages
        return head
