"""A rollout's samples as each route's choices."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace

from rollserve.api import encoding
from rollserve.api.encoding import Json
from rollserve.api.openai import logprobs
from rollserve.api.openai.logprobs import as_id
from rollserve.api.openai.requests import ChatRequest, CompletionRequest, GenerateRequest
from rollserve.core.columns import Columns
from rollserve.core.jobs import Format
from rollserve.ingress.ingress import Ingress
from rollserve.ingress.message_stream import Said
from rollserve.ingress.progress import GroupProgress, SampleProgress
from rollserve.ingress.tokenizer import Tokenizer
from rollserve.settings import Settings


@dataclass(frozen=True)
class Piece:
    """What is new of one choice. Without streaming, that is all of it."""

    index: int
    group: GroupProgress
    run: Columns
    said: Said
    offset: int
    """The length of the text before it."""
    start: int
    """The number of tokens before it."""
    sample: SampleProgress | None
    """The whole sample, once it has ended."""


class Dialect(ABC):
    request: CompletionRequest | ChatRequest | GenerateRequest
    live = True
    """Whether a stream can give tokens before their sample has ended."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._settings = settings
        self._created = int(time.time())

    @property
    def knows_abort(self) -> bool:
        """Whether the client is a trainer that speaks to vLLM, and goes on after an abort."""
        request = self.request
        if isinstance(request, GenerateRequest):
            return True
        wants_ids = isinstance(request, CompletionRequest) and request.return_token_ids
        return wants_ids or request.return_tokens_as_token_ids

    @abstractmethod
    def choice(self, piece: Piece) -> Json: ...

    @abstractmethod
    def envelope(self, request_id: str, group: GroupProgress | None) -> Json:
        """All but the choices and the usage. A stream's first message is given the group."""

    async def format(self, ingress: Ingress) -> Format:
        return Format()

    def said(self, sample: SampleProgress) -> Said:
        return Said(content=sample.text or "")

    def _head(self, kind: str, request_id: str) -> Json:
        head = {"id": request_id, "object": kind, "created": self._created}
        return head | self._common("service_tier", "system_fingerprint")

    def _common(self, *unused: str) -> Json:
        model = self.request.model or self._settings.model_name
        return self._nulls("metrics", "kv_transfer_params", "ec_transfer_params", *unused) | {
            "model": model
        }

    def _nulls(self, *names: str) -> Json:
        """Fields that a whole reply of vLLM's always has, so a client may index them."""
        return {} if self.request.stream else dict.fromkeys(names)

    def _ending(self, piece: Piece) -> Json:
        always = {"index": piece.index} | self._nulls("routed_experts")
        always |= encoding.extras(piece.group, piece.run, piece.sample)
        if (sample := piece.sample) is None or sample.finish is None:
            return always | {"finish_reason": None, "stop_reason": None}
        # OpenAI has no `abort`, and clients such as LiteLLM would report it as a whole reply.
        cut = sample.finish.reason == "abort" and not self.knows_abort
        return always | {
            "versions": sample.versions,
            "finish_reason": "length" if cut else sample.finish.reason,
            "stop_reason": sample.finish.stop_reason,
        }


class Completion(Dialect):
    request: CompletionRequest

    def __init__(
        self, request: CompletionRequest, settings: Settings, tokenizer: Tokenizer
    ) -> None:
        super().__init__(settings, tokenizer)
        self.request, self.live = request, not request.echo and request.prompt_logprobs is None
        self._texts = [prompt.get("text") for prompt in request.prompts()]

    def envelope(self, request_id: str, group: GroupProgress | None) -> Json:
        return self._head("text_completion", request_id)

    def choice(self, piece: Piece) -> Json:
        request, group, runs, text = self.request, piece.group, [piece.run], piece.said.content
        choice = self._ending(piece)
        if request.echo:
            if request.max_tokens == 0:
                runs, text = [], ""
                choice |= {"finish_reason": "length", "stop_reason": None}
            runs.insert(0, group.prompt_scores or Columns())
            prompt = self._texts[group.index] or self.tokenizer.decoder(False)(
                group.prompt.token_ids.tolist()
            )
            text = prompt + text
        name = as_id if request.return_tokens_as_token_ids else self.tokenizer.token_text
        count, ids = request.logprobs, request.return_token_ids
        return choice | {
            "text": text,
            "logprobs": None
            if count is None
            else logprobs.for_completion(runs, name, count, piece.offset),
            "token_ids": (encoding.token_ids(piece.run) if request.max_tokens != 0 else [])
            if ids
            else None,
            "prompt_token_ids": encoding.prompt_ids(group) if ids and not piece.start else None,
            "prompt_logprobs": logprobs.for_prompt(group.prompt_scores, self.tokenizer.token_text),
        }


