"""The registry's CPU time for a request and for a round of reports, by how much it knows.

    python -m benchmarks.registry

It runs in this process, on a store in a folder. Reports are pickled, as they are on their way,
and have the metrics of as many policies as an ingress keeps apart.
"""

import asyncio
import pickle
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import cyclopts

from benchmarks.figures import Figures, alternating
from benchmarks.scripted import HARDWARE, Pretence
from rollserve.core.jobs import PauseNotice
from rollserve.core.messages import Claim, IngressReport, LeaseId, LeaseRequest, Origin, Release
from rollserve.core.policies import VersionId
from rollserve.ingress.metrics import RolloutMetrics
from rollserve.registry.metrics import Family, flatten
from rollserve.registry.registry import Registry
from rollserve.settings import Settings
from rollserve.store.layout import Manifest, Store, Weights

_INGRESSES, _REPEATS = 16, 50
_ORIGIN = Origin("api", "p", 0, 0.0)


class Arm:
    """Every version keeps its weights, which is the most that the registry can have to know."""

    def __init__(self, folder: Path, versions: int, leases: int, changed: int) -> None:
        self.name = f"{versions} versions, {leases} leases, {changed} change"
        Store(str(folder)).record_model(Pretence.record)
        for part in ("weights", "policies/p"):
            (folder / part).mkdir(parents=True)
        for version in range(1, versions + 1):
            weights = Weights(key=f"weights/{version}", digest="", size=0)
            manifest = Manifest(policy="p", version=version, created_at=0, weights=weights)
            (folder / weights.key).touch()
            (folder / f"policies/p/{version:010d}.json").write_text(manifest.model_dump_json())
        settings = Settings(model="m", store=str(folder), keep_versions=versions)
        self._registry = Registry(settings)
        self._versions, self._leases, self._changed = versions, leases, changed

    async def begin(self) -> None:
        for ingress in range(_INGRESSES):
            report = self._report(ingress, self._leases, 2, complete=True)
            await self._registry.exchange(str(ingress), pickle.loads(report), [])
        self._reports = [self._report(each, self._changed, 1, False) for each in range(_INGRESSES)]

    async def request(self) -> None:
        """On an older version, which is the harder to find."""
        policy, lease = f"p@{self._versions // 2}", LeaseId("one")
        await self._registry.look_up(policy)
        for call in (LeaseRequest(lease, _ORIGIN._replace(policy=policy), 1), Release(lease)):
            await self._registry.exchange("0", None, [call])

    async def round(self) -> None:
        """Each ingress reports, and retention sweeps."""
        for ingress, report in enumerate(self._reports):
            await self._registry.exchange(str(ingress), pickle.loads(report), [])
        await self._registry.retention.sweep()

    def _report(self, ingress: int, leases: int, samples: int, complete: bool) -> bytes:
        version = VersionId("p", self._versions)
        claims = {
            LeaseId(f"{ingress}-{index}"): Claim(_ORIGIN, frozenset([version]), samples, version)
            for index in range(leases // _INGRESSES)
        }
        return pickle.dumps(IngressReport(claims, complete, True, PauseNotice(), 0, _metrics()))


@cache
def _metrics() -> list[Family]:
    metrics, group = RolloutMetrics(), Mock(prompt=[], samples=[])
    for policy in range(100):
        metrics.note_waited(owner := (str(policy), "api"), 1)
        metrics.note_group(owner, group)
    return flatten(metrics.registry.collect())


async def _milliseconds(work: Callable[[], Awaitable[None]]) -> float:
    await work()
    began = time.process_time()
    for _ in range(_REPEATS):
        await work()
    return (time.process_time() - began) / _REPEATS * 1000


async def measure(arms: list[Arm], rounds: int, figures: Figures) -> None:
    for arm in arms:
        await arm.begin()
    for arm in alternating(arms, rounds):
        figures.note("a request, ms", arm.name, await _milliseconds(arm.request))
        figures.note("a round, ms", arm.name, await _milliseconds(arm.round))


def main(*, rounds: int = 5, output: Path | None = None) -> None:
    figures = Figures(HARDWARE, output)
    sizes = [(100, 640, 160), (10_000, 640, 160), (10_000, 64_000, 160), (10_000, 64_000, 1_600)]
    with tempfile.TemporaryDirectory() as folder:
        arms = [Arm(Path(folder, str(place)), *size) for place, size in enumerate(sizes)]
        asyncio.run(measure(arms, rounds, figures))
    figures.summarize()


if __name__ == "__main__":
    cyclopts.run(main)
