"""Parses a request without holding the event loop.

A parser's one call keeps Python's lock, also in a thread. So a large body goes to a helper process,
which runs this module, and comes back checked and packed, a little at a time. A
ProcessPoolExecutor unpickles in one call: for 35 MiB of messages that held the loop for 340 ms and
more, against 19 here.
"""

import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rollserve.core import limits
from rollserve.core.pacing import offload
from rollserve.core.schema import M, parse
from rollserve.core.sharing import FairThreads
from rollserve.errors import RollserveError, TooLargeError, UnavailableError

Decode = Callable[[bytes], Any]

_LARGE_BYTES = limits.MIB

# Each thread keeps a helper, which ends when its input closes.
_threads = FairThreads(2, "parsing")
_own = threading.local()


async def parse_body(kind: type[M], decode: Decode, body: bytes) -> M:
    """`decode` gives plain data, and must be a function that another process can import."""
    if len(body) <= _LARGE_BYTES:
        return await offload(len(body), lambda: parse(kind, decode(body), "body"))
    return await _threads.run(_ask_helper, kind, decode, body)


def _ask_helper(kind: type[M], decode: Decode, body: bytes) -> M:
    if getattr(_own, "helper", None) is None or _own.helper.poll() is not None:
        command = [sys.executable, "-P", "-m", __name__]
        _own.helper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    helper = _own.helper
    try:
        pickle.dump((kind, decode, body), helper.stdin)
        helper.stdin.flush()
        answer: M | RollserveError = pickle.load(helper.stdout)
    except (EOFError, OSError, pickle.UnpicklingError) as error:
        helper.kill()
        helper.wait()
        raise UnavailableError("the process that parses large requests has died") from error
    if isinstance(answer, RollserveError):
        raise answer
    return answer


def _check_containers(data: Any) -> Any:
    """Each costs the ingress time whenever Python collects garbage."""
    count, open_ones = 0, [data] if isinstance(data, dict | list) else []
    while open_ones:
        node = open_ones.pop()
        children = node.values() if isinstance(node, dict) else node
        if not {dict, list}.isdisjoint(map(type, children)):
            open_ones += (child for child in children if isinstance(child, dict | list))
        if (count := count + 1) + len(open_ones) > limits.REQUEST_CONTAINERS:
            raise TooLargeError(
                f"the request has over {limits.REQUEST_CONTAINERS} objects and lists; split it"
            )
    return data


def _answer(kind: type[M], decode: Decode, body: bytes) -> M | RollserveError:
    try:
        return parse(kind, _check_containers(decode(body)), "body")
    except RollserveError as error:
        return error


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
