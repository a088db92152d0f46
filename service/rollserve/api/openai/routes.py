"""The routes of OpenAI's API, and those that vLLM adds to it."""

import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from fastapi import Response
from pydantic_core import to_json

from rollserve.api.encoding import per_token, token_ids
from rollserve.api.http import (
    Call,
    GuardedRoute,
    event_stream,
    guarded_router,
    json_reply,
    lazy_reply,
    understood,
)
from rollserve.api.openai.dialects import Chat, Completion, Dialect, Generate
from rollserve.api.openai.replies import Generating, Reply
from rollserve.api.openai.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerateRequest,
    TokenizeRequest,
)
from rollserve.core import limits
from rollserve.core.calls import ListPolicies
from rollserve.core.columns import Columns
from rollserve.core.pacing import offload
from rollserve.core.requests import Prompt
from rollserve.core.schema import parse
from rollserve.errors import (
    ContextLengthError,
    NotFoundError,
    TooLargeError,
    quote,
)
from rollserve.ingress.admission import check_ids

# NeMo Gym takes any 400 with these words for a prompt that is too long.
_OVERFLOW_WORDS = re.compile(r"(max)_(tokens)|(context) (length)", re.IGNORECASE)


def _describe(error: BaseException) -> tuple[bytes, int]:
    known, status = understood(error)
    message = str(known)
    if not isinstance(known, ContextLengthError):
        message = _OVERFLOW_WORDS.sub(lambda words: "-".join(filter(None, words.groups())), message)
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    code = "context_length_exceeded" if isinstance(known, ContextLengthError) else known.code
    return to_json(
        {"error": {"message": message, "type": kind, "param": None, "code": code}}
    ), status


class OpenAIRoute(GuardedRoute):
    @staticmethod
    def refuse(error: BaseException) -> Response:
        return json_reply(*_describe(error))


router = guarded_router(OpenAIRoute)


@router.post("/v1/completions")
async def completions(request: CompletionRequest, call: Call) -> Response:
    """OpenAI's completions, with vLLM's extensions."""
    return await _generate(call, Completion, request)


@router.post("/chat/completions", include_in_schema=False)
@router.post("/v1/chat/completions")
async def chat_completions(request: ChatRequest, call: Call) -> Response:
    """OpenAI's chat completions, with vLLM's extensions."""
    return await _generate(call, Chat, request)


@router.post("/inference/v1/generate")
async def generate(request: GenerateRequest, call: Call) -> Response:
    """vLLM's route for token ids in and out."""
    return await _generate(call, Generate, request)


@router.get("/models", include_in_schema=False)
@router.get("/v1/models")
async def list_models(call: Call) -> Response:
    """The base model first, and then each policy."""
    return json_reply(to_json({"object": "list", "data": await _models(call)}))


@router.get("/v1/models/{model:anything}")
async def get_model(model: str, call: Call) -> Response:
    for found in await _models(call):
        if found["id"] == model or call.episode:  # Whatever it asks for, it gets that one.
            return json_reply(to_json(found))
    raise NotFoundError(f"there is no model {quote(model)}")


@router.post("/tokenize")
async def tokenize(request: TokenizeRequest, call: Call) -> Response:
    """The ids that a prompt or chat becomes."""
    given: dict[str, Any] = {
        "text": request.prompt,
        "add_special_tokens": request.add_special_tokens,
    }
    if request.messages is not None:
        given |= request.chat_prompt(request.messages)
    ingress = call.service.ingress
    prompt, card = await offload(len(await call.body()), parse, Prompt, given), await ingress.card()
    encoded = await ingress.tokenizer.tokenize(prompt, card)
    check_ids("the prompt", encoded.token_ids, card)
    columns, names = Columns(encoded.token_ids), None
    if request.return_token_strs:
        names = per_token(lambda run: ingress.tokenizer.token_names(run.token_ids), columns)
    found = {"count": len(columns), "max_model_len": card.max_model_len}
    return await lazy_reply(found | {"tokens": token_ids(columns), "token_strs": names})


@router.post("/detokenize")
async def detokenize(request: DetokenizeRequest, call: Call) -> Response:
    card, tokenizer = await call.service.ingress.card(), call.service.ingress.tokenizer
    if len(request.tokens) > (most := max(limits.DETOKENIZED_TOKENS, card.max_model_len)):
        raise TooLargeError(f"there are {len(request.tokens)} tokens, and the limit is {most}")
    check_ids("tokens", request.tokens, card)
    await tokenizer.load(card.identity)
    text = await offload(len(request.tokens), tokenizer.decoder(False), request.tokens.tolist())
    return json_reply(to_json({"prompt": text}))


async def _generate(call: Call, kind: Callable[..., Dialect], asked: Generating) -> Response:
    reply = await offload(len(await call.body()), Reply, call, kind, asked)
    if not asked.stream:
        return await reply.whole()
    return await event_stream(reply.stream(), lambda error: b"data: %b\n\n" % _describe(error)[0])


async def _models(call: Call) -> list[dict[str, Any]]:
    base, card = call.service.settings.model_name, await call.service.ingress.card()
    common = {
        "object": "model",
        "owned_by": "rollserve",
        "root": base,
        "max_model_len": card.max_model_len,
    }
    if call.episode is not None:
        return [common | {"id": call.episode.policy or base, "parent": None, "created": 0}]
    return [common | {"id": base, "parent": None, "created": 0}] + [
        common
        | {"id": policy.name, "parent": base, "version": policy.version}
        | {"created": int(max((info.created_at for info in policy.versions), default=0))}
        for policy in (await call.answer(ListPolicies())).policies
    ]
