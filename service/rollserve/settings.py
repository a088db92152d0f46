"""The service's settings. Each is a flag, a `ROLLSERVE_*` variable and a Helm value."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

_Port = Annotated[int, Field(ge=1, le=65535)]
_Count = Annotated[int, Field(ge=1)]
_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/[^/]+/?$")

# vLLM arguments that a promise rests on, or that would contradict a setting.
_OWNED_ENGINE_ARGS = {
    "data_parallel_size": "use the replicas setting",
    "distributed_executor_backend": "a replica runs on one node",
    "enable_batch_sharded_sampling": "the service has its own sampler",
    "enable_lora": "use the max_loras setting",
    "kv_sharing_fast_prefill": "the service turns it on where it is exact",
    "logprobs_mode": "logprobs are always those of the distribution sampled from",
    "max_cpu_loras": "use the max_loras setting",
    "max_logprobs": "the limit is fixed",
    "pipeline_parallel_size": "a replica is tensor-parallel only",
    "scheduler_cls": "the service has its own",
    "seed": "replicas with one seed give the same samples; seed the request instead",
    "skip_tokenizer_init": "the service needs the tokenizer",
    "tokenizer": "put the tokenizer in the model's folder",
    "watermark_config": "logprobs would not be those of the distribution sampled from",
}


def read_key(text: str) -> str:
    if not (key := text.strip()) or not all("!" <= character <= "~" for character in key):
        raise ValueError("a key must be printable ASCII without spaces")
    return key


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="ROLLSERVE_",
        env_ignore_empty=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )

    model: Annotated[str, Field(min_length=1)]
    """The base model: a Hugging Face name, a folder or an s3:// URL."""
    served_model_name: str | None = None
    """The model's name in replies and metrics. Default: its own, also if given as a folder."""
    revision: str | None = None
    """The model's branch, tag or commit. Default: the one that the store records, else main."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    tensor_parallel_size: _Count = 1
    """GPUs per replica."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The engine's number format. auto is the model's own on a GPU and float32 on a CPU."""
    max_model_len: Annotated[int, Field(ge=2)] | Literal["auto"] | None = None
    """The context length. auto is the longest that fits in memory. Default: the model's own."""
    max_lora_rank: Annotated[int, Field(ge=1, le=512)] = 32
    """The highest adapter rank to accept, rounded up to one that vLLM takes."""
    max_loras: Annotated[int, Field(ge=0)] = 8
    """Versions that a replica holds at once. 0 serves the base model only."""
    expert_adapters: bool = False
    """Let adapters change a mixture's experts too, which takes GPU memory and time at each step."""
    max_images: Annotated[int, Field(ge=0, le=256)] | None = None
    """The most images in a prompt. 0 skips the tower. Default: 16 with an image processor."""
    image_hosts: list[str] = []
    """The hosts that images are fetched from. Any other image must be a data: URL."""
    full_weights: bool = False
    """Take pushes of the whole model, for one policy, in place of adapters."""
    speculative_config: dict[str, Any] | None = None
    """vLLM's settings for speculative decoding, as a JSON object."""
    self_check: bool = True
    """Have each replica hold its logprobs against transformers' before it serves."""
    async_scheduling: bool = True
    """Let vLLM schedule a step while the last one runs, where it can."""
    tuned: bool = True
    """Use our kernels, and run several decode steps at once."""
    drafts: bool = True
    """Run several decode steps at once, and draft tokens from other samples, where that pays."""
    tool_call_parser: str | None = None
    """vLLM's parser for the model's tool calls, such as hermes."""
    reasoning_parser: str | None = None
    """vLLM's parser for the model's reasoning, such as qwen3."""
    engine_args: dict[str, Any] = {}
    """Further vLLM engine arguments, as a JSON object. An unknown key fails the start."""

    replicas: Annotated[int, Field(ge=0)] | None = None
    """How many engines to start with. Default: min_replicas, and at least 1."""
    min_replicas: Annotated[int, Field(ge=0)] | None = None
    """The fewest engines. With 0, an idle fleet frees every GPU. Default: replicas."""
    max_replicas: _Count | None = None
    """The most engines. Default: replicas."""
    sequences_per_replica: _Count = 256
    """One replica is wanted for each this many running and waiting samples."""
    scale_down_idle_seconds: _Seconds = 900
    """How long a replica must be spare before it goes. Make it longer than a training step."""
    ingress_replicas: _Count = 1
    """How many processes take calls."""
    longest_rollout_seconds: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1800
    """How long a replica or ingress that is told to leave may take to finish its work."""
    hang_timeout_seconds: Annotated[float, Field(ge=3, allow_inf_nan=False)] = 180
    """How long a replica or its engine may fail to answer before it is replaced."""
    capacity_timeout_seconds: _Seconds = 1800
    """How long a rollout waits while no replica is ready, before it fails with 503."""
    max_queued_samples: _Count = 262_144
    """The most samples running and waiting in the whole fleet. Further requests get 429."""

    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 is every IPv4 address, and :: every address."""
    port: _Port = 8000
    """The REST port."""
    grpc_port: _Port = 9000
    """The gRPC port."""
    data_port: Annotated[int, Field(ge=1, le=65_500)] | None = None
    """The first of 16 ports on which ingresses take the SDK's pushes faster. Default: any free."""
    auth: bool = True
    """Check keys."""
    api_key: SecretStr | None = None
    """The key that opens sampling. Default: one made and kept for the local CLI and SDK."""
    admin_key: SecretStr | None = None
    """The key that opens everything. Default: as for the API key."""
    api_key_file: str | None = None
    """A file that has the API key, in that setting's place. It is read again as it changes."""
    admin_key_file: str | None = None
    """The same for the admin key."""
    keys_file: str | None = None
    """A YAML file of further keys, each with a name and rights. It is read again as it changes."""
    log_file: str | None = None
    """Where the JSON log goes. Default: a file under ~/.local/state/rollserve."""
    engine_log_file: str | None = None
    """Where vLLM's own output goes. Default: with Ray's."""

    store: str | None = None
    """The folder or s3:// URL that keeps policies. Default: under ~/.local/share/rollserve."""
    keep_versions: _Count = 8
    """How many of a policy's newest versions always keep their weights."""
    keep_idle_seconds: _Seconds = 120
    """How long an older version keeps its weights after its last use."""
    keep_episode_seconds: _Seconds = 3600
    """How long an episode's turns are kept once it is closed or has expired."""

    @property
    def model_name(self) -> str:
        if self.served_model_name:
            return self.served_model_name
        if cached := _HUB_CACHE.search(self.model):
            return cached[1].replace("--", "/")
        if "://" in self.model:
            return self.model.rstrip("/").rpartition("/")[2]
        folder = Path(self.model).expanduser()
        return folder.absolute().name if folder.is_absolute() or folder.is_dir() else self.model

    @property
    def first_replicas(self) -> int:
        return max(1, self.min_replicas or 0) if self.replicas is None else self.replicas

    @property
    def fewest_replicas(self) -> int:
        return self.first_replicas if self.min_replicas is None else self.min_replicas

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or max(1, self.first_replicas)

    @field_validator("host")
    @classmethod
    def _bind_without_brackets(cls, host: str) -> str:
        return host.removeprefix("[").removesuffix("]")

    @field_validator("api_key", "admin_key")
    @classmethod
    def _fit_in_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        return None if key is None else SecretStr(read_key(key.get_secret_value()))

    @field_validator("engine_args")
    @classmethod
    def _leave_owned_arguments(cls, given: dict[str, Any]) -> dict[str, Any]:
        arguments = {key.replace("-", "_"): value for key, value in given.items()}
        for key in arguments:
            if key in cls.model_fields:
                raise ValueError(f"{key} is a setting of its own")
            if key in _OWNED_ENGINE_ARGS:
                raise ValueError(f"{key} cannot be set: {_OWNED_ENGINE_ARGS[key]}")
        return arguments

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if not self.fewest_replicas <= self.first_replicas <= self.most_replicas:
            raise ValueError("min_replicas, replicas and max_replicas must be in that order")
        if self.port == self.grpc_port:
            raise ValueError("port and grpc_port must differ")
        if self.api_key is not None and self.api_key == self.admin_key:
            raise ValueError("api_key and admin_key must differ")
        for name in ("api_key_file", "admin_key_file", "keys_file"):
            if getattr(self, name) and not self.auth:
                raise ValueError(f"{name} needs auth")
        return self
