"""The fleet's state, as operators see it."""

from rollserve.core.schema import Output


class ReplicaStatus(Output):
    id: str
    state: str
    """`starting`, `ready` or `failed`."""
    node: str
    pid: int
    running_samples: int = 0
    generated_tokens: int = 0
    loaded_versions: list[str] = []
    error: str | None = None


class Limits(Output):
    max_model_len: int
    max_lora_rank: int
    max_loras: int
    max_adapter_bytes: int


class Status(Output):
    model: str
    revision: str | None = None
    dtype: str | None = None
    logprobs_mode: str = "processed_logprobs"
    tuned: bool
    limits: Limits | None = None
    """Absent until the first replica has started."""
    running_rollouts: int
    replicas: list[ReplicaStatus] = []
