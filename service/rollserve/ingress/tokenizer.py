"""The ingress's tokenizer: text and chats into prompts, and samples into text."""

import asyncio
import inspect
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from rollserve.core.model import ModelCard, ModelIdentity
from rollserve.core.requests import Prompt, Sampling
from rollserve.core.results import Group
from rollserve.core.text import Decode, sample_text
from rollserve.errors import BadRequestError, ContextLengthError, quote
from rollserve.ingress import chat_prefix
from rollserve.settings import Settings
from rollserve.weights.checkpoint import locate_config

T = TypeVar("T")

# No real text averages this many, so longer text is refused without the work of tokenizing it.
_CHARACTERS_PER_TOKEN = 128
# The arguments of apply_chat_template that only reach the template.
_TEMPLATE_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}


class Tokenizer:
    """Works on one thread of its own: tokenizers are neither quick to load nor thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self.token_text: Callable[[int], str] = cache(lambda token: self._tokenizer.decode([token]))
        """For work that `run` does, as is `decoder`."""
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, "tokenizer")
        self._tokenizer: Any = None
        # The import takes seconds, which can pass while the first replica starts.
        self._thread.submit(_tokenizer_class)

    @property
    def loaded(self) -> bool:
        return self._tokenizer is not None

    async def load(self, identity: ModelIdentity) -> None:
        if not self.loaded:
            await asyncio.wrap_future(self._thread.submit(self._load, identity))

    async def run(self, card: ModelCard, work: Callable[..., T], *arguments: Any) -> T:
        await self.load(card.identity)
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    async def encode(self, prompt: Prompt, card: ModelCard) -> tuple[list[int], int | None]:
        """The ids, and where among them the prompt's continuation starts, if it has one."""
        if prompt.token_ids is not None and prompt.continuation is None:
            return prompt.token_ids, None
        return await self.run(card, self._encode, prompt, card)

    async def add_text(self, group: Group, sampling: Sampling, card: ModelCard) -> None:
        await self.run(card, self._add_text, group, sampling)

    def decoder(self, skip_special_tokens: bool) -> Decode:
        return partial(self._tokenizer.decode, skip_special_tokens=skip_special_tokens)

    def token_names(self, tokens: list[int]) -> list[str]:
        return list(self._tokenizer.convert_ids_to_tokens(tokens))

    def _load(self, identity: ModelIdentity) -> None:
        if not self.loaded:
            folder, _ = locate_config(self._settings, identity)
            self._tokenizer = _tokenizer_class().from_pretrained(
                folder, trust_remote_code=self._settings.trust_remote_code
            )

    def _encode(self, prompt: Prompt, card: ModelCard) -> tuple[list[int], int | None]:
        # A chat template writes its own special tokens.
        special = (
            prompt.text is not None
            if prompt.add_special_tokens is None
            else prompt.add_special_tokens
        )
        encode = partial(self._encode_text, card=card, special=special)
        if prompt.token_ids is not None:
            tokens = prompt.token_ids
        else:
            tokens = (
                self._encode_chat(prompt, card, encode)
                if prompt.text is None
                else encode(prompt.text)
            )
        if not isinstance(more := prompt.continuation, str):
            return (tokens, None) if more is None else (tokens + more, len(tokens))
        # Some tokenizers split a text differently when it stands alone.
        if prompt.text is None or (whole := encode(prompt.text + more))[: len(tokens)] != tokens:
            whole = tokens + encode(more, special=False)
        return whole, len(tokens)

    def _encode_text(self, text: str, card: ModelCard, special: bool) -> list[int]:
        if len(text) > card.max_model_len * _CHARACTERS_PER_TOKEN:
            raise ContextLengthError(
                f"the prompt has {len(text)} characters, far past the model's context length of "
                f"{card.max_model_len}"
            )
        return list(self._tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def _encode_chat(
        self, prompt: Prompt, card: ModelCard, encode: Callable[..., list[int]]
    ) -> list[int]:
        messages, render = prompt.messages or [], partial(self._render, prompt)
        spoken = [place for place, each in enumerate(messages) if each["role"] == "assistant"]
        required = prompt.required_prefix_token_ids
        known = (
            (spoken[-1], required) if required and spoken else chat_prefix.carried_prefix(messages)
        )
        if known is None or not known[1]:
            tokens = encode(render(messages))
            if required and tokens[: len(required)] != required:
                raise BadRequestError(
                    "required_prefix_token_ids needs an assistant message to stand for"
                )
            return tokens
        place, prefix = known
        plain = partial(encode, special=False)
        return chat_prefix.extend(prefix, messages, place, render, plain, card.eos_token_ids)

    def _render(self, prompt: Prompt, messages: list[chat_prefix.Message]) -> str:
        apply = self._tokenizer.apply_chat_template
        if not self._tokenizer.chat_template:
            raise BadRequestError("the model has no chat template; send text or token_ids")
        variables = prompt.chat_template_kwargs
        reserved = inspect.signature(apply).parameters.keys() - _TEMPLATE_ARGUMENTS
        for name in reserved & variables.keys():
            raise BadRequestError(f"chat_template_kwargs cannot set {name}")
        variables = {
            "add_generation_prompt": not variables.get("continue_final_message")
        } | variables
        messages = list(map(_for_template, messages))
        try:
            return str(apply(messages, tools=prompt.tools, tokenize=False, **variables))
        except Exception as error:  # A template is a program, and fails in any way it likes.
            raise BadRequestError(f"the chat template failed: {quote(str(error))}") from None

    def _add_text(self, group: Group, sampling: Sampling) -> None:
        decode = self.decoder(sampling.skip_special_tokens)
        for sample in group.samples:
            sample.text = sample_text(decode, group.prompt_token_ids, sample, sampling)


def _tokenizer_class() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer


def _for_template(message: chat_prefix.Message) -> chat_prefix.Message:
    """From OpenAI's form to the one that templates expect. They test for a key, not for null."""
    plain = {key: value for key, value in message.items() if value not in (None, [])}
    plain["content"] = _text_of(message.get("content"))
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if isinstance(calls := plain.get("tool_calls"), list):
        plain["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return plain


def _text_of(content: Any) -> str:
    """Given a list of parts or null, many templates would print its Python form into the prompt."""
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise BadRequestError("a message's content must be text, or a list of text parts")
    return "\n".join(texts)


def _with_parsed_arguments(call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(text)} as function}:
            with suppress(ValueError, RecursionError):
                return call | {"function": function | {"arguments": json.loads(text or "{}")}}
    return call
