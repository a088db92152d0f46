"""Replies as tables, for people."""

import json
from collections.abc import Iterable
from datetime import datetime

from rich import box
from rich.console import Group as Lines
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from rollserve.core import limits
from rollserve.core.episodes import EpisodeInfo
from rollserve.core.holds import Pin
from rollserve.core.policies import PolicyInfo
from rollserve.core.results import Group
from rollserve.core.status import RolloutInfo, Status
from rollserve.evaluation.summary import Comparison
from rollserve.kube.doctor import Finding
from rollserve.kube.status import ReleaseStatus

_WAITS = {
    "admission": "for the store or the tokenizer",
    "pause": "for the pause to end",
    "replica": "for a replica to start",
    "room": "for room on a replica",
    "version": "for its version to be loaded",
    "cache": "between an episode's turns, for room in the KV cache",
    "prefill": "in an engine, for its prefill",
}


def samples(groups: Iterable[Group]) -> Table:
    rows: list[list[object]] = []
    for group in groups:
        if group.error is not None:
            rows.append([group.index, "", "", "", "error", group.error.message])
        for sample in group.samples:
            versions = ", ".join(str(span.version) for span in sample.versions)
            logprob = f"{sum(sample.logprobs):.2f}"
            count, text = len(sample.token_ids), sample.text or ""
            rows.append([group.index, versions, count, logprob, sample.finish_reason, text])
    return _table(["Prompt", "Version", "Tokens", "Logprob", "Finish", "Text"], rows)


def status(found: Status) -> RenderableType:
    lines = [f"Model     {found.model}" + (f" ({found.dtype})" if found.dtype else "")]
    if found.limits is not None:
        held = f"rank {found.limits.max_lora_rank}, {found.limits.max_loras} versions at once"
        held = "full weights" if found.full_weights else held
        lines.append(f"Limits    {found.limits.max_model_len} tokens, {held}")
    engines = [each.engine for each in found.replicas if each.engine]
    engines.sort(key=lambda each: each.agreement.gap if each.agreement else 0)
    for engine in {str([e.vllm, e.kernels, e.warnings]): e for e in engines}.values():
        path = "tuned" if engine.tuned else "not tuned"
        steps = ", multi-step" if engine.multi_step else ""
        kernels = f", with kernels for {', '.join(engine.kernels)}" if engine.kernels else ""
        lines.append(f"Engine    vLLM {engine.vllm}, {path}{steps}{kernels}")
        if own := engine.agreement:
            lines.append(
                f"Logprobs  {own.gap:.2g} from transformers', with a limit of {own.limit:.2g}, "
                f"over up to {own.longest_probe} tokens"
            )
        lines += (f"Warning   {warning}" for warning in engine.warnings)
    if (scale := found.scale) is not None:
        lines.append(
            f"Replicas  {scale.wanted_replicas} wanted, of {scale.min_replicas} to "
            f"{scale.max_replicas}; {scale.reserved_replicas} reserved"
        )
    if found.keys_fault:
        lines.append(f"Warning   {found.keys_fault}")
    if found.pause is not None:
        lines.append(f"Paused    {found.pause.mode}, until {_time(found.pause.expires_at or 0)}")
    lines.append(
        f"Rollouts  {found.running_rollouts} running, with {found.open_samples} samples; "
        f"{found.waiting_samples} wait for a replica"
    )
    if (wait := found.oldest_wait) is not None:
        lines.append(f"Waiting   the oldest for {wait.seconds:.1f} s, {_WAITS[wait.cause]}")
    lines.append(f"Speed     {sum(e.tokens_per_second for e in found.replicas):,.1f} tokens/s\n")
    rows = [
        [
            replica.id,
            f"updating to {replica.updating_to}"
            if replica.updating_to
            else replica.phase or replica.state,
            replica.node,
            replica.pid,
            replica.running_samples,
            f"{replica.tokens_per_second:,.1f}",
            _percent(replica.cache_used),
            _percent(replica.cache_hits),
            replica.version_lag,
            replica.error or " ".join(replica.loaded_versions),
        ]
        for replica in found.replicas
    ]
    headers = ["Replica", "State", "Node", "PID", "Samples", "Tok/s", "KV", "Hits", "Lag", "Loaded"]
    return Lines(*lines, _table(headers, rows))


