"""A chat of several turns whose tokens never drift, and its trajectory for a trainer."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

from rollserve.client.asynchronous import AsyncClient
from rollserve.client.rollout import Groups, RolloutOptions
from rollserve.client.synchronous import Client
from rollserve.core.results import Sample
from rollserve.core.seeds import derive_seed
from rollserve.errors import BadRequestError, UnavailableError

Said = str | Mapping[str, Any]
"""A message, or the text of a user's."""


@dataclass
class Trajectory:
    """A whole conversation as one sequence. The lists have one entry for each token."""

    token_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    """1 where the model generated the token."""
    logprobs: list[float] = field(default_factory=list)
    """0.0 where it did not."""
    versions: list[int | None] = field(default_factory=list)
    """None where it did not."""


class _Turns:
    def __init__(
        self,
        follow: bool,
        tools: Sequence[Mapping[str, Any]] | None,
        chat_template_kwargs: Mapping[str, Any] | None,
        options: RolloutOptions,
    ) -> None:
        self.messages: list[dict[str, Any]] = []
        self.samples: list[Sample] = []
        self.trajectory = Trajectory()
        if not follow and options.get("on_update", "finish") != "finish":
            raise BadRequestError("a conversation that stays on one version needs on_update finish")
        self._follow = follow
        self._prompt = {
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "parse": "all",
        }
        self._options = options
        self._versions: dict[str | None, str] = {}
        """By policy, the version of its first turn."""
        self._session = uuid.uuid4().hex

    def _ask(
        self, said: Iterable[Said], own: RolloutOptions
    ) -> tuple[dict[str, Any], RolloutOptions]:
        new = [
            {"role": "user", "content": each} if isinstance(each, str) else dict(each)
            for each in said
        ]
        options = self._options | own
        if (policy := options.get("policy")) in self._versions:
            options["policy"] = self._versions[policy]
        if options.get("n", 1) != 1:
            raise BadRequestError("a conversation has one sample; make several for a group")
        if (seed := options.get("seed")) is not None:
            options["seed"] = derive_seed(seed, len(self.samples))
        if self.samples and any(message.get("role") == "assistant" for message in new):
            raise BadRequestError(
                "after the first reply, the assistant's turns are the model's own"
            )
        prompt = self._prompt | {"messages": self.messages + new, "session": self._session}
        return prompt | {"required_prefix_token_ids": self.trajectory.token_ids or None}, options

    def _take(self, prompt: dict[str, Any], policy: str | None, groups: Groups) -> dict[str, Any]:
        """Nothing changes before this, so a turn that failed can be tried again."""
        if not groups[0].prompt_token_ids:
            raise UnavailableError(
                "the rollout ended before its prompt was read; try the turn again"
            )
        ((sample,), trajectory) = groups[0].samples, self.trajectory
        given = groups[0].prompt_token_ids[len(trajectory.token_ids) :]
        versions = [span.version for span in sample.versions for _ in range(span.start, span.end)]
        trajectory.token_ids += given + sample.token_ids
        trajectory.loss_mask += [0] * len(given) + [1] * len(sample.token_ids)
        trajectory.logprobs += [0.0] * len(given) + sample.logprobs
        trajectory.versions += [None] * len(given) + versions
        if not self._follow and policy and groups.metadata:
            self._versions.setdefault(policy, f"{policy.partition('@')[0]}@{min(groups.metadata)}")
        self.samples.append(sample)
        self.messages = [*prompt["messages"], sample.message or {}]
        return self.messages[-1]


class Conversation(_Turns):
    """Each turn's prompt is the last one's, then its sample, token for token, then what is new.

    It stays on the version of its first turn, or with `follow` takes the newest at each turn.
    `messages`, `samples` and `trajectory` hold what has happened so far.
    """

    def __init__(
        self,
        client: Client,
        *,
        follow: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[RolloutOptions],
    ) -> None:
        super().__init__(follow, tools, chat_template_kwargs, options)
        self._client = client

    def reply(self, *said: Said, **options: Unpack[RolloutOptions]) -> dict[str, Any]:
        """Adds messages, and returns the assistant's, in OpenAI's form."""
        prompt, options = self._ask(said, options)
        return self._take(prompt, options.get("policy"), self._client.rollout([prompt], **options))


class AsyncConversation(_Turns):
    """`Conversation` for asyncio."""

    def __init__(
        self,
        client: AsyncClient,
        *,
        follow: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[RolloutOptions],
    ) -> None:
        super().__init__(follow, tools, chat_template_kwargs, options)
        self._client = client

    async def reply(self, *said: Said, **options: Unpack[RolloutOptions]) -> dict[str, Any]:
        prompt, options = self._ask(said, options)
        return self._take(
            prompt, options.get("policy"), await self._client.rollout([prompt], **options)
        )
