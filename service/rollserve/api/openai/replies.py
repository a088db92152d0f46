"""Runs a dialect's rollout, and gives its reply whole or as a stream."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from pydantic_core import to_json

from rollserve.api.http import HEARTBEAT
from rollserve.api.openai.dialects import Dialect, Json, Piece
from rollserve.api.openai.logprobs import Scored
from rollserve.api.service import Service
from rollserve.core.model import ModelCard
from rollserve.core.requests import RolloutRequest
from rollserve.core.results import Group, TopLogprobs
from rollserve.core.text import TextStream
from rollserve.ingress.rollout import Delta


@dataclass
class _Sent:
    """How much of a choice a stream has given."""

    text: TextStream | None = None
    tokens: int = 0
    characters: int = 0


class Reply:
    def __init__(self, service: Service, dialect: Dialect, request: RolloutRequest) -> None:
        self._rollouts = service.rollouts
        self._dialect = dialect
        self._request = request
        self._id = ""
        self._sent: dict[int, _Sent] = {}
        self._usage = {"prompt_tokens": 0, "completion_tokens": 0}

    async def whole(self) -> bytes:
        groups = [group async for group in self._events(live=False) if isinstance(group, Group)]
        groups.sort(key=lambda group: group.index)

        def write() -> bytes:
            choices = [choice for group in groups for choice in self._end(group)]
            envelope = self._dialect.envelope(self._id, groups[0])
            return to_json(envelope | {"choices": choices, "usage": self._total()})

        return await self._dialect.tokenizer.run(await self._card(), write)

    async def stream(self) -> AsyncGenerator[str]:
        async with aclosing(self._events(self._dialect.live)) as events:
            async for event in events:
                if event is None:
                    yield HEARTBEAT
                else:
                    yield await self._dialect.tokenizer.run(await self._card(), self._write, event)
        if self._dialect.request.stream_options.include_usage:
            yield _data(
                self._dialect.envelope(self._id, None) | {"choices": [], "usage": self._total()}
            )
        yield "data: [DONE]\n\n"

    async def _card(self) -> ModelCard:
        return await self._rollouts.card()

    async def _events(self, live: bool) -> AsyncGenerator[Group | Delta | None]:
        """These dialects have no place for one prompt's error, so it fails them all."""
        async with aclosing(self._rollouts.events(self._request, live)) as events:
            async for event in events:
                if isinstance(event, Delta):
                    # Its group follows, and knows where the text ends.
                    if event.chunk.finish_reason is None and event.chunk.token_ids:
                        yield event
                elif event.start is not None:
                    self._id = event.start.request_id
                elif event.group is not None and event.group.error is not None:
                    raise event.group.error.exception()
                else:
                    yield event.group

    def _write(self, event: Group | Delta) -> str:
        first = not self._sent
        if isinstance(event, Group):
            group, choices = event, self._end(event)
        else:
            group = Group(index=event.progress.index, prompt_token_ids=event.progress.prompt)
            choices = [self._go_on(group, event)]
        envelope = self._dialect.envelope(self._id, group if first else None)
        return "".join(_data(envelope | {"choices": [choice]}) for choice in choices)

    def _go_on(self, group: Group, delta: Delta) -> Json:
        chunk, sampling = delta.chunk, self._request.sampling
        index = group.index * self._request.n + chunk.index
        sent = self._sent.setdefault(index, _Sent())
        if sent.text is None:
            decode = self._dialect.tokenizer.decoder(sampling.skip_special_tokens)
            sent.text = TextStream(decode, group.prompt_token_ids, sampling.stop)
        top = [TopLogprobs(token_ids=ids, logprobs=logprobs) for ids, logprobs in chunk.top]
        run, text = Scored(chunk.token_ids, chunk.logprobs, top), sent.text.add(chunk.token_ids)
        piece = Piece(index, group, run, text, sent.characters, not sent.tokens, None)
        sent.tokens += len(chunk.token_ids)
        sent.characters += len(text)
        return self._dialect.choice(piece)

    def _end(self, group: Group) -> list[Json]:
        choices = []
        self._usage["prompt_tokens"] += len(group.prompt_token_ids)
        for index, sample in enumerate(group.samples, group.index * self._request.n):
            self._usage["completion_tokens"] += len(sample.token_ids)
            sent = self._sent.setdefault(index, _Sent())
            rest = slice(sent.tokens, None)
            run = Scored(
                sample.token_ids[rest], sample.logprobs[rest], (sample.top_logprobs or [])[rest]
            )
            text = (sample.text or "")[sent.characters :]
            piece = Piece(index, group, run, text, sent.characters, not sent.tokens, sample)
            choices.append(self._dialect.choice(piece))
        return choices

    def _total(self) -> Json:
        return self._usage | {
            "total_tokens": sum(self._usage.values()),
            "prompt_tokens_details": None,
        }


def _data(message: Json) -> str:
    return f"data: {to_json(message).decode()}\n\n"