def policies(found: list[PolicyInfo]) -> RenderableType:
    if not found:
        return "No policies yet. Add one with: rollserve push NAME ADAPTER_DIR"
    rows = [
        [policy.name, policy.version, len(policy.versions)]
        + [_time(newest.created_at) for newest in policy.versions[-1:]]
        for policy in found
    ]
    return _table(["Policy", "Newest", "Versions kept", "Last push"], rows)


def versions(policy: PolicyInfo) -> Table:
    rows = [
        [
            info.version,
            _time(info.created_at),
            f"{info.size / limits.MIB:.1f} MiB",
            info.digest.partition(":")[2][:12],
            json.dumps(info.metadata, ensure_ascii=False),
        ]
        for info in policy.versions
    ]
    return _table(["Version", "Pushed", "Size", "Digest", "Metadata"], rows)


def pins(found: list[Pin]) -> Table:
    rows = [[pin.pin_id, f"{pin.policy}@{pin.version}", _time(pin.expires_at)] for pin in found]
    return _table(["Pin", "Version", "Until"], rows)


def rollouts(found: list[RolloutInfo]) -> RenderableType:
    if not found:
        return "No rollout is running."
    rows = [
        [
            each.request_id,
            each.caller,
            each.policy or "",
            ", ".join(map(str, each.versions)),
            each.priority,
            each.open_samples,
            _time(each.started_at),
        ]
        for each in found
    ]
    return _table(["Rollout", "Key", "Policy", "Version", "Priority", "Samples", "Since"], rows)


def episodes(found: list[EpisodeInfo]) -> RenderableType:
    def row(each: EpisodeInfo) -> list[object]:
        state = "aborted" if each.aborted else "closed" if each.closed_at else "open"
        values = each.caller, each.policy, each.version, each.group, state, each.reward
        return [each.episode_id, *("" if e is None else e for e in values), _time(each.opened_at)]

    headers = ["Episode", "Key", "Policy", "Version", "Group", "State", "Reward", "Since"]
    return _table(headers, map(row, found)) if found else "There is no episode."


def comparison(found: Comparison) -> RenderableType:
    lines = [
        f"Rows        {found.rows} in both; {found.unpaired} lines failed or have no partner",
        f"Mean        {found.first:.4g}, then {found.second:.4g}",
        f"Difference  {found.difference}",
        f"Changed     {found.better} better, {found.worse} worse",
    ]
    rows = [[each.row, f"{each.first:.4g}", f"{each.second:.4g}"] for each in found.changes]
    return Lines(*lines, "", _table(["Row", "First", "Second"], rows) if rows else "")


def release(found: ReleaseStatus) -> RenderableType:
    state = "ready" if found.ready else "not ready"
    headline = f"{found.namespace}/{found.release} is {state}" + f": {found.message}" * bool(
        found.message
    )
    deployments = [
        [each.cluster, each.name, each.status, each.message or ""] for each in found.deployments
    ]
    pods = [
        [
            pod.name,
            pod.role,
            pod.node or "",
            pod.starting or ("Ready" if pod.ready else pod.phase),
            pod.restarts,
            pod.problem or "",
        ]
        for pod in found.pods
    ]
    return Lines(
        _printable(headline) + "\n",
        _table(["Cluster", "Part", "State", "Message"], deployments),
        "",
        _table(["Pod", "Role", "Node", "State", "Restarts", "Problem"], pods),
    )


def findings(found: list[Finding]) -> Table:
    rows = [[finding.check, finding.verdict, finding.detail] for finding in found]
    return _table(["Check", "Verdict", "Detail"], rows)


def _table(headers: list[str], rows: Iterable[Iterable[object]]) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_printable(str(cell))) for cell in row))
    return table


def _printable(text: str) -> str:
    """A model can generate escape sequences, and they must not reach the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")
