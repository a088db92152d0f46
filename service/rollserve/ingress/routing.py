"""Which replica gets a group: one that has its prompt cached, unless that one is overloaded."""

import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from rollserve.core.inputs import ModelInput
from rollserve.core.requests import Prompt

_BLOCK_TOKENS = 32
_REMEMBERED_BLOCKS = 2**18
# A cached prompt is worth this share of the mean load, and this many sequences beyond that.
_SLACK_SHARE = 0.5
_SLACK_SEQUENCES = 16
_HOME_CHARACTERS = 65_536


@dataclass(slots=True)
class Load:
    samples: int = 0
    tokens: int = 0
    """The most that those samples may yet generate."""


@dataclass(frozen=True, slots=True)
class Route:
    """What the choice of a replica goes by."""

    prompt: ModelInput
    cache: object
    """Prompts share cached tokens only if this is equal."""
    home: str | None
    """Ingresses do not see each other's choices, but all send one `home` to the same replica."""
    load: Load
    home_is_guess: bool = False
    """Then a replica that is known to have some of the prompt comes first."""


def find_home(prompt: Prompt, tokens: ModelInput, alone: bool) -> tuple[str | None, bool]:
    """A `Route`'s home, and whether it is a guess. A sample is `alone` in its request."""
    if prompt.session is not None or not alone:
        return prompt.session, False
    # The rest of its group, and its later turns, may come by themselves to other ingresses.
    if prompt.messages is None:
        return str(zlib.crc32(tokens.fingerprint())), True
    opening = takewhile(lambda message: message["role"] != "assistant", prompt.messages)
    return str([each.get("content") for each in opening])[-_HOME_CHARACTERS:], False


class Router:
    def __init__(self, replicas: Callable[[], Sequence[str]]) -> None:
        self._replicas = replicas
        self._loads: dict[str, Load] = {}  # chosen longest ago first
        self._holders: OrderedDict[int, frozenset[str]] = OrderedDict()  # least recent first
        self._shunned: set[str] = set()

    def loads(self) -> dict[str, Load]:
        """Of the replicas that take groups. Those that were chosen longest ago come first."""
        present = set(self._replicas())
        self._shunned &= present
        present -= self._shunned
        if present != self._loads.keys():
            kept = {
                key: load for key, load in self._loads.items() if key in present or load.samples
            }
            new = {key: Load() for key in sorted(present - kept.keys())}
            self._loads = new | kept
        return {key: load for key, load in self._loads.items() if key in present}

    def choose(self, route: Route, free: list[str]) -> str:
        replica = self._choose(route, free) if len(self._loads) > 1 else free[0]
        self._loads[replica] = self._loads.pop(replica)
        return replica

    def add_load(self, replica: str, load: Load, sign: int) -> None:
        total = self._loads.setdefault(replica, Load())
        total.samples += sign * load.samples
        total.tokens += sign * load.tokens

    def shun(self, replica: str) -> None:
        """It is leaving, though Serve still lists it."""
        self._shunned.add(replica)

    def _choose(self, route: Route, free: list[str]) -> str:
        blocks = _block_keys(route)
        cached = self._cached_shares(blocks)
        if route.home is not None and not (route.home_is_guess and cached):
            cached[max(self._replicas() or free, key=lambda key: _weight(route.home, key))] = 1.0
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
    keys, key, ids = [], hash(route.cache), route.prompt.fingerprint()
    for end in range(_BLOCK_TOKENS, len(route.prompt) + 1, _BLOCK_TOKENS):
        keys.append(key := hash((key, ids[end - _BLOCK_TOKENS : end].tobytes())))
    return keys


def _weight(home: str | None, replica: str) -> int:
    """Rendezvous hashing. Python's hash of a tuple of integers is the same in every process."""
    return hash((zlib.crc32(ascii(home).encode()), zlib.crc32(replica.encode())))
