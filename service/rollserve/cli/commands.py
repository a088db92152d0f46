"""The commands that call a running service."""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress import DownloadColumn, Progress

from rollserve.cli import tables
from rollserve.cli.output import Flag, console, show
from rollserve.client.synchronous import Client
from rollserve.core.holds import PauseMode
from rollserve.core.results import ErrorInfo, ErrorReply
from rollserve.core.schema import parse_json
from rollserve.core.status import Status
from rollserve.errors import BadRequestError, NotFoundError, UnavailableError

_RETRY_SECONDS = 2.0
_WATCH_SECONDS = 1.0


@Parameter(name="*")
@dataclass(frozen=True)
class Common:
    url: str | None = None
    """The service. Default: ROLLSERVE_URL, else http://127.0.0.1:8000. grpc:// picks gRPC."""
    json: Flag = False
    """Print JSON, for scripts."""

    def client(self) -> Client:
        return Client(self.url, retry_seconds=_RETRY_SECONDS, deltas=False)

    def show(self, data: Any, view: Any) -> None:
        show(self.json, data, view)


DEFAULTS = Common()


def push(
    name: str,
    folder: Path,
    /,
    *,
    draft: Path | None = None,
    metadata: str = "{}",
    expected_version: int | None = None,
    check_base: bool = True,
    common: Common = DEFAULTS,
) -> None:
    """Publish a PEFT adapter, or a whole model, as a policy's next version.

    Args:
        name: The policy.
        folder: What save_pretrained wrote.
        draft: An Eagle3 draft's folder, to go with a whole model.
        metadata: A JSON object to keep with the version.
        expected_version: Publish only if this is the newest version. 0 means that there is none.
        check_base: Refuse an adapter that was trained on another base than the service's.
    """
    errors = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    bar = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)
    with common.client() as client, bar:
        task = bar.add_task("Pushing", total=None)
        version = client.push(
            name,
            folder,
            draft=draft,
            metadata=json_object(metadata, "--metadata"),
            expected_version=expected_version,
            check_base=check_base,
            progress=lambda sent, total: bar.update(task, completed=sent, total=total),
        )
    common.show({"policy": name, "version": version}, f"Published {name}@{version}")


def pull(policy: str, folder: Path, /, *, common: Common = DEFAULTS) -> None:
    """Write a version as a folder that PEFT or transformers loads.

    Args:
        policy: NAME@VERSION, or NAME for the newest.
        folder: Files of the same names in it are replaced.
    """
    with common.client() as client:
        found = client.pull(policy, folder)
    common.show(found.wire(), f"Wrote version {found.version} to {folder}")


def generate(
    *prompts: str,
    policy: str | None = None,
    chat: Flag = False,
    n: Annotated[int, Parameter(name=["--n", "-n"])] = 1,
    max_tokens: int = 64,
    temperature: float = 1.0,
    seed: int | None = None,
    sampling: str = "{}",
    common: Common = DEFAULTS,
) -> None:
    """Generate samples for text prompts.

    Args:
        prompts: The prompts.
        policy: NAME or NAME@VERSION. Default: the base model.
        chat: Send each prompt as a user's message, through the chat template.
        n: Samples for each prompt.
        max_tokens: The most tokens in a sample.
        temperature: 0 is greedy.
        seed: Makes the samples repeatable.
        sampling: Further sampling fields, as a JSON object.
    """
    options: Any = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    options |= json_object(sampling, "--sampling") | {"policy": policy, "n": n}
    asked = [[{"role": "user", "content": text}] if chat else text for text in prompts]
    with common.client() as client:
        groups = client.rollout(asked, **options)
    data = {
        "request_id": groups.request_id,
        "groups": [group.wire() for group in groups],
        "metadata": groups.metadata,
    }
    common.show(data, tables.samples(groups))


def status(*, watch: Flag = False, common: Common = DEFAULTS) -> None:
    """Show the model, its limits and the replicas.

    Args:
        watch: Show it again every second until Ctrl-C, also through an outage.
    """
    with common.client() as client:
        found = client.status()
        if not watch:
            common.show(found.wire(), tables.status(found))
        elif common.json or not sys.stdout.isatty():
            for data, view in _watch(client, found):
                common.show(data, view)
        else:
            with Live(console=console(), auto_refresh=False) as live:
                for _, view in _watch(client, found):
                    live.update(view, refresh=True)


