"""A fault in how vLLM sets llguidance up."""

import copy
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper
from vllm.v1 import structured_output
from vllm.v1.structured_output.backend_guidance import GuidanceBackend


class Backend(GuidanceBackend):
    """llguidance takes every added token such as `<think>` for a special one, which no text in a
    grammar may be, and then breaks off. Here only those that the tokenizer calls special are."""

    ll_tokenizer: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        stock = self.ll_tokenizer
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        plain = {token for token, about in added.items() if not about.special}
        special = {each for each in range(stock.vocab_size) if stock.is_special_token(each)} - plain

        def encode(text: bytes) -> list[int]:
            tokens = stock.tokenize_bytes(text)
            return list(
                tokens if special.isdisjoint(tokens) else stock.greedy_tokenize(text.decode())
            )

        vars(encode).update(
            eos_token_id=stock.eos_token,
            bos_token_id=None,
            tokens=[stock.decode_bytes([each]) for each in range(stock.vocab_size)],
            special_token_ids=sorted(special),
        )
        self.special = {stock.decode_bytes([each]) for each in special}
        self.ll_tokenizer = LLTokenizer(TokenizerWrapper(encode))

    def compile_grammar(self, *given: Any, **named: Any) -> Any:
        """vLLM keeps the grammar on the back end meanwhile, though threads share that."""
        return GuidanceBackend.compile_grammar(copy.copy(self), *given, **named)


def take_added_tokens_for_text() -> None:
    structured_output.GuidanceBackend = Backend
