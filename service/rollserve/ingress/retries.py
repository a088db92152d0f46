"""When a group that loses replicas is tried again."""

from rollserve.errors import EngineDiedError, ReplicaLostError, RollserveError

_LOSSES = 8
_FRUITLESS_DEATHS = 3


class Retries:
    """A group under which engines die before it gets a token may be what kills them."""

    def __init__(self) -> None:
        self._losses = 0
        self._fruitless_deaths = 0

    @property
    def suspect(self) -> bool:
        """Suspects get their last try one at a time, so that one of them cannot sink the rest."""
        return self._fruitless_deaths == _FRUITLESS_DEATHS - 1

    def note_progress(self) -> None:
        self._fruitless_deaths = 0

    def note(self, loss: ReplicaLostError) -> None:
        """Raises if the group has had its tries."""
        self._losses += 1
        self._fruitless_deaths += isinstance(loss, EngineDiedError)
        if self._fruitless_deaths == _FRUITLESS_DEATHS:
            raise RollserveError(f"{_FRUITLESS_DEATHS} engines in a row died on this prompt")
        if self._losses == _LOSSES:
            raise RollserveError(f"{_LOSSES} replicas were lost while running this prompt")
