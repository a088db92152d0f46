"""The ingress's tokenizer: text and chats into prompts, and samples into text."""

import asyncio
import gc
import json
import threading
from array import array
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence, Sized
from contextlib import closing
from functools import cache, partial
from itertools import accumulate, product
from typing import Any

from rollserve.core import limits
from rollserve.core.inputs import ModelInput
from rollserve.core.model import ModelCard, ModelIdentity
from rollserve.core.pacing import INLINE_SIZE, LARGE_SIZE, offload
from rollserve.core.requests import ExtendingPrompt, Prompt, Sampling, image_urls
from rollserve.core.sharing import working_for
from rollserve.core.tasks import uninterrupted
from rollserve.core.text import Decode
from rollserve.errors import BadRequestError, ContextLengthError
from rollserve.ingress import chat_prefix
from rollserve.ingress.chat_history import History, assistant_places
from rollserve.ingress.chat_template import ChatTemplate, Form
from rollserve.ingress.image_room import ImageClaim, ImageRoom
from rollserve.ingress.images import ImageTokens, PromptImages
from rollserve.ingress.text_stream import TextStream
from rollserve.settings import Settings
from rollserve.weights.checkpoint import locate_config

# No real text averages this many, so longer text is refused without the work of tokenizing it.
_CHARACTERS_PER_TOKEN = 128
# What a message costs a template, in characters of text.
_MESSAGE_SIZE = 512


