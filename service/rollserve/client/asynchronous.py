"""The SDK for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Any, Self, Unpack

from rollserve.client import push, rollout
from rollserve.client.adapter import open_adapter
from rollserve.client.endpoint import Endpoint, find_endpoint
from rollserve.client.push import Progress
from rollserve.client.retry import Patience
from rollserve.client.rollout import Groups, PromptLike, RolloutOptions
from rollserve.client.transport import Transport
from rollserve.core.policies import PolicyInfo, PolicyList, Push, check_identifier, check_name
from rollserve.core.results import Group, RolloutEvent
from rollserve.core.schema import parse
from rollserve.core.status import Status
from rollserve.errors import NotFoundError

RETRY_SECONDS = 60.0


def _connect(endpoint: Endpoint) -> Transport:
    # Importing grpc starts threads, which a trainer that forks and uses REST should be spared.
    if endpoint.scheme.startswith("grpc"):
        from rollserve.client.grpc import GrpcTransport

        return GrpcTransport(endpoint)
    from rollserve.client.rest import RestTransport

    return RestTransport(endpoint)


class AsyncClient:
    """`Client` for asyncio, with the same arguments and methods."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        self._transport = _connect(find_endpoint(url, api_key, admin_key))
        self._retry_seconds = retry_seconds

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def push(
        self,
        policy: str,
        adapter: Any,
        config: Any = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        expected_version: int | None = None,
        progress: Progress | None = None,
    ) -> int:
        """Tensors are read while they upload, so take no optimizer step until this returns."""
        opened = await asyncio.to_thread(open_adapter, adapter, config)
        fields = {"policy": policy, "metadata": metadata, "expected_version": expected_version}
        published = await push.send(
            self._transport,
            parse(Push, fields | {"config": opened.config}),
            opened,
            progress or push.report_when_slow(policy),
            Patience(self._retry_seconds),
        )
        return published.version

    async def rollout(
        self, prompts: Iterable[PromptLike], **options: Unpack[RolloutOptions]
    ) -> Groups:
        groups = Groups()
        async with aclosing(self._events(prompts, options)) as events:
            async for event in events:
                if event.group is not None:
                    groups.append(event.group)
                elif (start := event.start) is not None:
                    groups.request_id = start.request_id
                    groups.metadata = {
                        int(version): data for version, data in start.metadata.items()
                    }
        groups.sort(key=lambda group: group.index)
        return groups

    async def stream(
        self, prompts: Iterable[PromptLike], **options: Unpack[RolloutOptions]
    ) -> AsyncGenerator[Group]:
        async with aclosing(self._events(prompts, options)) as events:
            async for event in events:
                if event.group is not None:
                    yield event.group

    async def abort(self, request_id: str) -> bool:
        try:
            await self._call("Abort", request_id=check_identifier(request_id))
        except NotFoundError:
            return False
        return True

    async def policies(self) -> list[PolicyInfo]:
        return PolicyList(**await self._call("ListPolicies")).policies

    async def policy(self, name: str) -> PolicyInfo:
        return PolicyInfo(**await self._call("GetPolicy", name=check_name(name)))

    async def delete_policy(self, name: str) -> None:
        # Never retried: a second try could delete what someone pushed after the first.
        await self._transport.call("DeletePolicy", {"name": check_name(name)})

    async def status(self) -> Status:
        return Status(**await self._call("GetStatus"))

    def _events(
        self, prompts: Iterable[PromptLike], options: RolloutOptions
    ) -> AsyncGenerator[RolloutEvent]:
        request = rollout.build_request(prompts, options)
        return rollout.stream(self._transport, request, Patience(self._retry_seconds))

    async def _call(self, rpc: str, **request: Any) -> dict[str, Any]:
        return await Patience(self._retry_seconds).attempts()(self._transport.call, rpc, request)