class Chat(Dialect):
    request: ChatRequest

    def __init__(self, request: ChatRequest, settings: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        self.request = request

    async def format(self, ingress: Ingress) -> Format:
        request, found = self.request, Format()
        if request.parses_tools or self._settings.reasoning_parser:
            tools = request.tools if request.parses_tools else None
            found = await ingress.stream_format(tools, request.template_variables())
        return found if request.tool_choice in ("none", "auto") else replace(found, calls=None)

    def said(self, sample: SampleProgress) -> Said:
        message = self.message(sample)
        return Said(message["reasoning"] or "", message["content"] or "")

    def envelope(self, request_id: str, group: GroupProgress | None) -> Json:
        stream, ids = self.request.stream, self.request.return_token_ids
        head = self._head("chat.completion" + ".chunk" * stream, request_id)
        head |= self._nulls("prompt_text") | self.request.ignored()
        if group is not None:
            head["prompt_token_ids"] = encoding.prompt_ids(group) if ids else None
            head["prompt_logprobs"] = logprobs.for_prompt(
                group.prompt_scores, self.tokenizer.token_text
            )
        return head

    def choice(self, piece: Piece) -> Json:
        request, text = self.request, self.tokenizer.token_text
        name = as_id if request.return_tokens_as_token_ids else text
        choice = self._ending(piece) | {
            "logprobs": logprobs.for_chat(piece.run, name, text) if request.logprobs else None,
            "token_ids": encoding.token_ids(piece.run) if request.return_token_ids else None,
        }
        delta: Json = ({} if piece.start else {"role": "assistant"}) | {
            "content": piece.said.content
        }
        if piece.said.reasoning and request.include_reasoning:
            delta["reasoning"] = piece.said.reasoning
        if piece.sample is None:
            return choice | {"delta": delta}
        message = self.message(piece.sample)
        # As with OpenAI, a call that was asked for by name ends with `stop`.
        if message["tool_calls"] and choice["finish_reason"] == "stop" and not request.forced:
            choice["finish_reason"] = "tool_calls"
        if request.stream:
            calls = [call | {"index": index} for index, call in enumerate(message["tool_calls"])]
            return choice | {"delta": delta | ({"tool_calls": calls} if calls else {})}
        if request.return_token_ids:  # Sent back as it is, the message keeps the next turn exact.
            message["prompt_token_ids"] = encoding.prompt_ids(piece.group)
            message["generation_token_ids"] = encoding.token_ids(piece.sample.columns)
            message["generation_log_probs"] = encoding.logprobs(piece.sample.columns)
        unused = dict.fromkeys(["refusal", "annotations", "audio", "function_call"])
        return choice | {"message": message | unused}

    def message(self, sample: SampleProgress) -> Json:
        request = self.request
        message: Json = {"reasoning": None, "tool_calls": [], **(sample.message or {})}
        content = message["content"] or ""
        if request.forced:
            message |= {"content": "", "tool_calls": [_call(request.forced, content)]}
        elif request.tool_choice == "required":
            with suppress(ValueError, KeyError, TypeError):  # It may have been cut short.
                drawn = ((each["name"], each["parameters"]) for each in json.loads(content))
                calls = [
                    _call(name, json.dumps(given, ensure_ascii=False)) for name, given in drawn
                ]
                message |= {"content": "", "tool_calls": calls}
        if not request.parallel_tool_calls:
            del message["tool_calls"][1:]
        return message if request.include_reasoning else message | {"reasoning": None}


class Generate(Dialect):
    request: GenerateRequest

    def __init__(self, request: GenerateRequest, settings: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        self.request = request

    def envelope(self, request_id: str, group: GroupProgress | None) -> Json:
        scores = group and logprobs.for_prompt(group.prompt_scores, None)
        head = self._common("mm_placeholders", "prompt_token_ids", "prompt_token_id_logprobs")
        return head | {"request_id": request_id, "output_mode": "tokens", "prompt_logprobs": scores}

    def choice(self, piece: Piece) -> Json:
        wanted = "logprobs" in self.request.sampling_params.model_fields_set
        scores = logprobs.for_chat(piece.run, as_id, None) if wanted else None
        choice = self._nulls("sampling_mask") | self._ending(piece)
        if spans := choice.get("versions"):
            choice["weight_versions"] = [dict(e) | {"version": str(e.version)} for e in spans]
        return choice | {"token_ids": encoding.token_ids(piece.run), "logprobs": scores}


def _call(name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"chatcmpl-tool-{uuid.uuid4().hex}", "type": "function", "function": function}
