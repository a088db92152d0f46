"""An ingress's calls to replicas.

A call costs Serve more than all else in a small rollout, and so does each message of its reply. So
when groups come quickly, those for one replica share a call.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ray.serve.handle import DeploymentHandle

from rollserve.core.jobs import ChunkBatch, Format, GroupJob, GroupReply, ParseJob
from rollserve.core.tasks import spawn
from rollserve.errors import ReplicaLostError
from rollserve.fleet.links import own_errors

# After this many calls to a replica at once, further ones are this far apart.
_BURST, _CALL_SECONDS = 4, 0.04
_GROUPS_IN_A_CALL = 256
_TOKENS_IN_A_CALL = 2**21


@dataclass(eq=False)
class _Group:
    job: GroupJob
    replies: asyncio.Queue[GroupReply] = field(default_factory=asyncio.Queue)
    call: "_Call | None" = None


class _Call:
    def __init__(
        self,
        generate: DeploymentHandle,
        cancel: DeploymentHandle,
        replica: str,
        groups: list[_Group],
    ) -> None:
        self._generate, self._cancel = generate, cancel
        self._replica = replica
        self._open = {group.job.id: group for group in groups}
        self._unwanted: set[str] = set()
        self._cancelling: asyncio.Task[None] | None = None
        self._reading = spawn(self._read())
        self._reading.add_done_callback(lambda _: self._cancelling and self._cancelling.cancel())

    def cancel(self, group_id: str) -> None:
        self._open.pop(group_id, None)
        self._unwanted.add(group_id)
        if not self._open:
            self._reading.cancel()
        elif self._cancelling is None or self._cancelling.done():
            self._cancelling = spawn(self._send_cancellations())

    async def _read(self) -> None:
        jobs = [group.job for group in self._open.values()]
        replies, last = None, None
        try:
            with own_errors(ReplicaLostError("the replica died")):
                async for message in (replies := self._generate.remote(self._replica, jobs)):
                    for group_id, reply in message:
                        self._deliver(group_id, reply)
        except asyncio.CancelledError:
            if replies is not None:
                replies.cancel()
            raise
        except Exception as error:
            last = error
        for group_id in list(self._open):
            self._deliver(group_id, last)

    def _deliver(self, group_id: str, reply: GroupReply) -> None:
        if isinstance(reply, ChunkBatch):
            self._replica = reply.replica
            if group_id not in self._open:  # Its cancellation came too early, or went elsewhere.
                self.cancel(group_id)
        if group := self._open.get(group_id):
            group.replies.put_nowait(reply)
            if not isinstance(reply, ChunkBatch):
                group.call = None
                del self._open[group_id]
                if self._unwanted and not self._open:
                    self._reading.cancel()

    async def _send_cancellations(self) -> None:
        sent: set[str] = set()
        while more := self._unwanted - sent:
            sent |= more
            asked = self._cancel.remote(self._replica, more)
            try:
                with suppress(ReplicaLostError), own_errors(ReplicaLostError()):
                    await asked
            except asyncio.CancelledError:
                asked.cancel()
                raise


class ReplicaLink:
    routable: ClassVar[tuple[str, ...]] = ()
    """Set by Serve's router in this process, which alone knows."""

    def __init__(self, replicas: DeploymentHandle) -> None:
        self._parse = replicas.options(method_name="parse")
        self._describe_format = replicas.options(method_name="describe_format")
        self._generate = replicas.options(stream=True, method_name="generate")
        self._cancel = replicas.options(method_name="cancel")
        self._recall = replicas.options(method_name="recall")
        self._unsent: dict[str, deque[_Group]] = {}
        self._due_at: dict[str, float] = {}

    def replicas(self) -> tuple[str, ...]:
        return self.routable

    async def generate(self, replica: str, job: GroupJob) -> AsyncGenerator[ChunkBatch]:
        if replica not in self._unsent:
            spawn(self._send(replica))
        unsent = self._unsent.setdefault(replica, deque())
        unsent.append(group := _Group(job))
        try:
            while isinstance(reply := await group.replies.get(), ChunkBatch):
                yield reply
            if reply is not None:
                raise reply
        finally:
            if group.call is not None:
                group.call.cancel(job.id)
            elif group in unsent:
                unsent.remove(group)

    async def recall(self, replica: str, job_ids: set[str]) -> None:
        with suppress(ReplicaLostError), own_errors(ReplicaLostError()):
            await self._recall.remote(replica, job_ids)

    async def parse(self, job: ParseJob) -> list[dict[str, Any]]:
        with own_errors(ReplicaLostError("the replica died")):
            return list(await self._parse.remote(None, job))

    async def describe_format(self, tools: list[Any] | None, variables: dict[str, Any]) -> Format:
        with own_errors(ReplicaLostError("the replica died")):
            found: Format = await self._describe_format.remote(None, tools, variables)
            return found

    async def _send(self, replica: str) -> None:
        while unsent := self._unsent[replica]:
            now = time.monotonic()
            due_at = max(self._due_at.get(replica, 0), now - _BURST * _CALL_SECONDS) + _CALL_SECONDS
            self._due_at[replica] = due_at
            await asyncio.sleep(due_at - now)
            groups: list[_Group] = []
            tokens = 0
            while unsent and len(groups) < _GROUPS_IN_A_CALL and tokens < _TOKENS_IN_A_CALL:
                groups.append(unsent.popleft())
                tokens += len(groups[-1].job.prompt)
            if groups:
                call = _Call(self._generate, self._cancel, replica, groups)
                for group in groups:
                    group.call = call
        del self._unsent[replica]
        if len(self._due_at) > 2 * len(self.routable):
            self._due_at = {each: at for each, at in self._due_at.items() if each in self.routable}
