"""One call of an agent in an episode. It is sampled whole, recorded, and only then answered.

So no agent has seen a part of a turn that was lost, and only heartbeats leave before the end.
"""

import asyncio
import time
import uuid
from array import array
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any

from rollserve.core import columns
from rollserve.core.caller import Caller
from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import Finish
from rollserve.core.pacing import offload
from rollserve.core.requests import ExtendingPrompt, Prompt, RolloutRequest, Sampling, image_urls
from rollserve.core.results import RolloutStart, Timing
from rollserve.core.schema import parse
from rollserve.core.seeds import derive_seed
from rollserve.core.tasks import spawn, uninterrupted
from rollserve.errors import BadRequestError, ConflictError, OverloadedError, UnavailableError
from rollserve.ingress import rollout
from rollserve.ingress.chat_history import ID_FIELDS
from rollserve.ingress.chat_template import Message
from rollserve.ingress.episode_tree import Chat, Tree, echo_of, read_chat
from rollserve.ingress.episodes import Episodes, check_room
from rollserve.ingress.ingress import Ingress
from rollserve.ingress.progress import GroupProgress, SampleProgress
from rollserve.registry.space import out_of_space
from rollserve.store.episodes import Attempt, Head, StoredTurn

_RETRY_SECONDS = 1.0


