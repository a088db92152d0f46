"""A chat of several turns whose tokens never drift, and its trajectory for a trainer."""

import copy
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar, Unpack, cast

from pydantic import Field

from rollserve.client.asynchronous import AsyncClient
from rollserve.client.episode import count_use
from rollserve.client.images import with_urls
from rollserve.client.rollout import Groups, RolloutOptions, plain_fields
from rollserve.client.synchronous import Client
from rollserve.client.trajectory import Trajectory
from rollserve.core.requests import image_urls
from rollserve.core.results import Sample
from rollserve.core.schema import Output, parse
from rollserve.core.seeds import derive_seed
from rollserve.errors import BadRequestError, UnavailableError

C = TypeVar("C", Client, AsyncClient)
Said = str | Mapping[str, Any]
"""A message, or the text of a user's."""
_Asked = tuple[dict[str, Any], RolloutOptions]

_HOLD_SECONDS = 600.0


class _State(Output):
    """Users store this, so a field may be added with a default, and none changed."""

    follow: bool
    prompt: dict[str, Any]
    options: dict[str, Any]
    branch: list[int]
    """Tells its seeds from those of other episodes and forks."""
    forks: int = 0
    session: str = Field(default_factory=lambda: uuid.uuid4().hex)
    versions: dict[str, str] = {}
    """By policy, the version of its first turn."""
    messages: list[dict[str, Any]] = []
    spoken: list[dict[str, Any]] = []
    """The messages that the trajectory stands for."""
    samples: list[Sample] = []
    trajectory: Trajectory = Field(default_factory=Trajectory)
    turn_start: int = 0


class _Turns(Generic[C]):
    def __init__(
        self,
        client: C,
        *,
        follow: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        episode: int | None = None,
        **options: Unpack[RolloutOptions],
    ) -> None:
        if not follow and options.get("on_update", "finish") != "finish":
            raise BadRequestError("a conversation that stays on one version needs on_update finish")
        if episode is None and (seed := options.get("seed")) is not None:
            episode = count_use(client, seed)
        self._client: C = client
        self._state: _State = _State(
            follow=follow,
            prompt={"tools": tools, "chat_template_kwargs": chat_template_kwargs, "parse": "all"},
            options=plain_fields(options),
            branch=[episode] if episode else [],
        )

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self._state.messages

    @messages.setter
    def messages(self, messages: list[dict[str, Any]]) -> None:
        self._state.messages = messages

    @property
    def samples(self) -> list[Sample]:
        return self._state.samples

    @property
    def trajectory(self) -> Trajectory:
        return self._state.trajectory

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin._client, twin._state = self._client, self._state.model_copy(deep=True)
        return twin

    def __deepcopy__(self, _: object) -> Self:
        return self.__copy__()

    def fork(self) -> Self:
        """A copy that goes its own way, also under a seed."""
        self._state.forks += 1
        twin = copy.copy(self)
        twin._state.branch, twin._state.forks = [*self._state.branch, -self._state.forks], 0
        return twin

    def state_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return self._state.model_dump(mode="json")

    @classmethod
    def from_state_dict(cls, client: C, state: Mapping[str, Any]) -> Self:
        made = cls(client)
        made._state = parse(_State, copy.deepcopy(state), "state")
        return made

    def _ask_reply(self, said: Iterable[Said], own: RolloutOptions) -> _Asked:
        state, options = self._state, self._options(own)
        messages = state.messages + [
            {"role": "user", "content": each} if isinstance(each, str) else dict(with_urls(each))
            for each in said
        ]
        new = messages[len(state.spoken) :]
        if state.samples and any(message.get("role") == "assistant" for message in new):
            raise BadRequestError(
                "after the first reply, the assistant's turns are the model's own"
            )
        prefix = state.trajectory.token_ids or None
        return state.prompt | {"messages": messages, "required_prefix_token_ids": prefix}, options

    def _ask_more(self, given: str | Sequence[int] | None, own: RolloutOptions) -> _Asked:
        state, options = self._state, self._options(own)
        if not state.samples or len(state.messages) > len(state.spoken):
            raise BadRequestError("the last message is not the assistant's; call reply")
        if given is None and state.samples[-1].finish_reason == "stop":
            raise BadRequestError("the turn has ended by itself; call reply or extend")
        prompt = {"token_ids": state.trajectory.token_ids, "turn_start": state.turn_start}
        return state.prompt | prompt | {
            "continuation": given,
            "images": image_urls(state.spoken),
        }, options

    def _options(self, own: RolloutOptions) -> RolloutOptions:
        state = self._state
        if state.messages[: len(state.spoken)] != state.spoken:
            raise BadRequestError(
                "earlier messages were edited, but the model has seen their tokens; fork before a "
                "turn to try another, or begin a new conversation with the edited messages"
            )
        options = {"hold_seconds": 0 if state.follow else _HOLD_SECONDS} | state.options | own
        if (policy := options.get("policy")) in state.versions:
            options["policy"] = state.versions[policy]
        if options.get("n", 1) != 1:
            raise BadRequestError("a conversation has one sample; make several for a group")
        if (seed := options.get("seed")) is not None:
            options["seed"] = derive_seed(seed, len(state.samples), *state.branch)
        return cast(RolloutOptions, options)

    def _prompts(self, asked: _Asked) -> list[dict[str, Any]]:
        return [asked[0] | {"session": self._state.session}]

    def _take(self, asked: _Asked, groups: Groups) -> dict[str, Any]:
        """Nothing changes before this, so a turn that failed can be tried again."""
        state, group = self._state, groups[0]
        prompt, policy = asked[0], asked[1].get("policy")
        if not group.prompt_token_ids:
            raise UnavailableError(
                "the rollout ended before its prompt was read; try the turn again"
            )
        sample = group.samples[0]
        state.trajectory._add(group.prompt_token_ids[len(state.trajectory.token_ids) :], sample)
        if policy and groups.metadata and not (state.follow or groups._newest_only):
            state.versions.setdefault(policy, f"{policy.partition('@')[0]}@{min(groups.metadata)}")
        state.samples.append(sample)
        if "messages" in prompt:
            state.turn_start = len(group.prompt_token_ids)
            state.spoken = copy.deepcopy(prompt["messages"])
            state.spoken.append({})
        if sample.token_ids or "messages" in prompt:
            state.spoken[-1] = copy.deepcopy(sample.message or {})
        state.messages = copy.deepcopy(state.spoken)
        return copy.deepcopy(state.spoken[-1])


