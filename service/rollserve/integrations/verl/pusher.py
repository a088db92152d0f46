"""Runs in each of verl's training workers, and pushes their weights."""

import os
from collections.abc import Iterable
from typing import Any

from verl.workers.rollout.base import BaseRollout

from rollserve.client.payload import Taker
from rollserve.integrations.verl.run import Run


class Pusher(BaseRollout):
    def __init__(self, config: Any, model_config: Any, device_mesh: Any) -> None:
        super().__init__(config, model_config, device_mesh)
        self._run = Run.of(self.config)
        self._client = self._run.connect() if int(os.environ.get("RANK", 0)) == 0 else None

    async def update_weights(
        self,
        weights: Iterable[tuple[str, Any]],
        peft_config: Any = None,
        base_sync_done: bool = True,
        global_steps: int | None = None,
        **_: Any,
    ) -> None:
        """Every rank reads all of `weights`, since reading one gathers it."""
        # Before the first adapter comes the frozen base, which the service has.
        client = None if peft_config is not None and not base_sync_done else self._client
        dtype = (await client.status()).dtype if client and peft_config is None else None
        # verl may reuse a tensor's memory for the next.
        tensors = {name: Taker(dtype).host_copy(name, each) for name, each in weights if client}
        if client:
            metadata = {"global_steps": global_steps or 0, "run": self._run.name}
            await client.push(self._run.policy, tensors, peft_config, metadata=metadata)

    async def resume(self, tags: list[str]) -> None:
        """The trainer's GPUs hold nothing of ours."""

    async def release(self) -> None: ...
