"""A running sample's reasoning and content, as far as the whole reply is sure to begin so.

Tool calls come with the ending. Until then none is sure: parsers write their arguments anew, and
give a malformed call back as content.
"""

from typing import NamedTuple

from rollserve.core.jobs import Format


class Said(NamedTuple):
    reasoning: str = ""
    content: str = ""


class MessageStream:
    def __init__(self, form: Format) -> None:
        self._form = form
        self._part: str | None = "start"
        """None once nothing more is sure."""
        self._unread = ""
        self._given: dict[str, list[str]] = {part: [] for part in Said._fields}

    def add(self, text: str) -> Said:
        form, new = self._form, {}
        self._unread += text if self._part else ""
        if self._part == "start":
            if form.opens and self._unread.startswith(form.opens):
                self._part, self._unread = "reasoning", self._unread[len(form.opens) :]
            elif not form.opens.startswith(self._unread):
                self._part = form.bare
        if self._part == "reasoning":
            new["reasoning"] = self._read("reasoning", form.closes)
        if self._part == "content" and form.calls is not None:
            new["content"] = self._read("content", None)
        return Said(**new)

    def rest(self, whole: Said) -> Said:
        """What the parsed message has beyond that."""
        given = ("".join(each) for each in self._given.values())
        return Said(*(text[len(own) :] for text, own in zip(whole, given, strict=True)))

    def _read(self, part: str, closes: str | None) -> str:
        marks = [*filter(None, [closes]), *(self._form.calls or ())]
        end = min((_start(self._unread, mark) for mark in marks), default=len(self._unread))
        text, self._unread = self._unread[:end], self._unread[end:]
        closed = bool(closes and self._unread.startswith(closes))
        if closed:
            self._part, self._unread = "content", self._unread[len(closes or "") :]
        stripped = part in self._form.stripped
        if stripped or not (closed or self._form == Format()):
            kept = text.rstrip()
            text, self._unread = kept, text[len(kept) :] * (not closed) + self._unread
        if stripped and not self._given[part]:
            text = text.lstrip()
        self._given[part] += [text] * bool(text)
        return text


def _start(text: str, mark: str) -> int:
    """Where the mark is, or may yet turn out to be."""
    if (found := text.find(mark)) >= 0:
        return found
    starts = range(max(0, len(text) - len(mark)), len(text) + 1)
    return next(start for start in starts if mark.startswith(text[start:]))
