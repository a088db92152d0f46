"""A running sample's text, but for what a later token could change or a stop string cut."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from rollserve.core.inputs import ModelInput
from rollserve.core.requests import Sampling
from rollserve.core.text import CONTEXT_TOKENS, INCOMPLETE


class TextStream:
    """Where it cannot be sure of the text it gives no more, and the rest comes with the ending."""

    def __init__(self, tokenizer: Any, prompt: ModelInput, sampling: Sampling) -> None:
        """`tokenizer` is of the tokenizers library, or None if the model has no such one."""
        context = prompt.token_ids[-CONTEXT_TOKENS:].tolist()
        whole = tokenizer is not None and not tokenizer.decode(context).endswith(INCOMPLETE)
        self._tokenizer = tokenizer if whole else None
        self._stream = DecodeStream(context, sampling.skip_special_tokens)
        self._reach = max(map(len, sampling.stop), default=1) - 1
        self._text = ""

    def add(self, tokens: Sequence[int]) -> str:
        try:
            if self._tokenizer is not None:
                self._text += self._stream.step(self._tokenizer, list(tokens)) or ""
        except Exception:  # A later byte has changed earlier text. The library has no class for it.
            self._tokenizer = None
        sure = max(0, len(self._text) - self._reach)
        given, self._text = self._text[:sure], self._text[sure:]
        return given
