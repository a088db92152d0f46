"""The commands that call a running service."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from rollserve.cli import tables
from rollserve.client.synchronous import Client
from rollserve.core.schema import parse_json
from rollserve.errors import BadRequestError

_RETRY_SECONDS = 2.0

_Flag = Annotated[bool, Parameter(negative="")]


@Parameter(name="*")
@dataclass(frozen=True)
class Common:
    url: str | None = None
    """The service. Default: ROLLSERVE_URL, else http://127.0.0.1:8000. grpc:// picks gRPC."""
    json: _Flag = False
    """Print JSON, for scripts."""

    def client(self) -> Client:
        return Client(self.url, retry_seconds=_RETRY_SECONDS)

    def show(self, data: Any, view: Any) -> None:
        if self.json:
            print(json.dumps(data))
        else:
            Console(markup=False, highlight=False, emoji=False).print(view)


_DEFAULTS = Common()


def push(
    name: str,
    adapter_dir: Path,
    /,
    *,
    metadata: str = "{}",
    expected_version: int | None = None,
    common: Common = _DEFAULTS,
) -> None:
    """Publish a PEFT adapter as a policy's next version.

    Args:
        name: The policy.
        adapter_dir: A folder with adapter_config.json and adapter_model.safetensors.
        metadata: A JSON object to keep with the version.
        expected_version: Publish only if this is the newest version. 0 means that there is none.
    """
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with common.client() as client, bar:
        task = bar.add_task("Pushing", total=None)
        version = client.push(
            name,
            adapter_dir,
            metadata=_json_object(metadata, "--metadata"),
            expected_version=expected_version,
            progress=lambda sent, total: bar.update(task, completed=sent, total=total),
        )
    common.show({"policy": name, "version": version}, f"Published {name}@{version}")


def generate(
    *prompts: str,
    policy: str | None = None,
    chat: _Flag = False,
    n: Annotated[int, Parameter(name=["--n", "-n"])] = 1,
    max_tokens: int = 64,
    temperature: float = 1.0,
    seed: int | None = None,
    sampling: str = "{}",
    common: Common = _DEFAULTS,
) -> None:
    """Draw samples for text prompts.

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
    options |= _json_object(sampling, "--sampling") | {"policy": policy, "n": n}
    asked = [[{"role": "user", "content": text}] if chat else text for text in prompts]
    with common.client() as client:
        groups = client.rollout(asked, **options)
    data = {
        "request_id": groups.request_id,
        "groups": [group.wire() for group in groups],
        "metadata": groups.metadata,
    }
    common.show(data, tables.samples(groups))


def status(*, common: Common = _DEFAULTS) -> None:
    """Show the model, its limits and the replicas."""
    with common.client() as client:
        found = client.status()
    common.show(found.wire(), tables.status(found))


def policies(
    name: str | None = None, /, *, delete: _Flag = False, common: Common = _DEFAULTS
) -> None:
    """List the policies, or one policy's versions.

    Args:
        name: The policy to show.
        delete: Remove the named policy.
    """
    with common.client() as client:
        if name is None:
            if delete:
                raise BadRequestError("--delete needs a policy's name")
            found = client.policies()
            common.show({"policies": [policy.wire() for policy in found]}, tables.policies(found))
        elif delete:
            client.delete_policy(name)
            common.show({"deleted": name}, f"Deleted {name}")
        else:
            policy = client.policy(name)
            common.show(policy.wire(), tables.versions(policy))


def _json_object(text: str, flag: str) -> dict[str, Any]:
    value = parse_json(text, flag)
    if not isinstance(value, dict):
        raise BadRequestError(f"{flag} must be a JSON object")
    return value
