"""Runs a dialect's rollout, and gives its reply whole or as a stream."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass

from rollserve.api.encoding import Json, json_chunks
from rollserve.api.http import HEARTBEAT, Call
from rollserve.api.openai.dialects import Dialect, Piece
from rollserve.core.requests import RolloutRequest
from rollserve.core.results import RolloutStart
from rollserve.ingress.progress import GroupProgress
from rollserve.ingress.rollout import Delta
from rollserve.ingress.text_stream import TextStream


@dataclass
class _Sent:
    """How much of a choice a stream has given."""

    text: TextStream | None = None
    tokens: int = 0
    characters: int = 0


class Reply:
    """These dialects have no place for one prompt's error, so it fails them all."""

    def __init__(self, call: Call, dialect: Dialect, request: RolloutRequest) -> None:
        self._call = call
        self._ingress = call.service.ingress
        self._dialect = dialect
        self._request = request
        self._sent: dict[int, _Sent] = {}
        self._prompt_tokens = self._tokens = 0

    async def whole(self) -> Json:
        start, groups = await self._call.rollout(self._request).result(all_or_nothing=True)
        await self._load_tokenizer()
        for group in groups:
            self._count(group)
        choices = (self._dialect.choice(piece) for group in groups for piece in self._end(group))
        envelope = self._dialect.envelope(start.request_id, groups[0])
        return envelope | {"choices": choices, "usage": _usage(self._prompt_tokens, self._tokens)}

    async def stream(self) -> AsyncGenerator[bytes]:
        request_id, first, options = "", True, self._dialect.request.stream_options
        async with aclosing(
            self._call.rollout(self._request, self._dialect.live).events()
        ) as events:
            async for event in events:
                if isinstance(event, RolloutStart):
                    request_id = event.request_id
                    continue
                if not isinstance(event, Delta | GroupProgress):
                    yield HEARTBEAT
                    continue
                await self._load_tokenizer()
                group = event.group if isinstance(event, Delta) else self._count(event)
                for piece in [self._go_on(event)] if isinstance(event, Delta) else self._end(group):
                    message = self._dialect.envelope(request_id, group if first else None)
                    message["choices"] = (self._dialect.choice(each) for each in [piece])
                    if options.include_usage and options.continuous_usage_stats:
                        message["usage"] = _usage(len(group.prompt), piece.start + len(piece.run))
                    async for chunk in _data(message):
                        yield chunk
                first = False
        if options.include_usage:
            envelope = self._dialect.envelope(request_id, None)
            yield await anext(
                _data(
                    envelope | {"choices": [], "usage": _usage(self._prompt_tokens, self._tokens)}
                )
            )
        yield b"data: [DONE]\n\n"

    async def _load_tokenizer(self) -> None:
        if not self._ingress.tokenizer.loaded:
            await self._ingress.tokenizer.load((await self._ingress.card()).identity)

    def _go_on(self, delta: Delta) -> Piece:
        group, run = delta.group, delta.chunk.columns
        index = group.index * self._request.n + delta.chunk.index
        sent = self._sent.setdefault(index, _Sent())
        sent.text = sent.text or self._ingress.tokenizer.text_stream(group.prompt, group.sampling)
        text = sent.text.add(run.token_ids)
        piece = Piece(index, group, run, text, sent.characters, sent.tokens, None)
        sent.tokens += len(run)
        sent.characters += len(text)
        return piece

    def _end(self, group: GroupProgress) -> Iterator[Piece]:
        for index, sample in enumerate(group.samples, group.index * self._request.n):
            sent = self._sent.pop(index, None) or _Sent()
            run, text = sample.columns[sent.tokens :], (sample.text or "")[sent.characters :]
            yield Piece(index, group, run, text, sent.characters, sent.tokens, sample)

    def _count(self, group: GroupProgress) -> GroupProgress:
        if group.error is not None:
            raise group.error
        self._prompt_tokens += len(group.prompt)
        self._tokens += sum(len(sample.columns) for sample in group.samples)
        return group


def _usage(prompt: int, completion: int) -> Json:
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    return counts | {"total_tokens": prompt + completion, "prompt_tokens_details": None}


def _data(message: Json) -> AsyncGenerator[bytes]:
    return json_chunks(message, b"data: ", b"\n\n")
