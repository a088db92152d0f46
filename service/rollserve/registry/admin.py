"""Answers the calls of `core/calls.py`, each in the method of its name, as far as a key may."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic.alias_generators import to_snake

from rollserve.core import calls, holds, limits, policies
from rollserve.core.caller import Caller
from rollserve.core.episodes import EpisodeInfo, EpisodeList
from rollserve.core.holds import Pin
from rollserve.core.messages import as_given
from rollserve.core.model import ModelRecord
from rollserve.core.policies import split_reference
from rollserve.core.schema import Output
from rollserve.core.status import RolloutList, Status
from rollserve.core.tasks import uninterrupted
from rollserve.errors import BadRequestError, ForbiddenError
from rollserve.registry.episodes import Episodes
from rollserve.registry.leases import Leases
from rollserve.registry.publisher import Publisher
from rollserve.registry.retention import Retention
from rollserve.registry.space import Space
from rollserve.registry.uploads import Uploads
from rollserve.store.catalog import Catalog, describe_version
from rollserve.store.holds import Holds

R = TypeVar("R", bound=Output)


@dataclass
class Admin:
    catalog: Catalog
    holds: Holds
    leases: Leases
    retention: Retention
    publisher: Publisher
    uploads: Uploads
    episodes: Episodes
    space: Space
    model: Callable[[], ModelRecord]
    status: Callable[[], Awaitable[Status]]
    set_pause: Callable[[calls.PauseFleet | None], Awaitable[Any]]
    _pinning: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)
    """A pin is written before it is granted, and a second call must not build on it until then."""

    async def answer(self, call: calls.Call[R], caller: Caller) -> R:
        """A caller that leaves cuts no write to the store short."""
        handle = getattr(self, f"_{to_snake(type(call).__name__)}")
        reply: R = await uninterrupted(handle(call, caller))
        return reply

    async def _open_episode(self, call: calls.OpenEpisode, caller: Caller) -> Output:
        caller.check_uses(call.policy)
        caller.priority(call.priority)
        found = await self.retention.keep(*split_reference(call.policy)) if call.policy else None
        if "@" in (call.policy or "") and self.model().card.full_weights:
            raise BadRequestError(
                "with full weights an episode follows pushes, so give no @version"
            )
        await self.space.admit(caller.name, 0)
        return await self.episodes.open(call, caller, found.id if found else None)

    async def _list_episodes(self, call: calls.ListEpisodes, caller: Caller) -> Output:
        own = (each for each in await self.episodes.heads() if caller.may_see(each.caller))
        wanted = (each for each in own if call.policy in (None, each.policy))
        return EpisodeList(episodes=[EpisodeInfo(**each.info()) for each in wanted])

    async def _list_policies(self, _: calls.ListPolicies, caller: Caller) -> Output:
        found = await self.catalog.describe_all()
        return policies.PolicyList(policies=[each for each in found if caller.may_use(each.name)])

    async def _get_policy(self, call: calls.GetPolicy, caller: Caller) -> Output:
        caller.check_uses(call.name)
        return await self.catalog.describe(call.name)

    async def _get_version(self, call: calls.GetVersion, caller: Caller) -> Output:
        caller.check_pushes(call.name)
        manifest = await self.retention.keep(call.name, call.version)
        info = describe_version(manifest)
        if not (parts := limits.part_count(info.size)):
            raise BadRequestError(f"{manifest.id} is the base model, so load that instead")
        return policies.VersionDetail(
            **dict(info), config=manifest.config, parts=parts, files=self.model().files
        )

    async def _delete_policy(self, call: calls.DeletePolicy, caller: Caller) -> Output:
        caller.check_pushes(call.name)
        return await self.catalog.delete(call.name)

    async def _rollback(self, call: calls.Rollback, caller: Caller) -> Output:
        caller.check_pushes(call.name)
        return await self.publisher.rollback(call)

    async def _list_uploads(self, _: calls.ListUploads, caller: Caller) -> Output:
        own = [each for each in self.uploads.describe() if caller.may_push(each.policy)]
        return policies.UploadList(uploads=own)

    async def _cancel_upload(self, call: calls.CancelUpload, caller: Caller) -> Output:
        if any(
            e.upload_id == call.upload_id and caller.may_push(e.policy)
            for e in self.uploads.describe()
        ):
            await self.uploads.cancel(call.upload_id)
        return Output()

    async def _pause_fleet(self, call: calls.PauseFleet, _: Caller) -> Any:
        return await self.set_pause(call)

    async def _resume_fleet(self, *_: object) -> Any:
        return await self.set_pause(None)

    async def _add_pin(self, call: calls.AddPin, caller: Caller) -> Output:
        name, number = split_reference(call.policy)
        caller.check_pushes(name)
        async with self._pinning:
            earlier = await self._find_own_pin(call.pin_id, caller)
            version = (await self.retention.keep(name, number)).id
            expires_at = time.time() + call.seconds
            pin = Pin(
                pin_id=call.pin_id, **version._asdict(), expires_at=expires_at, caller=caller.name
            )
            await self.retention.pin(pin, earlier)
        return pin

    async def _list_pins(self, _: calls.ListPins, caller: Caller) -> Output:
        await self.holds.refresh()
        pins = self.holds.current(Pin)
        return holds.PinList(pins=[each for each in pins if caller.may_push(each.policy)])

    async def _delete_pin(self, call: calls.DeletePin, caller: Caller) -> Output:
        async with self._pinning:
            await self._find_own_pin(call.pin_id, caller)
            return await self.holds.remove(Pin, call.pin_id)

    async def _find_own_pin(self, pin_id: str, caller: Caller) -> Pin | None:
        await self.holds.refresh()
        pin = next((each for each in self.holds.current(Pin) if each.pin_id == pin_id), None)
        if pin is not None and not caller.may_push(pin.policy):
            raise ForbiddenError("that pin is another key's")
        return pin

    async def _add_reservation(self, call: calls.AddReservation, _: Caller) -> Output:
        made = holds.Reservation(**dict(call), expires_at=time.time() + call.seconds)
        await self.holds.put(made.reservation_id, made)
        return made

    async def _list_reservations(self, *_: object) -> Output:
        await self.holds.refresh()
        return holds.ReservationList(reservations=self.holds.current(holds.Reservation))

    async def _delete_reservation(self, call: calls.DeleteReservation, _: Caller) -> Output:
        return await self.holds.remove(holds.Reservation, call.reservation_id)

    async def _list_rollouts(self, _: calls.ListRollouts, caller: Caller) -> Output:
        found = self.leases.listing()
        if caller.role == "admin":
            return found
        own = [each for each in found.rollouts if each.caller == caller.name]
        for each in own:
            each.request_id = as_given(each.request_id)
        return RolloutList(rollouts=own)

    async def _get_status(self, _: calls.GetStatus, caller: Caller) -> Output:
        status = await self.status()
        if caller.role != "admin":  # Replicas name their policies, and a fault may name a key.
            status.replicas, status.keys_fault = [], None
        return status
