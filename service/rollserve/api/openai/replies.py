"""Runs a dialect's rollout, and gives its reply whole or as a stream."""

import secrets
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, replace

from fastapi import Response

from rollserve.api.encoding import Json, json_chunks
from rollserve.api.http import HEARTBEAT, Call, lazy_reply, patient_reply
from rollserve.api.openai.dialects import Chat, Dialect, Piece
from rollserve.api.openai.requests import ChatRequest, CompletionRequest, GenerateRequest
from rollserve.core.policies import check_reference
from rollserve.core.requests import RolloutRequest
from rollserve.core.results import RolloutStart
from rollserve.core.schema import parse
from rollserve.core.text import PROMPT_END_TOKENS, has_closed_reasoning
from rollserve.errors import BadRequestError, NotFoundError, quote
from rollserve.ingress.episode_turn import EpisodeTurn
from rollserve.ingress.message_stream import MessageStream
from rollserve.ingress.progress import GroupProgress
from rollserve.ingress.rollout import Delta
from rollserve.ingress.text_stream import TextStream
from rollserve.settings import Settings
from rollserve.store.episodes import Attempt

Generating = CompletionRequest | ChatRequest | GenerateRequest


@dataclass
class _Sent:
    """How much of a choice a stream has given."""

    text: TextStream
    message: MessageStream
    tokens: int = 0
    characters: int = 0


