"""The fleet's state, as operators see it."""

from typing import Literal

from rollserve.core.holds import Pause
from rollserve.core.schema import Output

WaitCause = Literal["admission", "pause", "replica", "room", "cache", "version", "prefill"]


class Agreement(Output):
    """Of the self-check's probe that came nearest to its limit."""

    gap: float
    """The mean distance from the logprobs of transformers in float32, without the largest tenth."""
    limit: float
    longest_probe: int
    """In tokens."""


class EngineBuild(Output):
    vllm: str
    """Its version."""
    tuned: bool
    kernels: list[str] = []
    """Which of rollserve's kernels run: `attention`, `delta_rule`, `lora`, `sampler`, `drafts`."""
    multi_step: bool = False
    """Whether it runs several decode steps at once."""
    cache_tokens: int = 0
    """What the KV cache holds. 0 if no layer's cache grows with the context."""
    cache_tokens_per_sample: int = 0
    """What a sample takes of that beside its tokens, for windows and recurrent state."""
    agreement: Agreement | None = None
    warnings: list[str] = []
    """What the self-check could not hold against transformers."""


class ReplicaStatus(Output):
    id: str
    state: str
    """`starting`, `ready` or `failed`."""
    phase: str | None = None
    """What it is doing to start."""
    node: str
    pid: int
    running_samples: int = 0
    generated_tokens: int = 0
    tokens_per_second: float = 0.0
    """This and `cache_hits` are over the last ten seconds."""
    cache_hits: float | None = None
    """The share of prompt tokens that were found in the prefix cache."""
    cache_used: float | None = None
    """The share of the KV cache that running samples hold."""
    cache_wanted: float = 0.0
    """How many times its episodes would fill their part of the KV cache. Above 1, some wait."""
    loaded_versions: list[str] = []
    version_lag: int = 0
    """How far behind its newest version a policy that is loaded here is, at most."""
    updating_to: str | None = None
    """The full weights that it is taking on."""
    engine: EngineBuild | None = None
    error: str | None = None


class Limits(Output):
    max_model_len: int
    max_lora_rank: int
    max_loras: int
    max_adapter_bytes: int


class Scale(Output):
    min_replicas: int
    max_replicas: int
    wanted_replicas: int
    reserved_replicas: int


class Wait(Output):
    seconds: float
    cause: WaitCause


class Status(Output):
    model: str
    """As it was given: a name or a folder."""
    served_model_name: str = ""
    revision: str | None = None
    dtype: str | None = None
    logprobs_mode: str = "processed_logprobs"
    tuned: bool
    full_weights: bool = False
    tied_head: bool = False
    """With full weights: the output head is the embedding."""
    limits: Limits | None = None
    """Absent until the first replica has started."""
    running_rollouts: int
    open_samples: int = 0
    """Running or waiting."""
    waiting_samples: int = 0
    """Not yet sent to a replica."""
    oldest_wait: Wait | None = None
    """The longest wait for a first token that is going on."""
    ingresses: int = 0
    scale: Scale | None = None
    pause: Pause | None = None
    keys_fault: str | None = None
    """What is wrong with the file of named keys."""
    replicas: list[ReplicaStatus] = []


class RolloutInfo(Output):
    request_id: str
    """An admin sees that of a named key as `REQUEST_ID/NAME`."""
    caller: str
    """The name of its key."""
    policy: str | None = None
    """As it was asked for."""
    versions: list[int] = []
    """Those of the policy that it runs on now."""
    priority: int = 0
    open_samples: int = 0
    started_at: float
    """Seconds since the epoch."""


class RolloutList(Output):
    rollouts: list[RolloutInfo] = []
