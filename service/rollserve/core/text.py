"""A sample's text, and where a stop string ends it.

tokenizers' DecodeStream holds back all of a token that ends inside a character. With it, a stop
string that such a token completes would be found too late.
"""

from collections.abc import Callable, Sequence

from rollserve.core.jobs import Finish
from rollserve.core.requests import Sampling

Decode = Callable[[list[int]], str]

# Enough to complete a UTF-8 character, and to keep a space that decoders drop at the start.
CONTEXT_TOKENS = 4
PROMPT_END_TOKENS = 16
INCOMPLETE = "\ufffd"


def _shared_length(before: str, after: str) -> int:
    """More tokens can change the end of a text, where a character was incomplete."""
    length = len(before)
    while not after.startswith(before[:length]):
        length -= 1
    return length


def _decode_after(decode: Decode, before: list[int], tokens: list[int]) -> str:
    context = before[-CONTEXT_TOKENS:]
    text = decode(context + tokens)
    return text[_shared_length(decode(context), text) :]


def _completed(stop: str, before: str, after: str) -> int:
    """Where `stop` starts in `after` if the text added to `before` completes it, else -1."""
    return after.find(stop, max(0, _shared_length(before, after) - len(stop) + 1))


def sample_text(
    decode: Decode, prompt: list[int], tokens: list[int], finish: Finish, sampling: Sampling
) -> str:
    stop = finish.stop_reason
    text = _decode_after(decode, prompt, tokens)
    if finish.reason != "stop":
        return text
    before = _decode_after(decode, prompt, tokens[:-1])
    if not isinstance(stop, str):
        return text if sampling.include_stop_str_in_output else before
    start = _completed(stop, before, text)
    if start < 0:
        return text
    return text[: start + len(stop) * sampling.include_stop_str_in_output]


def has_closed_reasoning(prompt_end: str, closes: str | None) -> bool:
    """A template may end the prompt so, and then all of a sample is its answer."""
    return bool(closes and prompt_end.rstrip().endswith(closes))


class StopScanner:
    """Finds the token that completes a stop string, however the tokens are split into chunks."""

    def __init__(
        self,
        decode: Decode,
        stops: Sequence[str],
        min_tokens: int,
        prompt: Sequence[int],
        generated: Sequence[int],
    ) -> None:
        self._decode = decode
        self._stops = stops
        self._reach = max(map(len, stops)) + CONTEXT_TOKENS
        context = prompt[-CONTEXT_TOKENS:]
        self._tokens = [*context, *generated]
        self._first = len(context)
        self._first_to_stop = self._first + min_tokens

    def scan(self, chunk: list[int]) -> tuple[int, str] | None:
        """If a stop string ends in this chunk: how many of its tokens to keep, and the string."""
        seen = len(self._tokens)
        start, before = self._window(seen)
        self._tokens += chunk
        whole = self._text(start, len(self._tokens))
        # A later token can turn a character back into bytes, so then only the slow way is sure.
        if INCOMPLETE not in whole and not self._first_completed(before, whole):
            return None
        for position in range(seen, len(self._tokens)):
            after = self._text(start, position + 1)
            if position >= self._first_to_stop and (stop := self._first_completed(before, after)):
                return position + 1 - seen, stop
            before = after
        return None

    def _window(self, end: int) -> tuple[int, str]:
        """Trailing tokens whose text covers the longest stop string. A token may have no text."""
        width = self._reach
        while True:
            start = max(self._first, end - width)
            text = self._text(start, end)
            if start == self._first or len(text) >= self._reach:
                return start, text
            width *= 2

    def _text(self, start: int, end: int) -> str:
        before = self._tokens[max(0, start - CONTEXT_TOKENS) : start]
        return _decode_after(self._decode, before, self._tokens[start:end])

    def _first_completed(self, before: str, after: str) -> str | None:
        starts = {stop: _completed(stop, before, after) for stop in self._stops}
        found = [stop for stop, start in starts.items() if start >= 0]
        return min(found, key=lambda stop: starts[stop] + len(stop), default=None)