class Tokenizer:
    """Threads share it. Only its first use changes it, and `load` does that."""

    def __init__(self, settings: Settings) -> None:
        self.token_text: Callable[[int], str] = cache(lambda token: self._tokenizer.decode([token]))
        self._settings = settings
        self._tokenizer: Any = None
        self._loading = asyncio.Lock()
        self._image_rooms: dict[str, ImageRoom] = defaultdict(ImageRoom)
        # The import takes seconds, which can pass while the first replica starts.
        self._importing = threading.Thread(target=_tokenizer_class, daemon=True)
        self._importing.start()

    @property
    def loaded(self) -> bool:
        return self._tokenizer is not None

    async def load(self, identity: ModelIdentity) -> None:
        if not self.loaded:
            await uninterrupted(self._load_once(identity))

    def claim_images(self, caller: str) -> ImageClaim:
        return ImageClaim(self._image_rooms[caller], self._settings)

    async def tokenize(self, prompt: Prompt, card: ModelCard) -> ModelInput:
        """For a prompt that is not sampled from."""
        with closing(self.claim_images(working_for.get())) as claim:
            return (await self.encode(prompt, card, partial(claim.fetch, None)))[0]

    async def encode(
        self,
        prompt: Prompt,
        card: ModelCard,
        fetch: Callable[[list[str], ModelCard], Awaitable[list[bytes]]],
        seconds: float | None = None,
    ) -> tuple[ModelInput, int | None]:
        """Also tells where the prompt's continuation starts. Raises TimeoutError if it is late."""
        if prompt.token_ids is not None and prompt.continuation is None and not prompt.images:
            return ModelInput(prompt.token_ids), None
        if seconds is not None and seconds <= 0:
            raise TimeoutError
        for ids in (prompt.token_ids, prompt.required_prefix_token_ids, prompt.continuation):
            if isinstance(ids, array) and len(ids) > card.max_model_len * _CHARACTERS_PER_TOKEN:
                raise _far_too_long(f"{len(ids)} tokens", card)
        async with asyncio.timeout(seconds):
            await self.load(card.identity)
            size, urls = _size(prompt), prompt.images
            if prompt.messages:
                urls = await offload(len(prompt.messages), image_urls, prompt.messages)
            if files := await fetch(urls, card):
                return await offload(LARGE_SIZE + 1, self._encode_with_images, prompt, card, files)
            tokens, start = await offload(size, self._encode, prompt, card)
        return ModelInput.of(tokens), start

    def decoder(self, skip_special_tokens: bool) -> Decode:
        return partial(self._tokenizer.decode, skip_special_tokens=skip_special_tokens)

    def text_stream(self, prompt: ModelInput, sampling: Sampling) -> TextStream:
        return TextStream(getattr(self._tokenizer, "backend_tokenizer", None), prompt, sampling)

    def token_names(self, tokens: Sequence[int]) -> list[str]:
        return list(self._tokenizer.convert_ids_to_tokens(list(tokens)))

    async def _load_once(self, identity: ModelIdentity) -> None:
        async with self._loading:
            if not self.loaded:
                self._tokenizer = await asyncio.to_thread(self._load, identity)

    def _load(self, identity: ModelIdentity) -> Any:
        self._importing.join()
        folder, _ = locate_config(self._settings, identity)
        self._images = ImageTokens(folder, self._settings)
        options = {"trust_remote_code": self._settings.trust_remote_code}
        if (folder / "tekken.json").exists() and (folder / "tokenizer.json").exists():
            options["mistral_format"] = False  # Mistral's own tokenizer has no template.
        tokenizer = _tokenizer_class().from_pretrained(folder, **options)
        if not tokenizer.chat_template and (kept := folder / "chat_template.json").exists():
            tokenizer.chat_template = json.loads(kept.read_bytes())[
                "chat_template"
            ]  # A processor's.
        tokenizer.encode("")
        gc.freeze()  # Keeps full collections from walking everything that the imports built.
        return tokenizer

    def _encode_with_images(
        self, prompt: Prompt, card: ModelCard, files: list[bytes]
    ) -> tuple[ModelInput, int | None]:
        tokens, start = self._encode(prompt, card, images := self._images.of(files, card))
        return images.place(tokens), start

    def _encode(
        self, prompt: Prompt, card: ModelCard, images: PromptImages | None = None
    ) -> tuple[list[int], int | None]:
        # A chat template writes its own special tokens.
        special = (
            prompt.text is not None
            if prompt.add_special_tokens is None
            else prompt.add_special_tokens
        )

        def encode(text: str, special: bool = special) -> list[int]:
            return self._encode_text(images.in_text(text) if images else text, card, special)

        if prompt.token_ids is not None:
            tokens = prompt.token_ids.tolist()
            tokens = images.in_ids(tokens) if images else tokens
        else:
            tokens = (
                self._encode_chat(prompt, card, encode)
                if prompt.text is None
                else encode(prompt.text)
            )
        if not isinstance(more := prompt.continuation, str):
            return (tokens, None) if more is None else ([*tokens, *more], len(tokens))
        # Some tokenizers split a text differently when it stands alone.
        if prompt.text is None or (whole := encode(prompt.text + more))[: len(tokens)] != tokens:
            whole = tokens + encode(more, special=False)
        return whole, len(tokens)

    def _encode_text(self, text: str, card: ModelCard, special: bool) -> list[int]:
        if len(text) > card.max_model_len * _CHARACTERS_PER_TOKEN:
            raise _far_too_long(f"{len(text)} characters", card)
        encode = partial(self._tokenizer.encode, add_special_tokens=special, verbose=False)
        # A result is built with the interpreter's lock held, so a long text is counted in parts.
        if len(text) > (most := max(limits.TOKENIZED_TOKENS, 2 * card.max_model_len)):
            parts = (text[at : at + LARGE_SIZE] for at in range(0, len(text), LARGE_SIZE))
            if any(count > most for count in accumulate(len(encode(part)) for part in parts)):
                raise _far_too_long(f"over {most} tokens", card)
        return list(encode(text))

    def _encode_chat(
        self, prompt: Prompt, card: ModelCard, encode: Callable[..., list[int]]
    ) -> list[int]:
        messages, required = prompt.messages or [], list(prompt.required_prefix_token_ids or ())
        turns, eos = assistant_places(messages), card.eos_token_ids
        if isinstance(prompt, ExtendingPrompt):
            turns = [prompt.prefix_place]
        plain, refusal = partial(encode, special=False), None

        def decode(ids: list[int], skip_special_tokens: bool = False) -> str:
            for each in (min(ids, default=0), max(ids, default=0)):
                if not 0 <= each < card.vocab_size:
                    raise BadRequestError(f"the token id {each} is not in the vocabulary")
            # An image's marks differ between a template and a prompt's ids.
            return self.decoder(skip_special_tokens or has_images)(ids)

        has_images = bool(image_urls(messages))
        for moves_system, form in product((False, True), Form):
            template = ChatTemplate(self._tokenizer, prompt, form, moves_system)
            try:
                template.require_tools_shown(messages)
                history = History(messages, template, plain, decode, eos)
                place, prefix = (
                    (turns[-1], required) if turns and required else history.known_prefix()
                )
                if prefix:
                    return chat_prefix.extend(prefix, messages, place, template, plain, eos)
                tokens = encode(template.render_whole(messages))
            except ContextLengthError:
                raise
            except BadRequestError as error:
                refusal = refusal or error
                continue
            if tokens[: len(required)] != required:
                raise BadRequestError(
                    "required_prefix_token_ids needs an assistant message to stand for"
                )
            return tokens
        assert refusal is not None
        raise refusal


def _far_too_long(size: str, card: ModelCard) -> ContextLengthError:
    return ContextLengthError(
        f"the prompt has {size}, far past the model's context length of {card.max_model_len}"
    )


def _size(prompt: Prompt) -> int:
    """Roughly. A template is a program, so no chat counts as small enough for the loop."""
    parts = prompt.text, prompt.token_ids, prompt.required_prefix_token_ids, prompt.continuation
    size = sum(len(part or ()) for part in parts)
    if prompt.messages is None:
        return size
    if len(prompt.messages) * _MESSAGE_SIZE > LARGE_SIZE:
        return len(prompt.messages) * _MESSAGE_SIZE
    fields = (value for message in prompt.messages for value in message.values())
    return size + INLINE_SIZE + 1 + sum(len(each) for each in fields if isinstance(each, Sized))


def _tokenizer_class() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer
