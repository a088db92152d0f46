"""Keeps rollouts in flight for an asynchronous training loop.

A prompt's rollout is running, or has ended and waits to be taken. Together there are at most
`in_flight` of these beside a batch that is being gathered, so the sampler never runs far ahead.
"""

import asyncio
import inspect
import itertools
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self

from rollserve.client.asynchronous import AsyncClient
from rollserve.client.episode import AsyncEpisode
from rollserve.client.rollout import PromptLike
from rollserve.core.results import Group
from rollserve.core.seeds import derive_seed
from rollserve.core.tasks import Signal
from rollserve.errors import BadRequestError


class RolloutPool:
    """Samples a group for each of `prompts`, which may be endless, and gives them as they end.

    A group whose oldest token is over `max_staleness` versions old, or that was aborted, is sampled
    again, so long samples are not lost. One for which `keep` is false is dropped. `stale` and
    `dropped` count them. Leaving the pool cancels what still runs.

    With `play`, a group is a list of `n` episodes. `play(episode, prompt)` runs the agent in one,
    and may return its reward. The options are then those of an episode.
    """

    def __init__(
        self,
        client: AsyncClient,
        prompts: Iterable[Any],
        *,
        play: Callable[[AsyncEpisode, Any], Awaitable[float | None]] | None = None,
        in_flight: int = 64,
        max_staleness: int = 1,
        keep: Callable[[Any], bool | Awaitable[bool]] | None = None,
        **options: Any,
    ) -> None:
        if in_flight < 1 or max_staleness < 0 or "request_id" in options:
            raise BadRequestError("a pool needs in_flight > 0, max_staleness >= 0, no request_id")
        self.stale = self.dropped = 0
        self._client = client
        self._prompts = iter(prompts)
        self._in_flight = in_flight
        self._max_staleness = max_staleness
        self._keep, self._play = keep, play
        self._options = options
        self._again: deque[PromptLike] = deque()
        self._begun: dict[asyncio.Task[Any], tuple[PromptLike, int]] = {}
        """With the oldest version that it has, or may turn out to."""
        self._unchecked: deque[asyncio.Task[Any]] = deque()
        self._ready: dict[asyncio.Task[Any], None] = {}
        self._one_ended = Signal()
        self._version = 0
        self._numbers = itertools.count()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        begun, self._begun, self._ready = self._begun, {}, {}
        for task in begun:
            task.cancel()
        await asyncio.gather(*begun, return_exceptions=True)

    async def take(self, count: int, *, version: int) -> list[Any]:
        """`version` is the one just pushed. There are fewer groups only once the prompts run out.

        A prompt's error is raised here, and the pool can go on after it.
        """
        if version != self._version:
            self._version, self._ready = version, {}
            self._unchecked.extend(self._begun)
        while True:
            while self._unchecked:
                if (task := self._unchecked.popleft()) in self._begun and self._is_ready(task):
                    self._ready[task] = None
            if len(self._ready) >= count:
                break
            self._fill(self._in_flight + len(self._ready))
            if len(self._begun) == len(self._ready):
                break
            await self._one_ended.wait()
        taken = list(itertools.islice(self._ready, count))
        for task in taken:
            del self._begun[task], self._ready[task]
        if self._max_staleness:
            self._fill(self._in_flight)
        else:
            self._ready.clear()
            for task in list(self._begun):
                self._start_again(task)
        return [task.result() for task in taken]

    def _note_end(self, task: asyncio.Task[Any]) -> None:
        self._unchecked.append(task)
        self._one_ended.send()

    def _is_ready(self, task: asyncio.Task[Any]) -> bool:
        """Also clears away one that never will be."""
        oldest = promised = self._begun[task][1]
        if task.done():
            if task.exception() or task.result() is None:
                del self._begun[task]
                self.dropped += task.result() is None
                return False
            group = task.result()
            samples = [t.sample for e in group for t in e.turns] if self._play else group.samples
            oldest = min(
                (span.version for each in samples for span in each.versions),
                default=self._version if self._play else 0,
            )
        elif not self._options.get("policy"):
            return False
        if self._options.get("policy") and oldest < self._version - self._max_staleness:
            self._start_again(task)
            if promised == self._version:  # Trying again would give the same.
                raise BadRequestError(
                    f"take was given version {promised}, but the policy "
                    f"{self._options['policy']!r} gives version {oldest}"
                )
            return False
        return task.done()

    def _start_again(self, task: asyncio.Task[Any]) -> None:
        self.stale += 1
        self._again.append(self._begun.pop(task)[0])
        if not task.cancel():
            task.exception()  # The next try will show it.

    def _fill(self, size: int) -> None:
        while len(self._begun) < size:
            prompt = self._again.popleft() if self._again else next(self._prompts, None)
            if prompt is None:
                return
            self._begun[task := asyncio.create_task(self._sample(prompt))] = prompt, self._version
            task.add_done_callback(self._note_end)

    async def _sample(self, prompt: PromptLike) -> Any:
        group = await (self._play_group(prompt) if self._play else self._roll_out(prompt))
        kept = self._keep is None or self._keep(group)
        return group if (await kept if inspect.isawaitable(kept) else kept) else None

    async def _play_group(self, prompt: Any) -> list[AsyncEpisode]:
        options: Any = self._options | {"group": uuid.uuid4().hex}

        async def play_one() -> AsyncEpisode:
            assert self._play is not None
            async with self._client.episode(**options) as episode:
                if (reward := await self._play(episode, prompt)) is not None:
                    episode.reward = reward
            return episode

        try:
            async with asyncio.TaskGroup() as tasks:
                playing = [tasks.create_task(play_one()) for _ in range(options.pop("n", 1))]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [each.result() for each in playing]

    async def _roll_out(self, prompt: PromptLike) -> Group:
        options = self._options.copy()
        if (seed := options.get("seed")) is not None:
            options["seed"] = derive_seed(seed, next(self._numbers))
        while True:
            (group,) = await self._client.rollout([prompt], **options)
            causes = {each.stop_reason for each in group.samples if each.finish_reason == "abort"}
            if causes <= {"deadline"}:
                return group
