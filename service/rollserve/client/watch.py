"""Notices weights that change while a push reads them, since that would publish a mixture.

torch counts most changes to a tensor, and a file has its time. Neither sees all, such as a write
through `.data`, so a sample of the values is compared too.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollserve.errors import BadRequestError

_SAMPLED = 1024
_FILE_PIECES, _FILE_PIECE_BYTES = 64, 256


class Watch:
    def __init__(self) -> None:
        self._watched: list[tuple[str, Callable[[], Any], Any]] = []

    def tensor(self, name: str, tensor: Any) -> None:
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        self._add(name, lambda: (_changes(local), _sample(local)))

    def file(self, path: Path) -> None:
        self._add(str(path), lambda: (_describe(path), None))

    def check(self) -> None:
        now = [look() for _, look, _ in self._watched]
        before = [each for *_, each in self._watched]
        # Each comparison waits for the GPU, which may be busy, so first all are made at once.
        if _same(now, before):
            return
        for (name, *_), own, earlier in zip(self._watched, now, before, strict=True):
            if not _same([own], [earlier]):
                raise BadRequestError(
                    f"{name} changed while the push was reading it, so nothing was published. "
                    "Leave the weights as they are until the push has ended, or give start_push "
                    "the tensors, which it copies."
                )

    def _add(self, name: str, look: Callable[[], Any]) -> None:
        self._watched.append((name, look, look()))


def _changes(tensor: Any) -> int:
    counts = hasattr(tensor, "is_inference") and not tensor.is_inference()
    return int(tensor._version) if counts else 0


def _sample(tensor: Any) -> Any:
    """A copy of some elements' bytes, spread evenly, on the tensor's own device."""
    per_axis = round(_SAMPLED ** (1 / max(1, tensor.ndim)))
    spread = tensor[tuple(slice(None, None, max(1, size // per_axis)) for size in tensor.shape)]
    if not hasattr(tensor, "detach"):
        return spread.tobytes()
    torch = sys.modules["torch"]
    return (
        spread.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    )


def _same(now: list[Any], before: list[Any]) -> bool:
    """Each entry has a description and a sample."""
    by_device = defaultdict(list)
    for (described, sample), (earlier, old_sample) in zip(now, before, strict=True):
        if described != earlier or (isinstance(sample, bytes) and sample != old_sample):
            return False
        if hasattr(sample, "device"):
            by_device[sample.device].append((sample, old_sample))
    joined = (map(sys.modules["torch"].cat, zip(*e, strict=True)) for e in by_device.values())
    return all(samples.equal(old_samples) for samples, old_samples in joined)


def _describe(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            status, pieces = path.stat(), []
            for index in range(_FILE_PIECES):
                file.seek(status.st_size * index // _FILE_PIECES)
                pieces.append(file.read(_FILE_PIECE_BYTES))
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, pieces
