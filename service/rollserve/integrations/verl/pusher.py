"""Runs in each of verl's training workers, and pushes their weights."""

import os
from collections import deque
from collections.abc import Iterable
from typing import Any

from verl.workers.rollout.base import BaseRollout

from rollserve.client.asynchronous import AsyncClient
from rollserve.client.payload import Taker
from rollserve.integrations.verl.run import find_run


class Pusher(BaseRollout):
    _client: AsyncClient | None = None
    """It keeps the last full weights, for deltas."""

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
        if int(os.environ.get("RANK", 0)) or (peft_config is not None and not base_sync_done):
            deque(weights, 0)
            return
        run = await find_run()
        client = self._client = self._client or run.connect()
        dtype = (await client.status()).dtype if peft_config is None else None
        # verl may reuse a tensor's memory for the next.
        tensors = {name: Taker(dtype).host_copy(name, each) for name, each in weights}
        if peft_config is not None and (base := getattr(self.model_config, "local_path", None)):
            peft_config = {**peft_config, "base_model_name_or_path": base}  # The SDK samples that.
        metadata = {"global_steps": global_steps or 0, "run": run.name}
        await client.push(
            run.policy, tensors, peft_config, metadata=metadata, check_base=run.check_base
        )

    async def resume(self, tags: list[str]) -> None:
        """The trainer's GPUs hold nothing of ours."""

    async def release(self) -> None: ...
