"""`rollserve verify`."""

import sys
import uuid
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from rollserve.cli.commands import DEFAULTS, Common
from rollserve.cli.output import Flag
from rollserve.client.synchronous import Client
from rollserve.core.results import Group
from rollserve.errors import BadRequestError, RollserveError

_PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Seven times twelve is",
    "Once upon a time,",
]
# Enough groups to reach each replica of a small fleet.
_REPEATS = 2
_TOKENS = 24
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.05


def verify(
    folder: Path,
    /,
    *,
    policy: str | None = None,
    model: str | None = None,
    tolerance: float | None = None,
    trust_remote_code: Flag = False,
    common: Common = DEFAULTS,
) -> None:
    """Check a live service's logprobs against transformers and PEFT. Exits with 1 if they differ.

    Args:
        folder: An adapter, or with --policy also a whole model.
        policy: NAME or NAME@VERSION, if the service has these weights already. Default: push them
            as a new policy, and delete it afterwards.
        model: The base model, as this machine finds it. Default: as the service names it.
        tolerance: The mean gap to allow. Default: 0.001 if the service runs float32, else 0.05.
        trust_remote_code: Run code that comes with the model.
    """
    if find_spec("peft") is None:
        raise RollserveError("verify needs transformers and PEFT; add the verify extra")
    if not (folder := folder.expanduser()).is_dir():
        raise BadRequestError(f"{folder} is not a folder")
    with common.client() as client:
        status = client.status()
        if status.full_weights and policy is None:
            raise BadRequestError(
                "a push would replace this service's full weights; name the version with --policy"
            )
        groups = _draw(client, folder, policy)
    from rollserve.evaluation.reference import Reference

    revision = None if model else status.revision
    gaps = Reference(folder, model or status.model, revision, trust_remote_code).compare(groups)
    if tolerance is None:
        tolerance = _FLOAT32_TOLERANCE if status.dtype == "float32" else _HALF_TOLERANCE
    gap, ignored = gaps.reference, gaps.without_adapter
    # A weak adapter may move logprobs by less than the tolerance.
    passed = gap.mean <= tolerance and not (ignored and 2 * ignored.mean < gap.mean)
    lines = [f"Gap in logprobs over {gaps.tokens} tokens, with the service in {status.dtype}:"]
    for label, each in (("reference", gap), ("without the adapter", ignored)):
        if each is not None:
            lines.append(f"  {label:<21}mean {each.mean:.2g}, largest {each.largest:.2g}")
    lines.append(f"{'Passed' if passed else 'Failed'}, at a tolerance of {tolerance:g}")
    common.show(gaps.wire() | {"tolerance": tolerance, "passed": passed}, "\n".join(lines))
    if not passed:
        sys.exit(1)


def _draw(client: Client, folder: Path, policy: str | None) -> list[Group]:
    with ExitStack() as cleanup:
        if policy is None:
            client.push(policy := f"verify-{uuid.uuid4().hex[:12]}", folder, check_base=False)
            cleanup.callback(client.delete_policy, policy)
        prompts = _PROMPTS * _REPEATS
        groups = client.rollout(prompts, policy=policy, max_tokens=_TOKENS, ignore_eos=True)
    for group in groups:
        if group.error is not None:
            raise group.error.exception()
    return groups
