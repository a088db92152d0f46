"""The routes of OpenAI's API, and those that vLLM adds to it."""

import re
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from pydantic_core import to_json

from rollserve.api.http import (
    EventStream,
    GuardedRoute,
    ServiceOf,
    guarded_router,
    json_reply,
    understood,
)
from rollserve.api.openai.dialects import Chat, Completion, Dialect, Generate
from rollserve.api.openai.replies import Reply
from rollserve.api.openai.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerateRequest,
    TokenizeRequest,
)
from rollserve.api.service import Service
from rollserve.core.policies import check_reference
from rollserve.core.requests import Prompt, RolloutRequest
from rollserve.core.schema import parse
from rollserve.errors import BadRequestError, ContextLengthError, NotFoundError, quote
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


class _Route(GuardedRoute):
    @staticmethod
    def refuse(error: BaseException) -> Response:
        return json_reply(*_describe(error))


router = guarded_router(_Route)


@router.post("/v1/completions")
async def completions(request: CompletionRequest, http: Request, service: ServiceOf) -> Response:
    """OpenAI's completions, with vLLM's extensions."""
    return await _generate(service, http, Completion(request, service.settings, service.tokenizer))


@router.post("/v1/chat/completions")
async def chat_completions(request: ChatRequest, http: Request, service: ServiceOf) -> Response:
    """OpenAI's chat completions, with vLLM's extensions."""
    if request.parses_tools and service.settings.tool_call_parser is None:
        raise BadRequestError(
            "tools need the service's tool_call_parser setting, or a tool_choice other than auto"
        )
    return await _generate(service, http, Chat(request, service.settings, service.tokenizer))


@router.post("/inference/v1/generate")
async def generate(request: GenerateRequest, http: Request, service: ServiceOf) -> Response:
    """vLLM's route for token ids in and out."""
    return await _generate(service, http, Generate(request, service.settings, service.tokenizer))


@router.get("/v1/models")
async def list_models(service: ServiceOf) -> Response:
    """The base model first, and then each policy."""
    return json_reply(to_json({"object": "list", "data": await _models(service)}))


@router.get("/v1/models/{model:anything}")
async def get_model(model: str, service: ServiceOf) -> Response:
    for found in await _models(service):
        if found["id"] == model:
            return json_reply(to_json(found))
    raise NotFoundError(f"there is no model {quote(model)}")


@router.post("/tokenize")
async def tokenize(request: TokenizeRequest, service: ServiceOf) -> Response:
    """The ids that a prompt or chat becomes."""
    given: dict[str, Any] = {
        "text": request.prompt,
        "add_special_tokens": request.add_special_tokens,
    }
    if request.messages is not None:
        given |= request.chat_prompt(request.messages)
    prompt, card, tokenizer = parse(Prompt, given), await service.rollouts.card(), service.tokenizer
    tokens, _ = await tokenizer.encode(prompt, card)
    check_ids("the prompt", tokens, card)
    names = (
        await tokenizer.run(card, tokenizer.token_names, tokens)
        if request.return_token_strs
        else None
    )
    found = {"count": len(tokens), "max_model_len": card.max_model_len, "tokens": tokens}
    return json_reply(to_json(found | {"token_strs": names}))


@router.post("/detokenize")
async def detokenize(request: DetokenizeRequest, service: ServiceOf) -> Response:
    card, tokenizer = await service.rollouts.card(), service.tokenizer
    check_ids("tokens", request.tokens, card)
    text = await tokenizer.run(card, lambda: tokenizer.decoder(False)(request.tokens))
    return json_reply(to_json({"prompt": text}))


async def _generate(service: Service, http: Request, dialect: Dialect) -> Response:
    asked, session = dialect.request, http.headers.get("x-session-id")
    fields = asked.model_dump(include={"cache_salt", "on_update", "timeout_seconds"}) | {
        "policy": _policy(service, asked.model),
        "request_id": asked.request_id or http.headers.get("x-request-id"),
        "n": asked.n,
        "prompts": [prompt | {"session": session} for prompt in asked.prompts()],
        "sampling": asked.sampling(),
    }
    reply = Reply(service, dialect, parse(RolloutRequest, fields))
    if not asked.stream:
        return json_reply(await reply.whole())
    return await EventStream.open(
        reply.stream(), lambda error: f"data: {_describe(error)[0].decode()}\n\n"
    )


def _policy(service: Service, model: str | None) -> str | None:
    if model in (None, service.settings.model, service.settings.model_name):
        return None
    try:
        return check_reference(str(model))
    except BadRequestError:
        raise NotFoundError(f"there is no model {quote(model)}; see /v1/models") from None


async def _models(service: Service) -> list[dict[str, Any]]:
    base, card = service.settings.model_name, await service.rollouts.card()
    common = {
        "object": "model",
        "owned_by": "rollserve",
        "root": base,
        "max_model_len": card.max_model_len,
    }
    return [common | {"id": base, "parent": None, "created": 0}] + [
        common
        | {"id": policy.name, "parent": base, "version": policy.version}
        | {"created": int(max((info.created_at for info in policy.versions), default=0))}
        for policy in (await service.registry.list_policies()).policies
    ]
