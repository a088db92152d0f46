"""Bounds the images that one key has fetched from URLs, and that an ingress still holds.

- A request's first fetch waits its turn until the key has room, and holds nothing meanwhile.
- A later fetch waits only while its request still holds images. So a request that has started never
  waits for another, which a pause may be holding.
"""

import asyncio
from collections.abc import Hashable

from rollserve.core.limits import MIB
from rollserve.core.model import ModelCard
from rollserve.core.tasks import Signal
from rollserve.ingress.images import fetch_images
from rollserve.settings import Settings

_BYTES = 256 * MIB
_FIRST_FETCHES = 16


class ImageRoom:
    def __init__(self) -> None:
        self.held = 0
        self.turns = asyncio.Semaphore(_FIRST_FETCHES)
        self.freed = Signal()


class ImageClaim:
    """One request's part of its key's room."""

    def __init__(self, room: ImageRoom, settings: Settings) -> None:
        self.waiting = False
        self._room, self._settings = room, settings
        self._held: dict[Hashable, int] = {}
        self._has_fetched = False
        self._freed = Signal()

    async def fetch(self, prompt: Hashable, urls: list[str], card: ModelCard) -> list[bytes]:
        room, settings = self._room, self._settings
        if all(url.startswith("data:") for url in urls):  # A request's size bounds these.
            return await fetch_images(urls, settings, card)
        if self._has_fetched:
            while self._held and room.held >= _BYTES:
                self.waiting = True
                try:
                    await self._freed.wait()
                finally:
                    self.waiting = False
            files = await fetch_images(urls, settings, card)
        else:
            async with room.turns:
                while room.held >= _BYTES:
                    await room.freed.wait()
                files = await fetch_images(urls, settings, card)
        self._has_fetched, self._held[prompt] = True, sum(map(len, files))
        room.held += self._held[prompt]
        return files

    def release(self, prompt: Hashable) -> None:
        if prompt in self._held:
            self._room.held -= self._held.pop(prompt)
            self._room.freed.send()
            self._freed.send()

    def close(self) -> None:
        for prompt in list(self._held):
            self.release(prompt)
