"""Reads reasoning and tool calls out of samples, with vLLM's parsers for the model's format."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from rollserve.core.jobs import Finish, Format, ParseJob
from rollserve.core.text import has_closed_reasoning, sample_text
from rollserve.engine import harmony
from rollserve.engine.patches.parsers import call_starts, finds_no_reasoning, spell_out_references
from rollserve.errors import BadRequestError, StartError, quote
from rollserve.settings import Settings

_log = logging.getLogger(__name__)


def find_parsers(settings: Settings) -> tuple[Any, Any]:
    """The classes for reasoning and for tool calls, or None. It fails before an engine starts."""
    reasoning, tools = settings.reasoning_parser, settings.tool_call_parser
    try:
        return (
            reasoning and ReasoningParserManager.get_reasoning_parser(reasoning),
            tools and ToolParserManager.get_tool_parser(tools),
        )
    except KeyError as error:
        raise StartError(f"vLLM has no such parser: {error}") from None


class Parsers:
    def __init__(self, classes: tuple[Any, Any], tokenizer: Any) -> None:
        self._reasoning, self._tools = classes
        self._tokenizer = tokenizer
        self._harmony = any(each.__name__ in harmony.PARSERS for each in classes if each)

    def reasoner(self, variables: dict[str, Any]) -> Any:
        return self._reasoning and self._reasoning(self._tokenizer, chat_template_kwargs=variables)

    def parse(self, job: ParseJob) -> list[dict[str, Any]]:
        if self._harmony:
            texts = (self._text(job, *each, skip_special=False) for each in job.samples)
            return [harmony.read_message(text, bool(job.tools)) for text in texts]
        request, reasoning, tools = self._prepare(
            job.tools, job.chat_template_kwargs, job.sampling.skip_special_tokens
        )
        closes = getattr(reasoning, "reasoning_end_str", None)
        if has_closed_reasoning(self._tokenizer.decode(job.prompt_end), closes):
            reasoning = None
        texts = (self._text(job, *each, request.skip_special_tokens) for each in job.samples)
        return [self._message(text, request, reasoning, tools) for text in texts]

    def describe_format(self, given: list[Any] | None, variables: dict[str, Any]) -> Format:
        """Found by trying the parser that whole replies go through, so that streams agree."""
        if self._harmony:
            return harmony.FORMAT
        request, reasoning, tools = self._prepare(given, variables, True)
        calls = call_starts(tools) if tools else ()
        plain = Format(calls=calls, needs_special_tokens=not request.skip_special_tokens)

        def read(text: str) -> tuple[str, str]:
            message = self._message(text, request, reasoning, None)
            return message.get("reasoning") or "", message["content"] or ""

        opens, closes = (
            getattr(reasoning, f"reasoning_{end}_str", None) for end in ("start", "end")
        )
        if not (opens and closes):
            inert = not reasoning or finds_no_reasoning(reasoning)
            return plain if inert else replace(plain, bare=None)
        if (whole := read(f"{opens} a {closes} b "))[0].strip() != "a" or read(f"{opens}a")[1]:
            return replace(plain, bare=None)
        kinds: dict[Any, Any] = {("a", ""): "reasoning", ("", "a"): "content"}
        bare = kinds.get(read("a"))
        if bare == "content" and read(f"a{closes}b")[0]:
            bare = None
        stripped = (
            kind for kind, text in zip(kinds.values(), whole, strict=True) if text[:1] != " "
        )
        return replace(plain, bare=bare, opens=opens, closes=closes, stripped=frozenset(stripped))

    def _prepare(
        self, given: list[Any] | None, variables: dict[str, Any], skip_special: bool
    ) -> tuple[Any, Any, Any]:
        try:
            request = ChatCompletionRequest(
                messages=[], tools=given, chat_template_kwargs=variables
            )
        except ValueError as error:
            raise BadRequestError(f"tools are not in OpenAI's form: {quote(str(error))}") from None
        request.skip_special_tokens = skip_special
        spell_out_references(request.tools)
        reasoning = self.reasoner(variables)
        tools = given and self._tools and self._tools(self._tokenizer, request.tools)
        for parser in filter(None, (reasoning, tools)):
            if hasattr(parser, "adjust_request"):  # A format may be marked by special tokens.
                request = parser.adjust_request(request)
        return request, reasoning, tools

    def _text(
        self, job: ParseJob, tokens: Sequence[int], finish: Finish, skip_special: bool
    ) -> str:
        decode = partial(self._tokenizer.decode, skip_special_tokens=skip_special)
        return sample_text(decode, job.prompt_end, list(tokens), finish, job.sampling)

    @staticmethod
    def _message(text: str, request: Any, reasoning: Any, tools: Any) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": text}
        try:
            if reasoning:
                message["reasoning"], message["content"] = reasoning.extract_reasoning(
                    text, request
                )
            found = tools and tools.extract_tool_calls(message["content"] or "", request)
        except Exception:  # A model in training writes anything, and its tokens must not be lost.
            _log.exception("a parser failed")
            return message
        if found and found.tools_called:
            # Some parsers strip the content beside a call, when a stream has sent its start.
            before = (own := message["content"] or "").removesuffix(own.lstrip())
            message["content"] = found.content and before + found.content.lstrip()
            message["tool_calls"] = [call.model_dump() for call in found.tool_calls]
        return message
