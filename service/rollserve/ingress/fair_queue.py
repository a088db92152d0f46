"""Waiting groups, in the order that gives every flow its share of the fleet's tokens.

Flows form a tree, with a level for each field of `Flow`. A node counts the tokens that its flows
have been served, and among siblings the least served goes first. A node lasts only while it has
work, and one that begins to wait is lifted to its siblings' level, so idle time earns no credit.
"""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, TypeVar

from rollserve.core.jobs import Flow

T = TypeVar("T", bound=Hashable)

# A sample that has been sent counts as this many tokens to come. Its `max_tokens` says little, and
# with no such charge, one flow would get all the room that comes free at once.
_TOKENS_TO_COME = 512


@dataclass(slots=True, eq=False)
class _Node:
    weight: float = 1.0
    served: float = 0
    """Tokens, over the weight."""
    samples: int = 0
    """Those on replicas."""
    order: float = 0
    level: float = 0
    """How much the child that was last sent had been served."""
    children: dict[Any, "_Node"] = field(default_factory=dict)
    waiting: dict[Any, Any] = field(default_factory=dict)
    """The children that have items, or in a leaf the items."""
    arrival: int = 0
    """When it began to wait, which decides among equals."""
    heaps: dict[str, list[tuple[float, int, Any]]] = field(default_factory=dict)
    """The waiting children by `order` and by `served`, among entries that have gone stale."""

    def least(self, by: str) -> "_Node":
        heap = self.heaps[by]
        while True:
            value, arrival, key = heap[0]
            child: _Node | None = self.waiting.get(key)
            if child is not None and (getattr(child, by), child.arrival) == (value, arrival):
                return child
            heapq.heappop(heap)

    def note_change(self, key: Any) -> None:
        """Of a waiting child."""
        for by in ("order", "served"):
            heap, keys = self.heaps.setdefault(by, []), [key]
            if len(heap) > 2 * len(self.waiting):
                heap[:], keys = [], list(self.waiting)
            for each in keys:
                child = self.waiting[each]
                heapq.heappush(heap, (getattr(child, by), child.arrival, each))

    def add(self, tokens: float, samples: int) -> None:
        self.served += tokens / self.weight
        self.samples += samples
        self.order = self.served + _TOKENS_TO_COME * self.samples / self.weight


_order = attrgetter("order")


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._root = _Node()
        self._arrivals = itertools.count()

    def push(self, flow: Flow, item: T) -> None:
        for parent, key, node in self._path(flow):
            if key not in parent.waiting:
                level = parent.least("served").served if parent.waiting else parent.level
                node.add(max(0, level - node.served) * node.weight, 0)
                parent.waiting[key], node.arrival = node, next(self._arrivals)
                parent.note_change(key)
        node.waiting[item] = None

    def remove(self, flow: Flow, item: T) -> None:
        path = self._path(flow)
        del path[-1][2].waiting[item]
        for parent, key, node in reversed(path):
            parent.level = node.served
            if not node.waiting:
                del parent.waiting[key]
        self._prune(path)

    def charge(self, flow: Flow, tokens: int, samples: int) -> None:
        """The flow was served `tokens`, and has `samples` more on replicas, or fewer."""
        path = self._path(flow)
        for parent, key, node in path:
            node.add(tokens, samples)
            if key in parent.waiting:
                parent.note_change(key)
        self._prune(path)

    def heads(self) -> Iterator[T]:
        """In order, the first item of each version. A version may have nowhere to go."""
        for priority in sorted(self._root.waiting):
            for caller in _in_order(self._root.waiting[priority]):
                for policy in _in_order(caller):
                    for version in _in_order(policy):
                        yield next(iter(version.least("order").waiting))

    def within_share(self, flow: Flow, samples: int, capacity: int) -> bool:
        """Whether at some level the flow would hold no more than its share of `capacity`."""
        priorities = self._root.children.items()
        if samples + sum(n.samples for key, n in priorities if key <= flow.priority) <= capacity:
            return True
        share = float(capacity)
        for depth, (parent, _, node) in enumerate(self._path(flow)[1:]):
            siblings = parent.children.values()  # Only callers have weights.
            share *= node.weight / (len(siblings) if depth else sum(e.weight for e in siblings))
            if len(parent.children) > 1 and node.samples + samples <= share:
                return True
        return False

    def _path(self, flow: Flow) -> list[tuple[_Node, Any, _Node]]:
        path, parent = [], self._root
        for key in flow.levels:
            if (node := parent.children.get(key)) is None:
                node = parent.children[key] = _Node()
            path.append((parent, key, node))
            parent = node
        path[1][2].weight = flow.share
        return path

    @staticmethod
    def _prune(path: list[tuple[_Node, Any, _Node]]) -> None:
        for parent, key, node in reversed(path):
            if node.waiting or node.samples:
                return
            del parent.children[key]


def _in_order(node: _Node) -> list[_Node]:
    return sorted(node.waiting.values(), key=_order)
