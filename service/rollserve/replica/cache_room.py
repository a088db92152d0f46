"""Holds episodes back between their turns, when together they do not fit in the KV cache.

Otherwise each would evict the next one's blocks during its tool call, and every turn would compute
its whole history again. Here an episode is any prompt that goes on from where a sample ended, so
it needs no name. Invariants:

- A first turn never waits, and a turn that has begun is never stopped.
- Episodes get room by priority, then in turns among callers, and then oldest first.
- The first of them always has room, and none waits longer than `_LONGEST_WAIT_SECONDS`.
- Room is kept through a tool call only while turns keep coming. A client that waits for all of its
  episodes before any goes on would otherwise leave the engine idle.
- With slow tools, those that have room leave the engine idle. Others then go on as fast as it can
  compute their whole histories again, until running turns fill most of the cache.
"""

import asyncio
import itertools
import math
import statistics
import time
from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from rollserve.core.jobs import Flow, GroupJob
from rollserve.core.tasks import wait_at_most

# The rest of the cache is for first turns, and for the blocks of episodes that have ended.
_SHARE = 0.8
# One that waits goes on only once this much of that would be in use, since the others still grow.
_RESUME = 0.85
_LIKELY_TOKENS = 512
# A sample's end is known again by this many of its last tokens, up to a multiple of that number.
_MARK_TOKENS = 16
_REMEMBERED_ENDS, _REMEMBERED_PAUSES = 32_768, 256
# Nothing tells that an episode is over. It counts as such after a pause longer than this share are.
_PATIENCE = 0.95
# Or once no turn has come in the time for this many.
_MISSED_TURNS, _SHORTEST_QUIET_SECONDS = 8, 0.25
_REVIEW_SECONDS = 0.05
# Of the fastest prefill seen, what an engine keeps up beside its decoding and on long histories.
_LASTING_SPEED = 0.8
# With this much of the room in turns that run, decoding keeps the engine busy.
_BUSY_SHARE = 0.8
# Well below the ten minutes after which OpenAI's and Anthropic's clients give up.
_LONGEST_WAIT_SECONDS = 300.0

_Mark = tuple[str | None, int, bytes]


@dataclass(eq=False, slots=True)
class _Episode:
    number: int
    shared_tokens: int | None = None
    """What its first turn found in the cache, and so has in common with others."""
    tokens: int = 0
    flow: Flow = field(default_factory=Flow)
    turns: int = 0
    """How many wait or run. With none, it is in a tool call or over."""
    waits: bool = False
    ended_at: float = 0.0
    has_room: asyncio.Event | None = None
    """None until its second turn."""


