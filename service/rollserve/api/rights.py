"""The registry as a key that is no admin's has it. What is not here is refused."""

from typing import Any, NoReturn

from rollserve.core import holds, policies
from rollserve.core.caller import Caller
from rollserve.core.messages import as_given
from rollserve.core.status import RolloutList, Status
from rollserve.errors import ForbiddenError, NotFoundError
from rollserve.registry.registry import Registry


class LimitedRegistry:
    def __init__(self, registry: Registry, caller: Caller) -> None:
        self._registry = registry
        self._caller = caller

    def __getattr__(self, name: str) -> NoReturn:
        raise ForbiddenError("this call needs the admin key")

    async def push(self, push: policies.Push, weights: bytes) -> policies.Published:
        self._caller.check_pushes(push.policy)
        return await self._registry.push(push, weights)

    async def begin_upload(self, request: policies.UploadRequest) -> policies.Upload:
        self._caller.check_pushes(request.policy)
        return await self._registry.begin_upload(request)

    async def put_part(self, upload_id: str, index: int, data: bytes) -> None:
        await self._registry.put_part(await self._own_upload(upload_id), index, data)

    async def commit_upload(self, upload_id: str) -> policies.Published:
        return await self._registry.commit_upload(await self._own_upload(upload_id))

    async def cancel_upload(self, upload_id: str) -> None:
        await self._registry.cancel_upload(await self._own_upload(upload_id))

    async def list_uploads(self) -> policies.UploadList:
        return policies.UploadList(
            uploads=self._changeable((await self._registry.list_uploads()).uploads)
        )

    async def rollback(self, name: str, request: policies.Rollback) -> policies.Published:
        self._caller.check_pushes(name)
        return await self._registry.rollback(name, request)

    async def list_policies(self) -> policies.PolicyList:
        found = (await self._registry.list_policies()).policies
        return policies.PolicyList(
            policies=[each for each in found if self._caller.may_use(each.name)]
        )

    async def policy(self, name: str) -> policies.PolicyInfo:
        self._caller.check_uses(name)
        return await self._registry.policy(name)

    async def version(self, name: str, number: int) -> policies.VersionDetail:
        self._caller.check_pushes(name)
        return await self._registry.version(name, number)

    async def read_part(self, name: str, number: int, index: int) -> bytes:
        self._caller.check_pushes(name)
        return await self._registry.read_part(name, number, index)

    async def delete_policy(self, name: str) -> policies.PolicyInfo:
        self._caller.check_pushes(name)
        return await self._registry.delete_policy(name)

    async def pin(self, request: holds.PinRequest) -> holds.Pin:
        self._caller.check_pushes(request.policy.partition("@")[0])
        await self._check_pin(request.pin_id)
        return await self._registry.pin(request)

    async def list_pins(self) -> holds.PinList:
        return holds.PinList(pins=self._changeable((await self._registry.list_pins()).pins))

    async def unpin(self, pin_id: str) -> holds.Pin:
        await self._check_pin(pin_id)
        return await self._registry.unpin(pin_id)

    async def list_rollouts(self) -> RolloutList:
        found = (await self._registry.list_rollouts()).rollouts
        own = [each for each in found if each.caller == self._caller.name]
        for each in own:
            each.request_id = as_given(each.request_id)
        return RolloutList(rollouts=own)

    async def status(self) -> Status:
        """Replicas name the policies that they hold, and a fault may name a key."""
        return (await self._registry.status()).model_copy(
            update={"replicas": [], "keys_fault": None}
        )

    def _changeable(self, found: list[Any]) -> list[Any]:
        return [each for each in found if self._caller.may_push(each.policy)]

    async def _own_upload(self, upload_id: str) -> str:
        if all(each.upload_id != upload_id for each in (await self.list_uploads()).uploads):
            raise NotFoundError("there is no such upload")
        return upload_id

    async def _check_pin(self, pin_id: str) -> None:
        for pin in (await self._registry.list_pins()).pins:
            if pin.pin_id == pin_id and not self._caller.may_push(pin.policy):
                raise ForbiddenError("that pin is another key's")
