"""Which replica draws a group: one that has its prompt cached, unless that one is overloaded."""

import asyncio
import zlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from rollserve.core.tasks import Signal

_BLOCK_TOKENS = 32
_REMEMBERED_BLOCKS = 2**18
# A cached prompt is worth this share of the mean load, and this many sequences beyond that.
_SLACK_SHARE = 0.5
_SLACK_SEQUENCES = 16
_NEWCOMER_SECONDS = 0.1


@dataclass(slots=True)
class Load:
    samples: int = 0
    tokens: int = 0
    """The most that those samples may yet draw."""


@dataclass(frozen=True, slots=True)
class Route:
    """What the choice of a replica goes by."""

    prompt: Sequence[int]
    cache: object
    """Prompts share cached tokens only if this is equal."""
    home: str | None
    """Ingresses do not see each other's choices, but all send one `home` to the same replica."""
    load: Load
    home_is_guess: bool = False
    """Then a replica that is known to have some of the prompt comes first."""


class Placement:
    def __init__(self, replica: str, total: Load, on_room: Callable[[], None]) -> None:
        self.replica = replica
        self._total = total
        self._own = Load()
        self._on_room = on_room

    def set_load(self, load: Load) -> None:
        self._total.samples += load.samples - self._own.samples
        self._total.tokens += load.tokens - self._own.tokens
        if load.samples < self._own.samples:
            self._on_room()
        self._own = load


class Router:
    """Groups wait here, in order, while every replica is full, so a newcomer has work at once."""

    def __init__(self, replicas: Callable[[], Sequence[str]]) -> None:
        self.waiting_samples = 0
        self._replicas = replicas
        self._loads: dict[str, Load] = {}
        self._holders: OrderedDict[int, frozenset[str]] = OrderedDict()  # least recent first
        self._shunned: set[str] = set()
        self._entrance = asyncio.Lock()
        self._room = Signal()

    @property
    def busy(self) -> bool:
        return bool(self.waiting_samples) or any(load.samples for load in self._loads.values())

    @asynccontextmanager
    async def place(
        self, route: Route, full_at: int, check: Callable[[], None] = lambda: None
    ) -> AsyncIterator[Placement]:
        """A replica with `full_at` samples takes no more. `check` may end a wait by raising."""
        self.waiting_samples += route.load.samples
        try:
            async with self._entrance:
                while not (free := self._with_room(full_at)):
                    check()
                    await self._room.wait(_NEWCOMER_SECONDS)
        finally:
            self.waiting_samples -= route.load.samples
        replica = self._choose(route, free) if len(self._loads) > 1 else free[0]
        self._loads[replica] = total = self._loads.pop(replica)  # Last in line among equals.
        placement = Placement(replica, total, self._room.send)
        placement.set_load(route.load)
        try:
            yield placement
        finally:
            placement.set_load(Load())

    def shun(self, replica: str) -> None:
        """It is leaving, though Serve still lists it."""
        self._shunned.add(replica)

    def _with_room(self, full_at: int) -> list[str]:
        """Those that were chosen longest ago come first."""
        present = set(self._replicas())
        self._shunned &= present
        present -= self._shunned
        if present != self._loads.keys():
            kept = {
                key: load for key, load in self._loads.items() if key in present or load.samples
            }
            new = {key: Load() for key in sorted(present - kept.keys())}
            self._loads = new | kept
        return [
            key for key, load in self._loads.items() if key in present and load.samples < full_at
        ]

    def _choose(self, route: Route, free: list[str]) -> str:
        blocks = _block_keys(route)
        cached = self._cached_shares(blocks)
        if route.home is not None and not (route.home_is_guess and cached):
            cached[max(self._replicas(), key=lambda key: _weight(route.home, key))] = 1.0
        mean = sum(self._loads[key].tokens for key in free) / len(free)
        slack = _SLACK_SHARE * mean + _SLACK_SEQUENCES * route.load.tokens / route.load.samples
        replica = min(free, key=lambda key: self._loads[key].tokens - slack * cached.get(key, 0))
        self._remember(blocks, replica)
        return replica

    def _cached_shares(self, blocks: list[int]) -> dict[str, float]:
        """By replica, the share of the prompt that it has been sent before."""
        shares: dict[str, float] = {}
        deeper: frozenset[str] = frozenset()
        for count in range(len(blocks), 0, -1):
            holders = self._holders.get(blocks[count - 1], deeper)
            if holders != deeper:
                shares = dict.fromkeys(holders, count / len(blocks)) | shares
                deeper = holders
        return shares

    def _remember(self, blocks: list[int], replica: str) -> None:
        alone = frozenset([replica])
        for block in reversed(blocks):
            holders = self._holders.pop(block, alone)
            if replica not in holders:
                holders = holders.intersection(self._loads) | alone
            self._holders[block] = holders
        while len(self._holders) > _REMEMBERED_BLOCKS:
            self._holders.popitem(last=False)


def _block_keys(route: Route) -> list[int]:
    """One key for each whole block, standing for all of the prompt up to its end."""
    keys, key = [], hash(route.cache)
    for end in range(_BLOCK_TOKENS, len(route.prompt) + 1, _BLOCK_TOKENS):
        keys.append(key := hash((key, *route.prompt[end - _BLOCK_TOKENS : end])))
    return keys


def _weight(home: str | None, replica: str) -> int:
    """Rendezvous hashing. Python's hash of a tuple of integers is the same in every process."""
    return hash((zlib.crc32(ascii(home).encode()), zlib.crc32(replica.encode())))