class Reply:
    """These dialects have no place for one prompt's error, so it fails them all."""

    def __init__(self, call: Call, kind: Callable[..., Dialect], asked: Generating) -> None:
        settings, session = call.service.settings, call.headers.get("x-session-id")
        if isinstance(asked, ChatRequest) and asked.parses_tools and not settings.tool_call_parser:
            raise BadRequestError(
                "tools need the service's tool_call_parser, or a tool_choice other than auto"
            )
        own = {"cache_salt", "on_update", "timeout_seconds", "priority"}
        fields = asked.model_dump(include=own) | {
            "policy": None if call.episode else _policy(settings, asked.model),
            "request_id": None
            if call.episode
            else asked.request_id or call.headers.get("x-request-id"),
            "part": secrets.randbits(31),  # Tracing gives parallel calls one id.
            "n": asked.n,
            "prompts": [prompt | {"session": session} for prompt in asked.prompts()],
            "sampling": asked.sampling(),
        }
        self.request_id = ""
        self.dialect = kind(asked, settings, call.service.ingress.tokenizer)
        self._call = call
        self._ingress = call.service.ingress
        self._request = parse(RolloutRequest, fields)
        self._sent: dict[int, _Sent] = {}
        self._prompt_tokens = self._cached_tokens = self._tokens = 0
        self._turn = None
        if call.episode is not None:
            assert isinstance(self.dialect, Chat)
            parts = self._ingress, call.service.episodes, call.episode, call.caller
            self._turn = EpisodeTurn(*parts, self._request, _attempt(call), self.dialect.message)
            self.request_id = self._turn.request_id

    async def whole(self) -> Response:
        if self._turn is not None:
            ended: list[Piece] = []

            async def beats() -> AsyncGenerator[Piece | None]:
                async with aclosing(self.pieces()) as pieces:
                    async for piece in pieces:
                        ended.extend([piece] if piece else [])
                        yield piece

            return await patient_reply(beats(), lambda: self._whole(ended[0].group, ended))
        start, groups = await self._call.rollout(self._request).result(all_or_nothing=True)
        await self._load_tokenizer()
        for group in groups:
            self._count(group)
        self.request_id = start.request_id
        pieces = (piece for group in groups for piece in self._end(group))
        return await lazy_reply(self._whole(groups[0], pieces))

    def _whole(self, first: GroupProgress, pieces: Iterable[Piece]) -> Json:
        choices = (self.dialect.choice(piece) for piece in pieces)
        envelope = self.dialect.envelope(self.request_id, first)
        usage = {"completion_tokens_details": None} | self._total()
        return envelope | {"choices": choices, "usage": usage}

    async def pieces(self) -> AsyncGenerator[Piece | None]:
        """None is a heartbeat."""
        live = self.dialect.live and self.dialect.request.stream
        source = self._turn or self._call.rollout(self._request, live)
        async with aclosing(source.events()) as events:
            async for event in events:
                if isinstance(event, RolloutStart):
                    self.request_id = event.request_id
                elif isinstance(event, Delta):
                    yield await self._go_on(event)
                elif isinstance(event, GroupProgress):
                    await self._load_tokenizer()
                    for piece in self._end(self._count(event)):
                        yield piece
                else:
                    yield None

    async def stream(self) -> AsyncGenerator[bytes]:
        first, options = True, self.dialect.request.stream_options
        async with aclosing(self.pieces()) as pieces:
            async for piece in pieces:
                if piece is None:
                    yield HEARTBEAT
                    continue
                group, tokens = piece.group, piece.start + len(piece.run)
                message = self.dialect.envelope(self.request_id, group if first else None)
                message["choices"], first = (self.dialect.choice(each) for each in [piece]), False
                if options.include_usage and options.continuous_usage_stats:
                    message["usage"] = _usage(len(group.prompt), group.cached_tokens, tokens)
                async for chunk in _data(message):
                    yield chunk
        if options.include_usage:
            envelope = self.dialect.envelope(self.request_id, None)
            yield await anext(_data(envelope | {"choices": [], "usage": self._total()}))
        yield b"data: [DONE]\n\n"

    async def _load_tokenizer(self) -> None:
        if not self._ingress.tokenizer.loaded:
            await self._ingress.tokenizer.load((await self._ingress.card()).identity)

    async def _go_on(self, delta: Delta) -> Piece:
        group, run = delta.group, delta.chunk.columns
        index = group.index * self._request.n + delta.chunk.index
        if (sent := self._sent.get(index)) is None:
            await self._load_tokenizer()
            form, sampling = await self.dialect.format(self._ingress), group.sampling
            if form.needs_special_tokens:
                sampling = sampling.model_copy(update={"skip_special_tokens": False})
            end = group.prompt.token_ids[-PROMPT_END_TOKENS:].tolist()
            if has_closed_reasoning(self._ingress.tokenizer.decoder(False)(end), form.closes):
                form = replace(form, bare="content", opens="", closes="", stripped=frozenset())
            text = self._ingress.tokenizer.text_stream(group.prompt, sampling)
            self._sent[index] = sent = _Sent(text, MessageStream(form))
        said = sent.message.add(sent.text.add(run.token_ids))
        piece = Piece(index, group, run, said, sent.characters, sent.tokens, None)
        sent.tokens += len(run)
        sent.characters += len(said.content)
        return piece

    def _end(self, group: GroupProgress) -> Iterator[Piece]:
        for index, sample in enumerate(group.samples, group.index * self._request.n):
            said, characters, tokens = self.dialect.said(sample), 0, 0
            if sent := self._sent.pop(index, None):
                said, characters, tokens = sent.message.rest(said), sent.characters, sent.tokens
            yield Piece(index, group, sample.columns[tokens:], said, characters, tokens, sample)

    def _count(self, group: GroupProgress) -> GroupProgress:
        if group.error is not None:
            raise group.error
        self._prompt_tokens += len(group.prompt)
        self._cached_tokens += group.cached_tokens
        self._tokens += sum(len(sample.columns) for sample in group.samples)
        return group

    def _total(self) -> Json:
        return _usage(self._prompt_tokens, self._cached_tokens, self._tokens)


def _attempt(call: Call) -> Attempt:
    """OpenAI's and Anthropic's clients count their retries in a header."""
    key = call.headers.get("idempotency-key")
    is_retry = call.headers.get("x-stainless-retry-count", "0") != "0"
    return Attempt(is_retry=is_retry, idempotency_key=key and key[:256])


def _policy(settings: Settings, model: str | None) -> str | None:
    if model in (None, settings.model, settings.model_name):
        return None
    try:
        return check_reference(str(model))
    except BadRequestError:
        raise NotFoundError(f"there is no model {quote(model)}; see /v1/models") from None


def _usage(prompt: int, cached: int, completion: int) -> Json:
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    details = {"cached_tokens": cached}
    return counts | {"total_tokens": prompt + completion, "prompt_tokens_details": details}


def _data(message: Json) -> AsyncGenerator[bytes]:
    return json_chunks(message, b"data: ", b"\n\n")