class _PrefillSpeed:
    """The most tokens a second that were computed since a moment when no prompt was waiting."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.fastest = 0.0
        self._clock, self._prompts, self._tokens, self._since = clock, 0, 0, 0.0

    def begin(self) -> None:
        if not self._prompts:
            self._tokens, self._since = 0, self._clock()
        self._prompts += 1

    def end(self, computed_tokens: int) -> None:
        self._prompts -= 1
        self._tokens += computed_tokens
        if seconds := self._clock() - self._since:
            self.fastest = max(self.fastest, self._tokens / seconds)


@dataclass(slots=True)
class Turn:
    """What a group tells of itself as it runs."""

    episode: _Episode
    tails: dict[int, tuple[int, "array[int]"]]
    """By sample, its length and its last tokens."""
    prefill: _PrefillSpeed | None = None
    """Set from its beginning until its first token."""

    def note(self, sample: int, tokens: "array[int]", cached_tokens: int) -> None:
        length, tail = self.tails[sample]
        if self.prefill is not None:
            self.prefill.end(length - cached_tokens)
            self.prefill = None
        self.tails[sample] = length + len(tokens), (tail + tokens)[-2 * _MARK_TOKENS :]
        if self.episode.shared_tokens is None:
            self.episode.shared_tokens = cached_tokens


class CacheRoom:
    def __init__(
        self, tokens: int, tokens_per_sample: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """As `EngineBuild` has them."""
        self._room = _SHARE * tokens or math.inf
        self._tokens_per_sample, self._clock = tokens_per_sample, clock
        self._numbers = itertools.count()
        self._ends: OrderedDict[_Mark, _Episode] = OrderedDict()
        self._open: set[_Episode] = set()
        self._tokens = 0
        """Of the open episodes."""
        self._pauses: deque[float] = deque(maxlen=_REMEMBERED_PAUSES)
        self._speed = _PrefillSpeed(clock)
        self._busy_until = -math.inf
        """When the engine would be done with the turns that have begun, if it had no cache."""
        self._reviewed_at = self._turn_came_at = -math.inf
        self._reviewing: asyncio.TimerHandle | None = None

    def demand(self) -> float:
        """How many such caches the open episodes would fill."""
        self._review()
        return self._tokens / self._room

    @asynccontextmanager
    async def turn(self, job: GroupJob) -> AsyncIterator[Turn]:
        prompt, episode = (
            job.prompt.token_ids,
            None if job.sampling.only_scores else self._find(job),
        )
        last = prompt[-2 * _MARK_TOKENS :]
        tails = {e.index: (len(prompt) + len(e.generated), last + e.generated) for e in job.samples}
        turn = Turn(episode or _Episode(next(self._numbers)), tails)
        turn.episode.turns += 1
        try:
            if episode is not None:
                has_room = self._ask(episode, job)
                episode.waits = True
                await wait_at_most(has_room, _LONGEST_WAIT_SECONDS)
                self._begin(episode)
            turn.prefill = self._speed
            turn.prefill.begin()
            yield turn
            self._remember(turn, job.terms.cache_salt)
        finally:
            if turn.prefill is not None:
                turn.prefill.end(0)
            turn.episode.turns -= 1
            turn.episode.waits = False
            turn.episode.ended_at = self._clock()

    def _find(self, job: GroupJob) -> _Episode | None:
        prompt, salt = job.prompt.token_ids, job.terms.cache_salt
        for end in range(len(prompt) // _MARK_TOKENS * _MARK_TOKENS, 0, -_MARK_TOKENS):
            if found := self._ends.pop(
                (salt, end, prompt[end - _MARK_TOKENS : end].tobytes()), None
            ):
                self._turn_came_at = self._clock()
                self._pauses.append(self._turn_came_at - found.ended_at)
                return found
        return None

    def _remember(self, turn: Turn, salt: str | None) -> None:
        for place, (length, tail) in enumerate(turn.tails.values()):
            beyond = length % _MARK_TOKENS
            mark = tail[: len(tail) - beyond][-_MARK_TOKENS:].tobytes()
            # Each further sample of a group may go on by itself.
            own = _Episode(next(self._numbers), length, ended_at=self._clock()) if place else None
            self._ends[salt, length - beyond, mark] = own or turn.episode
        while len(self._ends) > _REMEMBERED_ENDS:
            self._ends.popitem(last=False)

    def _ask(self, episode: _Episode, job: GroupJob) -> asyncio.Event:
        each = min(job.max_tokens, _LIKELY_TOKENS) + self._tokens_per_sample
        tokens = max(0, len(job.prompt) - (episode.shared_tokens or 0)) + each * len(job.samples)
        self._tokens += tokens - episode.tokens
        episode.tokens, episode.flow = tokens, job.terms.flow
        episode.has_room = episode.has_room or asyncio.Event()
        self._open.add(episode)
        if self._tokens <= self._room:
            episode.has_room.set()
        elif self._clock() - self._reviewed_at > _REVIEW_SECONDS or not self._reviewing:
            self._review()
        return episode.has_room

    def _begin(self, episode: _Episode) -> None:
        """The engine counts as at most one whole cache behind."""
        if episode.waits and (speed := _LASTING_SPEED * self._speed.fastest):
            now = self._clock()
            done_at = max(now, self._busy_until) + episode.tokens / speed
            self._busy_until = min(done_at, now + self._room / speed)
        episode.waits = False

    def _review(self) -> None:
        self._reviewed_at = self._clock()
        self._close_silent()
        by_caller: Counter[str] = Counter()
        places = {}
        for episode in sorted(self._open, key=lambda each: (each.flow.priority, each.number)):
            by_caller[episode.flow.caller] += episode.tokens
            places[episode] = (
                episode.flow.priority,
                by_caller[episode.flow.caller] / episode.flow.share,
            )
        used = 0
        for episode in sorted(places, key=places.__getitem__):
            assert episode.has_room is not None
            room = self._room * (1 if episode.has_room.is_set() else _RESUME)
            fits = not used or used + episode.tokens <= room or self._tokens <= self._room
            (episode.has_room.set if fits else episode.has_room.clear)()
            used += episode.tokens
        self._fill_idle_time()
        if self._reviewing is not None:
            self._reviewing.cancel()
        later = asyncio.get_running_loop().call_later
        self._reviewing = later(_REVIEW_SECONDS, self._review) if used > self._room else None

    def _fill_idle_time(self) -> None:
        """With one turn each of those without room, by priority and then the longest wait."""
        waiting = (each for each in self._open if each.waits)
        running = sum(each.tokens for each in self._open if each.turns and not each.waits)
        for episode in sorted(waiting, key=lambda each: (each.flow.priority, each.ended_at)):
            assert episode.has_room is not None
            is_behind = self._busy_until > self._reviewed_at + _REVIEW_SECONDS
            if is_behind or running > _BUSY_SHARE * self._room:
                return
            running += episode.tokens
            self._begin(episode)
            if not episode.has_room.is_set():
                episode.has_room.set()  # That wakes the turn which waits now, and no later one.
                episode.has_room.clear()

    def _close_silent(self) -> None:
        if not (paused := [each for each in self._open if not each.turns]):
            return
        now, patience = self._clock(), sorted(self._pauses)[int(_PATIENCE * len(self._pauses))]
        between_turns = statistics.fmean(self._pauses) / len(paused)
        quiet = now - self._turn_came_at > max(
            _SHORTEST_QUIET_SECONDS, _MISSED_TURNS * between_turns
        )
        for episode in paused:
            if quiet or now - episode.ended_at > patience:
                self._open.remove(episode)
                self._tokens -= episode.tokens
                episode.tokens, episode.has_room = 0, None
