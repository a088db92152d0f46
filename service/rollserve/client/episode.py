"""An episode as its trainer holds it: a URL and a key for the agent, and then rows to train on."""

import os
import warnings
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping
from typing import Any, Literal, Self
from weakref import WeakKeyDictionary

from rollserve.client.endpoint import Endpoint
from rollserve.client.rollout import SamplingOptions, plain_fields
from rollserve.client.trajectory import Trajectory, trajectories_of
from rollserve.core import calls
from rollserve.core.episodes import EpisodeDetail, EpisodeInfo, Turn
from rollserve.core.seeds import derive_seed
from rollserve.errors import BadRequestError, RollserveError

Call = Callable[..., Awaitable[Any]]

_OWN_KEYS = ("ROLLSERVE_API_KEY", "ROLLSERVE_ADMIN_KEY")

_seed_uses: WeakKeyDictionary[Any, Counter[int]] = WeakKeyDictionary()


class EpisodeOptions(SamplingOptions, total=False):
    """docs/agents.md explains each."""

    policy: str | None
    group: str | None
    metadata: Mapping[str, Any] | None
    on_update: Literal["finish", "switch"]
    seconds: float
    priority: int
    keep_reasoning: bool
    chat_template_kwargs: Mapping[str, Any] | None


def count_use(client: object, seed: int) -> int:
    """How many conversations or episodes a client has begun with this seed before."""
    uses = _seed_uses.setdefault(client, Counter())
    uses[seed] += 1
    return uses[seed] - 1


def opening_fields(client: object, options: Mapping[str, Any]) -> dict[str, Any]:
    sampling = plain_fields(options)
    own = {name: sampling.pop(name) for name in calls.OpenEpisode.model_fields.keys() & sampling}
    if isinstance(seed := sampling.get("seed"), int):
        sampling["seed"] = derive_seed(seed, count_use(client, seed))
    return own | {"sampling": sampling}


class _Episode:
    def __init__(self, call: Call, endpoint: Endpoint) -> None:
        self.info: EpisodeInfo
        self.key = self.url = ""
        """Only an episode that was opened here has these."""
        self.reward: float | None = None
        """Closing the episode stores it."""
        self.turns: list[Turn] = []
        self._call = call
        self._endpoint = endpoint
        self._trajectories: list[Trajectory] | None = None

    @property
    def id(self) -> str:
        return self.info.episode_id

    @property
    def env(self) -> dict[str, str]:
        """It also blanks this process's own keys, which the agent must not inherit."""
        urls = {"OPENAI_BASE_URL": f"{self.url}/v1", "ANTHROPIC_BASE_URL": self.url}
        keys = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], self.key)
        return urls | keys | {name: "" for name in _OWN_KEYS if name in os.environ}

    @property
    def trajectories(self) -> list[Trajectory]:
        """One for each branch, with the episode's reward as it is now."""
        if self._trajectories is None:
            raise BadRequestError("the episode is still open; close it first")
        for each in self._trajectories:
            each.reward = self.reward
        return self._trajectories

    async def _open(self, fields: dict[str, Any]) -> None:
        opened = await self._call(calls.OpenEpisode, **fields)
        self.info, self.key = EpisodeInfo(**dict(opened)), opened.key
        self.url = self._endpoint.rest_url(opened.port)

    async def _find(self, episode_id: str) -> None:
        await self._take(await self._call(calls.GetEpisode, episode_id=episode_id))

    async def _close(self, reward: float | None, aborted: bool) -> None:
        reward = self.reward if reward is None else reward
        fields = {"reward": None if reward is None else float(reward), "aborted": aborted}
        await self._take(await self._call(calls.CloseEpisode, episode_id=self.id, **fields))

    async def _leave(self, error: BaseException | None) -> None:
        """After an error it is closed as aborted, and a failure to do so hides nothing."""
        try:
            if self.info.closed_at is None or self.reward != self.info.reward:
                await self._close(None, aborted=error is not None)
        except RollserveError:
            if error is None:
                raise

    async def _take(self, found: EpisodeDetail) -> None:
        turns = found.turns
        while len(turns) < found.turn_count:
            more = await self._call(
                calls.GetEpisode, episode_id=found.episode_id, first_turn=len(turns)
            )
            turns += more.turns
        self.info, self.reward, self.turns = EpisodeInfo(**dict(found)), found.reward, turns
        if turns and not any(turn.trainable for turn in turns):
            warnings.warn(
                "the agent forced a format in every turn, so none has a loss", stacklevel=1
            )
        self._trajectories = trajectories_of(self.info, turns)


class AsyncEpisode(_Episode):
    """`Episode` for asyncio. It opens with `async with`, or when it is awaited."""

    def __init__(self, call: Call, endpoint: Endpoint, fields: dict[str, Any] | None) -> None:
        super().__init__(call, endpoint)
        self._unopened = fields

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._unopened is not None:
            await self._open(self._unopened)
            self._unopened = None
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self._leave(error)

    async def close(self, reward: float | None = None, *, aborted: bool = False) -> None:
        await self._close(reward, aborted)


class Episode(_Episode):
    """Give an agent its `url` and `key`, or its `env`. Leaving the block closes it."""

    def __init__(
        self, call: Call, endpoint: Endpoint, run: Callable[[Coroutine[Any, Any, None]], None]
    ) -> None:
        super().__init__(call, endpoint)
        self._run = run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._run(self._leave(error))

    def close(self, reward: float | None = None, *, aborted: bool = False) -> None:
        """Its key stops working, and it has its `trajectories`. Again, it changes the reward."""
        self._run(self._close(reward, aborted))
