"""The ingress's tokenizer: text and chats into prompts, and samples into text."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from rollserve.checkpoint import locate_config
from rollserve.core.model import ModelCard, ModelIdentity
from rollserve.core.requests import Prompt, Sampling
from rollserve.core.results import Group
from rollserve.core.text import sample_text
from rollserve.errors import BadRequestError, ContextLengthError, quote
from rollserve.settings import Settings

T = TypeVar("T")

# No real text averages this many, so longer text is refused without the work of tokenizing it.
_CHARACTERS_PER_TOKEN = 128
# The arguments of apply_chat_template that only reach the template.
_TEMPLATE_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}


class Tokenizer:
    """Works on one thread of its own: tokenizers are neither quick to load nor thread-safe."""

    def __init__(self, settings: Settings) -> None:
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
            await self._run(self._load, identity)

    async def encode(self, prompt: Prompt, card: ModelCard) -> list[int]:
        if prompt.token_ids is not None:
            return prompt.token_ids
        await self.load(card.identity)
        return await self._run(self._encode, prompt, card)

    async def add_text(self, group: Group, sampling: Sampling, card: ModelCard) -> None:
        await self.load(card.identity)
        await self._run(self._add_text, group, sampling)

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    def _load(self, identity: ModelIdentity) -> None:
        if not self.loaded:
            folder, _ = locate_config(self._settings, identity)
            self._tokenizer = _tokenizer_class().from_pretrained(
                folder, trust_remote_code=self._settings.trust_remote_code
            )

    def _encode(self, prompt: Prompt, card: ModelCard) -> list[int]:
        text = self._render(prompt) if prompt.text is None else prompt.text
        if len(text) > card.max_model_len * _CHARACTERS_PER_TOKEN:
            raise ContextLengthError(
                f"the prompt has {len(text)} characters, far past the model's context length of "
                f"{card.max_model_len}"
            )
        # A chat template writes its own special tokens.
        special = prompt.text is not None
        return list(self._tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def _render(self, prompt: Prompt) -> str:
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
        messages = [_with_text_content(message) for message in prompt.messages or []]
        try:
            return str(apply(messages, tools=prompt.tools, tokenize=False, **variables))
        except Exception as error:  # A template is a program, and fails in any way it likes.
            raise BadRequestError(f"the chat template failed: {quote(str(error))}") from None

    def _add_text(self, group: Group, sampling: Sampling) -> None:
        decode = partial(self._tokenizer.decode, skip_special_tokens=sampling.skip_special_tokens)
        for sample in group.samples:
            sample.text = sample_text(decode, group.prompt_token_ids, sample, sampling)


def _tokenizer_class() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer


def _with_text_content(message: dict[str, Any]) -> dict[str, Any]:
    """Given a list of parts or null, many templates would print its Python form into the prompt."""
    content = message.get("content")
    if isinstance(content, str):
        return message
    texts = []
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise BadRequestError("a message's content must be text, or a list of text parts")
    return message | {"content": "\n".join(texts)}