class EpisodeTurn:
    def __init__(
        self,
        ingress: Ingress,
        episodes: Episodes,
        head: Head,
        caller: Caller,
        asked: RolloutRequest,
        attempt: Attempt,
        shown: Callable[[SampleProgress], Message],
    ) -> None:
        """`shown` gives a sample's message as the agent will get it."""
        if asked.samples != 1:
            raise BadRequestError("a turn of an episode has one sample; leave n at 1")
        self._ingress, self._episodes, self._head = ingress, episodes, head
        self._caller, self._attempt, self._shown = caller, attempt, shown
        self._prompt = _without_ids(asked.prompts[0], head)
        self._chat: Chat = read_chat(self._prompt)
        self._sampling = _sampling(head, asked.sampling)
        self._is_forced = asked.sampling.structured_outputs is not None
        self._received_at = time.monotonic()
        self.request_id = uuid.uuid4().hex

    async def events(self) -> AsyncGenerator[rollout.Event]:
        """As a rollout's. Closing it before the end records nothing."""
        work = spawn(self._run())
        try:
            while not (await asyncio.wait([work], timeout=rollout.HEARTBEAT_SECONDS))[0]:
                yield None
        finally:
            work.cancel()
        group = work.result()
        yield RolloutStart(request_id=self.request_id, metadata={})
        yield group

    async def _run(self) -> GroupProgress:
        log = await self._episodes.log(self._head.episode_id)
        tree, turns_at_start = log.tree, len(log.tree.nodes)

        def earlier() -> int | None:
            return tree.earlier_try(self._chat.asked, self._attempt, turns_at_start)

        if (number := earlier()) is None:
            check_room(log)
            if self._head.caller in self._ingress.registry.state.out_of_space:
                raise out_of_space()
            found = tree.find(self._chat)
            group = await self._sample(self._request(tree, found))
            turn = await offload(group.nbytes, self._stored, tree, found, group)
            number = await uninterrupted(self._episodes.record(self._head, log, turn, earlier))
            if number is None:
                return group
        return self._replayed(
            tree, number, await self._episodes.read_turn(self._head.episode_id, number)
        )

    def _request(self, tree: Tree, found: tuple[int, int] | None) -> RolloutRequest:
        head, prompt, sampling = self._head, self._prompt, self._sampling
        if found is not None and head.keep_reasoning:
            own: dict[str, Any] = {
                "required_prefix_token_ids": tree.ids(found[1]),
                "prefix_place": found[0],
            }
            prompt = ExtendingPrompt.model_construct(**dict(prompt) | own)
        if sampling.seed is not None:
            seed = derive_seed(sampling.seed, self._chat.asked, len(tree.nodes))
            sampling = sampling.model_copy(update={"seed": seed})
        switches = head.switches and head.policy and sampling.can_continue
        return RolloutRequest.model_construct(
            prompts=[prompt],
            sampling=sampling,
            policy=f"{head.policy}@{head.version}" if head.version else head.policy,
            on_update="switch" if switches else "finish",
            priority=head.priority,
            request_id=self.request_id,
        )

    async def _sample(self, request: RolloutRequest) -> GroupProgress:
        """An agent would take an error for the end of its task, so a passing one is waited out."""
        while time.time() < self._head.expires_at:
            with suppress(OverloadedError, UnavailableError):
                running = rollout.Rollout(
                    self._ingress, request, self._caller, time.monotonic(), outlasts_pauses=True
                )
                (group,) = (await running.result())[1]
                if (finish := group.samples[0].finish) == Finish("abort", "aborted"):
                    raise ConflictError("the turn was aborted")
                if finish is not None and finish.reason != "abort":
                    group.stop_clock(self._received_at)  # Earlier tries count as queued.
                    return group
            await asyncio.sleep(_RETRY_SECONDS)
        raise UnavailableError("the episode expired before its turn could be sampled")

    def _stored(
        self, tree: Tree, found: tuple[int, int] | None, group: GroupProgress
    ) -> StoredTurn:
        """A turn that goes on from none still shares what ids it can with the last."""
        ids, (sample,), messages = (
            group.prompt.token_ids,
            group.samples,
            self._prompt.messages or [],
        )
        parent = found[1] if found else len(tree.nodes) - 1 if tree.nodes else None
        kept = 0 if parent is None else tree.shared(parent, ids)
        continues = found is not None and kept == len(tree.nodes[found[1]])
        experts = sample.prompt_experts or array("h")
        if continues and experts:
            experts = experts[(kept - 1) * len(experts) // (len(ids) - 1) :]
        assert sample.finish is not None
        return StoredTurn(
            asked=self._chat.asked,
            echo=echo_of(self._shown(sample)),
            attempt=self._attempt,
            parent=parent,
            kept=kept,
            continues=continues,
            trainable=not self._is_forced,
            token_ids=ids[kept:].tobytes(),
            images=image_urls(messages[found[0] :] if found and continues else messages),
            columns=sample.columns.named(),
            prompt_experts=experts.tobytes(),
            routing_shape=group.routing_shape,
            versions=sample.versions,
            finish_reason=sample.finish.reason,
            stop_reason=sample.finish.stop_reason,
            text=sample.text,
            message=sample.message,
            timing=Timing(**group.timing()),
        )

    def _replayed(self, tree: Tree, number: int, turn: StoredTurn) -> GroupProgress:
        run, finish = columns.from_named(turn.columns), Finish(turn.finish_reason, turn.stop_reason)
        sample = SampleProgress(run, turn.versions, finish, None, turn.text, turn.message)
        ids = tree.ids(number)
        prompt = ModelInput(ids[: len(ids) - len(run)])
        return GroupProgress(0, 1, self._sampling, 0, prompt=prompt, samples=[sample])


def _without_ids(prompt: Prompt, head: Head) -> Prompt:
    """The episode knows the ids, and takes no agent's word for them."""
    messages = [
        {k: v for k, v in each.items() if k not in ID_FIELDS} for each in prompt.messages or ()
    ]
    variables = prompt.chat_template_kwargs | head.chat_template_kwargs
    own = {"messages": messages, "chat_template_kwargs": variables, "session": head.episode_id}
    return prompt.model_copy(update=own | {"required_prefix_token_ids": None})


def _sampling(head: Head, asked: Sampling) -> Sampling:
    """The episode's. The agent may only add where a turn ends, what is reported, and a format."""
    own = parse(Sampling, head.sampling)
    return own.model_copy(
        update={
            "stop": own.stop + asked.stop,
            "logprobs": max(own.logprobs, asked.logprobs),
            "structured_outputs": asked.structured_outputs or own.structured_outputs,
            "detokenize": True,
        }
    )
