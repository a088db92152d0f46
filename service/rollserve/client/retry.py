"""When the SDK tries again."""

import logging
import time

import tenacity

from rollserve.errors import OverloadedError, QueueDrainingError, UnavailableError

_FIRST_WAIT_SECONDS = 0.2
_LONGEST_WAIT_SECONDS = 4.0

_log = logging.getLogger("rollserve")


class RetryBudget:
    """Retries passing faults until they have lasted `seconds`, counted from the first of them."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._failing_since: float | None = None

    def attempts(self) -> tenacity.AsyncRetrying:
        return tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((OverloadedError, UnavailableError)),
            stop=self._spent,
            wait=tenacity.wait_random_exponential(_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS),
            reraise=True,
        )

    def renew(self) -> None:
        """Call on progress."""
        self._failing_since = None

    def _spent(self, state: tenacity.RetryCallState) -> bool:
        if (
            self._seconds
            and state.outcome
            and isinstance(state.outcome.exception(), QueueDrainingError)
        ):
            self.renew()
            return False
        if self._failing_since is None:
            self._failing_since = time.monotonic()
            if self._seconds and state.outcome:
                _log.warning(
                    "%s; retrying for up to %g s", state.outcome.exception(), self._seconds
                )
        return time.monotonic() - self._failing_since >= self._seconds