def _watch(client: Client, found: Status) -> Iterator[tuple[Any, RenderableType]]:
    yield found.wire(), tables.status(found)
    while True:
        time.sleep(_WATCH_SECONDS)
        try:
            found = client.status()
        except UnavailableError as error:
            yield ErrorReply(error=ErrorInfo.of(error)).wire(), str(error)
        else:
            yield found.wire(), tables.status(found)


def pause(*, mode: PauseMode = "wait", seconds: float = 600, common: Common = DEFAULTS) -> None:
    """Hold new rollouts in the whole fleet.

    Args:
        mode: Whether running rollouts finish, stand still, or end with what they have.
        seconds: The fleet resumes by itself after this long.
    """
    with common.client() as client:
        client.pause(mode, seconds=seconds)
    common.show({"paused": True}, f"Paused for {seconds:g} s")


def resume(*, common: Common = DEFAULTS) -> None:
    """End a pause."""
    with common.client() as client:
        client.resume()
    common.show({"paused": False}, "Resumed")


def rollback(name: str, version: int, /, *, common: Common = DEFAULTS) -> None:
    """Publish an earlier version's weights as a policy's next version. 0 is the base model."""
    with common.client() as client:
        published = client.rollback(name, version)
    message = f"Published {name}@{published}, with the weights of version {version}"
    common.show({"policy": name, "version": published}, message)


def policies(name: str | None = None, /, *, common: Common = DEFAULTS) -> None:
    """List the policies, or with a name that policy's versions."""
    with common.client() as client:
        if name is None:
            found = client.policies()
            common.show({"policies": [policy.wire() for policy in found]}, tables.policies(found))
        else:
            policy = client.policy(name)
            common.show(policy.wire(), tables.versions(policy))


def delete_policy(name: str, /, *, common: Common = DEFAULTS) -> None:
    """Remove a policy. Its running rollouts finish, and a later push goes on with its numbering."""
    with common.client() as client:
        client.delete_policy(name)
    common.show({"deleted": name}, f"Deleted {name}")


def pin(
    policy: str | None = None,
    /,
    *,
    seconds: float = 3600,
    pin_id: Annotated[str | None, Parameter(name="--id")] = None,
    remove: Flag = False,
    common: Common = DEFAULTS,
) -> None:
    """Keep retention off a version for a time. Without a policy, list the pins.

    Args:
        policy: NAME@VERSION, or NAME for the version that is newest now.
        seconds: The pin ends by itself after this long.
        pin_id: Giving a pin's id again replaces that pin.
        remove: Remove the pin that --id names.
    """
    with common.client() as client:
        if remove:
            if pin_id is None or policy is not None:
                raise BadRequestError("--remove needs --id, and no policy")
            if not client.unpin(pin_id):
                raise NotFoundError(f"there is no pin {pin_id!r}")
            common.show({"removed": pin_id}, f"Removed {pin_id}")
        elif policy is None:
            found = client.pins()
            common.show({"pins": [each.wire() for each in found]}, tables.pins(found))
        else:
            made = client.pin(policy, seconds=seconds, pin_id=pin_id)
            common.show(made.wire(), tables.pins([made]))


def rollouts(*, common: Common = DEFAULTS) -> None:
    """List the rollouts that are running or waiting, oldest first."""
    with common.client() as client:
        found = client.rollouts()
    common.show({"rollouts": [each.wire() for each in found]}, tables.rollouts(found))


def episodes(*, policy: str | None = None, common: Common = DEFAULTS) -> None:
    """List the open episodes and those that were closed last, oldest first.

    Args:
        policy: Only those of this policy.
    """
    with common.client() as client:
        found = client.episodes(policy)
    common.show({"episodes": [each.wire() for each in found]}, tables.episodes(found))


def abort(request_id: str, /, *, common: Common = DEFAULTS) -> None:
    """Abort a rollout. Its caller gets the partial samples."""
    with common.client() as client:
        if not client.abort(request_id):
            raise NotFoundError(f"no rollout {request_id!r} is running")
    common.show({"aborted": request_id}, f"Aborted {request_id}")


def json_object(text: str, flag: str) -> dict[str, Any]:
    value = parse_json(text, flag)
    if not isinstance(value, dict):
        raise BadRequestError(f"{flag} must be a JSON object")
    return value
