"""What a replica needs of an engine."""

from collections.abc import AsyncGenerator, Collection
from pathlib import Path
from typing import Any, Protocol

from prometheus_client.core import Metric

from rollserve.core.jobs import Chunk, Format, GroupJob, ParseJob, SampleJob
from rollserve.core.model import ModelRecord
from rollserve.core.policies import VersionId
from rollserve.core.status import EngineBuild


class Backend(Protocol):
    """`load` gives a handle to a version, which `generate` and `unload` take."""

    record: ModelRecord
    build: EngineBuild

    @property
    def dead(self) -> bool: ...

    async def load(self, version: VersionId) -> Any: ...

    async def unload(self, loaded: Any) -> None: ...

    async def replace(self, file: Path | None) -> None:
        """Takes on full weights, or the base model's. If that fails, it is dead."""

    def generate(
        self, request_id: str, job: GroupJob, sample: SampleJob, loaded: Any, rank: int
    ) -> AsyncGenerator[Chunk]:
        """Of the samples that wait, the one with the lowest `rank` starts first."""

    async def abort(self, request_ids: Collection[str]) -> None: ...

    def parse(self, job: ParseJob) -> list[dict[str, Any]]: ...

    def describe_format(self, tools: list[Any] | None, variables: dict[str, Any]) -> Format: ...

    async def ping(self) -> None:
        """Returns once the engine's loop has turned."""

    def metrics(self) -> list[Metric]: ...

    def stop(self) -> None: ...