class Conversation(_Turns[Client]):
    """Each turn's prompt is the last one's, then its sample, token for token, then what is new.

    It stays on the version of its first turn, or with `follow` or full weights takes the newest.
    `messages`, `samples` and `trajectory` hold what has happened so far. Under one `seed`, each
    `episode` samples other tokens; by default they count up from 0 for each client.
    """

    def reply(self, *said: Said, **options: Unpack[RolloutOptions]) -> dict[str, Any]:
        """Adds messages, and returns the assistant's, in OpenAI's form."""
        return self._run(self._ask_reply(said, options))

    def extend(
        self, text_or_ids: str | Sequence[int], **options: Unpack[RolloutOptions]
    ) -> dict[str, Any]:
        """Puts a tool's output inside the assistant's turn, and lets the model go on with that."""
        return self._run(self._ask_more(text_or_ids, options))

    def resume(self, **options: Unpack[RolloutOptions]) -> dict[str, Any]:
        """Goes on with a turn that ended by `length` or `abort`, and returns its whole message."""
        return self._run(self._ask_more(None, options))

    def _run(self, asked: _Asked) -> dict[str, Any]:
        return self._take(asked, self._client.rollout(self._prompts(asked), **asked[1]))


class AsyncConversation(_Turns[AsyncClient]):
    """`Conversation` for asyncio."""

    async def reply(self, *said: Said, **options: Unpack[RolloutOptions]) -> dict[str, Any]:
        return await self._run(self._ask_reply(said, options))

    async def extend(
        self, text_or_ids: str | Sequence[int], **options: Unpack[RolloutOptions]
    ) -> dict[str, Any]:
        return await self._run(self._ask_more(text_or_ids, options))

    async def resume(self, **options: Unpack[RolloutOptions]) -> dict[str, Any]:
        return await self._run(self._ask_more(None, options))

    async def _run(self, asked: _Asked) -> dict[str, Any]:
        return self._take(asked, await self._client.rollout(self._prompts(asked), **asked[1]))
