"""The pause, pins and reservations: one object each, shared by every cluster on the store."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from rollserve import logs
from rollserve.core import limits
from rollserve.core.calls import PauseFleet
from rollserve.core.holds import PauseMode, Pin, Reservation
from rollserve.core.jobs import PauseNotice
from rollserve.core.policies import VersionId
from rollserve.core.schema import Output
from rollserve.core.sharing import has_room
from rollserve.errors import NotFoundError, OverloadedError, RollserveError, UnavailableError
from rollserve.store.layout import Store

_PAUSE_KEY = "holds/pause.json"
_USE_SECONDS = 60.0
# Another cluster's clock may be behind this one's.
_LINGER_SECONDS = 60.0


class StoredPause(Output):
    number: int = 0
    mode: PauseMode = "wait"
    expires_at: float = 0


class Use(Output):
    """The versions that one cluster has used lately, which another's retention spares."""

    versions: list[VersionId]
    expiring: list[VersionId] = []
    """Those that it is about to remove."""
    expires_at: float


_Hold = StoredPause | Pin | Reservation | Use
H = TypeVar("H", StoredPause, Pin, Reservation, Use)

_FOLDERS: dict[type[_Hold], str] = {Pin: "pins", Reservation: "reservations", Use: "uses"}


class Holds:
    def __init__(self, store: Store, clock: Callable[[], float] = time.time) -> None:
        self._store = store
        self._clock = clock
        self._own_use = _key(Use, uuid.uuid4().hex)
        self._declared: tuple[set[VersionId], set[VersionId]] = set(), set()
        self._declared_at = 0.0
        self._changing = asyncio.Lock()
        self._held: dict[str, _Hold] = {}
        self._tags: dict[str, str | None] = {}
        self._held, self._tags = self._read_changes()

    @property
    def stored_pause(self) -> StoredPause:
        pause = self._held.get(_PAUSE_KEY)
        return pause if isinstance(pause, StoredPause) else StoredPause()

    @property
    def pause(self) -> PauseNotice:
        pause = self.stored_pause
        return PauseNotice(pause.number, pause.mode if pause.expires_at > self._clock() else None)

    def current(self, kind: type[H]) -> list[H]:
        now = self._clock()
        held = (hold for _, hold in sorted(self._held.items()) if hold.expires_at > now)
        return [hold for hold in held if isinstance(hold, kind)]

    def pinned(self) -> set[VersionId]:
        return {VersionId(pin.policy, pin.version) for pin in self.current(Pin)}

    def spared(self) -> set[VersionId]:
        """Pinned, or in use in another cluster."""
        return self.pinned() | {version for use in self._others_uses() for version in use.versions}

    def expiring_elsewhere(self) -> set[VersionId]:
        return {version for use in self._others_uses() for version in use.expiring}

    def declares(self, version: VersionId) -> bool:
        """Whether other clusters can see that this one uses the version."""
        return version in self._declared[0] and self._clock() < self._declared_at + _USE_SECONDS

    async def refresh(self) -> None:
        async with self._changing:
            self._held, self._tags = await asyncio.to_thread(self._read_changes)
            for key, hold in list(self._held.items()):
                if key != _PAUSE_KEY and self._clock() > hold.expires_at + _LINGER_SECONDS:
                    await self._delete(key)

    async def set_pause(self, request: PauseFleet | None) -> None:
        await self.refresh()
        async with self._changing:
            number, mode = self.pause
            if request is None:
                if mode is not None:
                    await self._write(_PAUSE_KEY, StoredPause(number=number))
                return
            now = self._clock()
            if mode != request.mode:
                # From the clock, so that numbers grow even if the object is lost.
                number = max(number + 1, int(now * 1000))
            pause = StoredPause(number=number, mode=request.mode, expires_at=now + request.seconds)
            await self._write(_PAUSE_KEY, pause)

    async def put(self, name: str, hold: Pin | Reservation) -> None:
        key, kind = _key(type(hold), name), _FOLDERS[type(hold)]
        async with self._changing:
            held = self.current(Pin) if isinstance(hold, Pin) else self.current(Reservation)
            owners = Counter(getattr(each, "caller", "") for each in held)
            if key not in self._held and not has_room(
                owners, getattr(hold, "caller", ""), 1, limits.HOLDS
            ):
                raise OverloadedError(f"there are {limits.HOLDS} {kind} already")
            await self._write(key, hold)

    async def remove(self, kind: type[H], name: str) -> H:
        await self.refresh()
        async with self._changing:
            hold = self._held.get(key := _key(kind, name))
            if not isinstance(hold, kind) or hold.expires_at <= self._clock():
                raise NotFoundError(f"there is no {kind.__name__.lower()} {name!r}")
            await self._delete(key)
            return hold

    async def declare_use(
        self, find: Callable[[], tuple[set[VersionId], set[VersionId]]], hold_seconds: float
    ) -> None:
        """`find` gives the versions that this cluster uses, and those it is about to remove.

        If the registry is lost, they stay declared for the `hold_seconds` that it has promised.
        """
        # On a full disk this can fail, and retention must still run to make room.
        with suppress(UnavailableError):
            async with self._changing:
                now, (used, expiring) = self._clock(), find()
                own = self._held.get(self._own_use)
                covers = own is None or own.expires_at >= now + hold_seconds
                fresh = now < self._declared_at + _USE_SECONDS / 2
                if (used, expiring) == self._declared and fresh and covers:
                    return
                self._declared[0].intersection_update(used)  # The store drops them at any moment.
                if used or expiring:
                    until = now + hold_seconds + _USE_SECONDS
                    use = Use(versions=sorted(used), expiring=sorted(expiring), expires_at=until)
                    await self._write(self._own_use, use)
                elif self._own_use in self._held:
                    await self._delete(self._own_use)
                self._declared, self._declared_at = (used, expiring), now

    def _others_uses(self) -> list[Use]:
        own = self._held.get(self._own_use)
        return [use for use in self.current(Use) if use is not own]

    async def _write(self, key: str, hold: _Hold) -> None:
        await asyncio.to_thread(self._store.bucket.replace, key, hold.model_dump_json().encode())
        self._held[key] = hold
        self._tags.pop(key, None)

    async def _delete(self, key: str) -> None:
        await asyncio.to_thread(self._store.bucket.delete, key)
        del self._held[key]
        self._tags.pop(key, None)

    def _read_changes(self) -> tuple[dict[str, _Hold], dict[str, str | None]]:
        kinds = {f"holds/{folder}": kind for kind, folder in _FOLDERS.items()}
        tags = {key: entry.tag for key, entry in self._store.bucket.entries("holds").items()}
        held: dict[str, _Hold | None] = {}
        for key, tag in tags.items():
            kind = StoredPause if key == _PAUSE_KEY else kinds.get(key.rpartition("/")[0])
            if tag is not None and tag == self._tags.get(key):
                held[key] = self._held.get(key)
            elif kind is not None:
                held[key] = self._read(kind, key)
        return {key: hold for key, hold in held.items() if hold is not None}, tags

    def _read(self, kind: type[_Hold], key: str) -> _Hold | None:
        try:
            return self._store.read(kind, key)
        except UnavailableError:
            raise
        except RollserveError as error:
            logs.warn("a hold is ignored", error=error)
            return None


def _key(kind: type[_Hold], name: str) -> str:
    return f"holds/{_FOLDERS[kind]}/{name}.json"
