"""The trainer's adapter names, and the versions that they stand for."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rollserve.client.asynchronous import AsyncClient
from rollserve.client.weights import is_whole_model
from rollserve.errors import BadRequestError, ForbiddenError, NotFoundError, RollserveError, quote

# Some trainers never unload. Older names last for as long as retention keeps their versions.
_PINNED_NAMES = 16
_PIN_SECONDS = 600.0


class Names:
    """A name that is loaded again stands for the new weights, so a second run just starts."""

    def __init__(
        self, client: AsyncClient, policy: str, folders: Sequence[Path], check_base: bool
    ) -> None:
        self.whole: str | None = None
        """What the base model's name stands for, once full weights have come."""
        self._client = client
        self._policy = policy
        self._check_base = check_base
        self._folders = [folder.expanduser().resolve() for folder in folders]
        self._id = uuid.uuid4().hex
        self._versions: dict[str, int] = {}  # oldest first
        self._pinned: set[int] = set()
        self._changing = asyncio.Lock()

    def loaded(self) -> list[str]:
        return list(self._versions)

    def resolve(self, name: str) -> str:
        if name not in self._versions:
            raise NotFoundError(f"the model {quote(name)} has not been loaded through this relay")
        return f"{self._policy}@{self._versions[name]}"

    async def load(self, name: str, path: str) -> None:
        """When it returns, the service has the weights, and the folder may go."""
        folder = await asyncio.to_thread(self._check, path)
        async with self._changing:
            version = await self._client.push(
                self._policy, folder, metadata={"lora_name": name}, check_base=self._check_base
            )
            self._versions.pop(name, None)
            self._versions[name] = version
            await self._pin(renew=False)

    async def load_whole(self, path: str) -> str:
        folder = await asyncio.to_thread(self._check, path)
        if not await asyncio.to_thread(is_whole_model, folder):
            raise BadRequestError(f"{quote(path)} holds no whole model in safetensors")
        async with self._changing:
            version = await self._client.push(self._policy, folder)
            self.whole = self._policy
        return f"{self._policy}@{version}"

    async def unload(self, name: str) -> None:
        async with self._changing:
            self.resolve(name)
            del self._versions[name]
            await self._pin(renew=False)

    async def keep_pins(self) -> None:
        while True:
            await asyncio.sleep(_PIN_SECONDS / 3)
            async with self._changing:
                await self._pin(renew=True)

    async def close(self) -> None:
        self._versions.clear()
        await self._pin(renew=False)

    def _check(self, path: str) -> Path:
        """Links are followed first, those among the folder's files too."""
        try:
            folder = Path(path).resolve()
            inside = self._allows(folder)
            outside = inside and [
                each for each in folder.iterdir() if not self._allows(each.resolve())
            ]
        except (OSError, RuntimeError, ValueError) as error:
            raise BadRequestError(f"cannot read {quote(path)}: {error}") from None
        if not inside or outside:
            refused = outside[0] if outside else path
            raise ForbiddenError(f"{quote(str(refused))} is not under a folder given with --allow")
        return folder

    def _allows(self, path: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in self._folders)

    async def _pin(self, renew: bool) -> None:
        """A failure here loses nothing yet, and the next renewal makes up for it."""
        wanted = set(list(self._versions.values())[-_PINNED_NAMES:])
        for version in wanted if renew else wanted - self._pinned:
            with suppress(RollserveError):
                reference, pin_id = f"{self._policy}@{version}", f"relay-{self._id}-{version}"
                await self._client.pin(reference, seconds=_PIN_SECONDS, pin_id=pin_id)
        for version in self._pinned - wanted:
            with suppress(RollserveError):
                await self._client.unpin(f"relay-{self._id}-{version}")
        self._pinned = wanted
