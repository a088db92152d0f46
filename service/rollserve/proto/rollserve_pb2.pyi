from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RolloutRequest(_message.Message):
    __slots__ = ("prompts", "policy", "n", "sampling", "on_update", "request_id", "timeout_seconds", "cache_salt", "priority", "part", "hold_seconds")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    ON_UPDATE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    HOLD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    policy: str
    n: int
    sampling: Sampling
    on_update: str
    request_id: str
    timeout_seconds: float
    cache_salt: str
    priority: int
    part: int
    hold_seconds: float
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., policy: _Optional[str] = ..., n: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., on_update: _Optional[str] = ..., request_id: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., cache_salt: _Optional[str] = ..., priority: _Optional[int] = ..., part: _Optional[int] = ..., hold_seconds: _Optional[float] = ...) -> None: ...

class ScoreRequest(_message.Message):
    __slots__ = ("sequences", "policy", "temperature", "logprobs", "request_id", "timeout_seconds", "priority")
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.RepeatedCompositeFieldContainer[Prompt]
    policy: str
    temperature: float
    logprobs: int
    request_id: str
    timeout_seconds: float
    priority: int
    def __init__(self, sequences: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., policy: _Optional[str] = ..., temperature: _Optional[float] = ..., logprobs: _Optional[int] = ..., request_id: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., priority: _Optional[int] = ...) -> None: ...

class ScoreResult(_message.Message):
    __slots__ = ("request_id", "policy", "metadata_json", "scores", "newest_only")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    NEWEST_ONLY_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    policy: str
    metadata_json: str
    scores: _containers.RepeatedCompositeFieldContainer[Scored]
    newest_only: bool
    def __init__(self, request_id: _Optional[str] = ..., policy: _Optional[str] = ..., metadata_json: _Optional[str] = ..., scores: _Optional[_Iterable[_Union[Scored, _Mapping]]] = ..., newest_only: _Optional[bool] = ...) -> None: ...

class Scored(_message.Message):
    __slots__ = ("index", "id_json", "token_ids", "logprobs", "top_logprobs", "continuation_start", "version", "error")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    ID_JSON_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CONTINUATION_START_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    index: int
    id_json: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    top_logprobs: _containers.RepeatedCompositeFieldContainer[TopLogprobs]
    continuation_start: int
    version: int
    error: Error
    def __init__(self, index: _Optional[int] = ..., id_json: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., top_logprobs: _Optional[_Iterable[_Union[TopLogprobs, _Mapping]]] = ..., continuation_start: _Optional[int] = ..., version: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("token_ids", "text", "messages_json", "tools_json", "chat_template_kwargs_json", "session", "n", "sampling", "required_prefix_token_ids", "parse", "add_special_tokens", "continuation_json", "seed_index", "id_json", "turn_start", "images")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_JSON_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_KWARGS_JSON_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_PREFIX_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PARSE_FIELD_NUMBER: _ClassVar[int]
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CONTINUATION_JSON_FIELD_NUMBER: _ClassVar[int]
    SEED_INDEX_FIELD_NUMBER: _ClassVar[int]
    ID_JSON_FIELD_NUMBER: _ClassVar[int]
    TURN_START_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    text: str
    messages_json: str
    tools_json: str
    chat_template_kwargs_json: str
    session: str
    n: int
    sampling: Sampling
    required_prefix_token_ids: _containers.RepeatedScalarFieldContainer[int]
    parse: str
    add_special_tokens: bool
    continuation_json: str
    seed_index: int
    id_json: str
    turn_start: int
    images: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., text: _Optional[str] = ..., messages_json: _Optional[str] = ..., tools_json: _Optional[str] = ..., chat_template_kwargs_json: _Optional[str] = ..., session: _Optional[str] = ..., n: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., required_prefix_token_ids: _Optional[_Iterable[int]] = ..., parse: _Optional[str] = ..., add_special_tokens: _Optional[bool] = ..., continuation_json: _Optional[str] = ..., seed_index: _Optional[int] = ..., id_json: _Optional[str] = ..., turn_start: _Optional[int] = ..., images: _Optional[_Iterable[str]] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "allowed_token_ids", "structured_outputs", "logprobs", "prompt_logprobs", "detokenize", "skip_special_tokens", "include_stop_str_in_output", "thinking_token_budget", "return_sampling_mask", "return_untruncated_logprobs", "return_routed_experts", "pack_routed_experts")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    STRUCTURED_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    DETOKENIZE_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_STOP_STR_IN_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    THINKING_TOKEN_BUDGET_FIELD_NUMBER: _ClassVar[int]
    RETURN_SAMPLING_MASK_FIELD_NUMBER: _ClassVar[int]
    RETURN_UNTRUNCATED_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    RETURN_ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    PACK_ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    ignore_eos: bool
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    allowed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    structured_outputs: StructuredOutputs
    logprobs: int
    prompt_logprobs: int
    detokenize: bool
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    thinking_token_budget: int
    return_sampling_mask: bool
    return_untruncated_logprobs: bool
    return_routed_experts: bool
    pack_routed_experts: bool
    def __init__(self, max_tokens: _Optional[int] = ..., min_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., ignore_eos: _Optional[bool] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., allowed_token_ids: _Optional[_Iterable[int]] = ..., structured_outputs: _Optional[_Union[StructuredOutputs, _Mapping]] = ..., logprobs: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ..., detokenize: _Optional[bool] = ..., skip_special_tokens: _Optional[bool] = ..., include_stop_str_in_output: _Optional[bool] = ..., thinking_token_budget: _Optional[int] = ..., return_sampling_mask: _Optional[bool] = ..., return_untruncated_logprobs: _Optional[bool] = ..., return_routed_experts: _Optional[bool] = ..., pack_routed_experts: _Optional[bool] = ...) -> None: ...

class StructuredOutputs(_message.Message):
    __slots__ = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
    JSON_FIELD_NUMBER: _ClassVar[int]
    REGEX_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    JSON_OBJECT_FIELD_NUMBER: _ClassVar[int]
    STRUCTURAL_TAG_FIELD_NUMBER: _ClassVar[int]
    json: str
    regex: str
    choice: _containers.RepeatedScalarFieldContainer[str]
    grammar: str
    json_object: bool
    structural_tag: str
    def __init__(self, json: _Optional[str] = ..., regex: _Optional[str] = ..., choice: _Optional[_Iterable[str]] = ..., grammar: _Optional[str] = ..., json_object: _Optional[bool] = ..., structural_tag: _Optional[str] = ...) -> None: ...

class RolloutId(_message.Message):
    __slots__ = ("request_id",)
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    def __init__(self, request_id: _Optional[str] = ...) -> None: ...

class RolloutList(_message.Message):
    __slots__ = ("rollouts",)
    ROLLOUTS_FIELD_NUMBER: _ClassVar[int]
    rollouts: _containers.RepeatedCompositeFieldContainer[RolloutInfo]
    def __init__(self, rollouts: _Optional[_Iterable[_Union[RolloutInfo, _Mapping]]] = ...) -> None: ...

class RolloutInfo(_message.Message):
    __slots__ = ("request_id", "caller", "policy", "versions", "priority", "open_samples", "started_at")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    OPEN_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    caller: str
    policy: str
    versions: _containers.RepeatedScalarFieldContainer[int]
    priority: int
    open_samples: int
    started_at: float
    def __init__(self, request_id: _Optional[str] = ..., caller: _Optional[str] = ..., policy: _Optional[str] = ..., versions: _Optional[_Iterable[int]] = ..., priority: _Optional[int] = ..., open_samples: _Optional[int] = ..., started_at: _Optional[float] = ...) -> None: ...

class RolloutResult(_message.Message):
    __slots__ = ("request_id", "policy", "metadata_json", "groups", "newest_only")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    NEWEST_ONLY_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    policy: str
    metadata_json: str
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    newest_only: bool
    def __init__(self, request_id: _Optional[str] = ..., policy: _Optional[str] = ..., metadata_json: _Optional[str] = ..., groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ..., newest_only: _Optional[bool] = ...) -> None: ...

class RolloutEvent(_message.Message):
    __slots__ = ("start", "group", "metadata_json")
    START_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    start: RolloutStart
    group: Group
    metadata_json: str
    def __init__(self, start: _Optional[_Union[RolloutStart, _Mapping]] = ..., group: _Optional[_Union[Group, _Mapping]] = ..., metadata_json: _Optional[str] = ...) -> None: ...

class RolloutStart(_message.Message):
    __slots__ = ("request_id", "policy", "metadata_json", "newest_only")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    NEWEST_ONLY_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    policy: str
    metadata_json: str
    newest_only: bool
    def __init__(self, request_id: _Optional[str] = ..., policy: _Optional[str] = ..., metadata_json: _Optional[str] = ..., newest_only: _Optional[bool] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("index", "prompt_token_ids", "samples", "prompt_logprobs", "prompt_top_logprobs", "error", "continuation_start", "id_json", "images", "timing")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    CONTINUATION_START_FIELD_NUMBER: _ClassVar[int]
    ID_JSON_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    index: int
    prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    samples: _containers.RepeatedCompositeFieldContainer[Sample]
    prompt_logprobs: _containers.RepeatedScalarFieldContainer[float]
    prompt_top_logprobs: _containers.RepeatedCompositeFieldContainer[TopLogprobs]
    error: Error
    continuation_start: int
    id_json: str
    images: _containers.RepeatedCompositeFieldContainer[ImagePlace]
    timing: Timing
    def __init__(self, index: _Optional[int] = ..., prompt_token_ids: _Optional[_Iterable[int]] = ..., samples: _Optional[_Iterable[_Union[Sample, _Mapping]]] = ..., prompt_logprobs: _Optional[_Iterable[float]] = ..., prompt_top_logprobs: _Optional[_Iterable[_Union[TopLogprobs, _Mapping]]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., continuation_start: _Optional[int] = ..., id_json: _Optional[str] = ..., images: _Optional[_Iterable[_Union[ImagePlace, _Mapping]]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("started_at", "queued", "loading", "prefill", "decode", "cached_tokens", "preemptions", "replica")
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    LOADING_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    started_at: float
    queued: float
    loading: float
    prefill: float
    decode: float
    cached_tokens: int
    preemptions: int
    replica: str
    def __init__(self, started_at: _Optional[float] = ..., queued: _Optional[float] = ..., loading: _Optional[float] = ..., prefill: _Optional[float] = ..., decode: _Optional[float] = ..., cached_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., replica: _Optional[str] = ...) -> None: ...

class ImagePlace(_message.Message):
    __slots__ = ("start", "end", "width", "height", "grid_thw")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    GRID_THW_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    width: int
    height: int
    grid_thw: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., grid_thw: _Optional[_Iterable[int]] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("token_ids", "logprobs", "versions", "finish_reason", "stop_token_id", "stop_text", "text", "top_logprobs", "message_json", "untruncated_logprobs", "sampling_mask", "routed_experts", "packed_experts")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    STOP_TEXT_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_JSON_FIELD_NUMBER: _ClassVar[int]
    UNTRUNCATED_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_MASK_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    PACKED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    versions: _containers.RepeatedCompositeFieldContainer[VersionSpan]
    finish_reason: str
    stop_token_id: int
    stop_text: str
    text: str
    top_logprobs: _containers.RepeatedCompositeFieldContainer[TopLogprobs]
    message_json: str
    untruncated_logprobs: _containers.RepeatedScalarFieldContainer[float]
    sampling_mask: _containers.RepeatedCompositeFieldContainer[Ids]
    routed_experts: _containers.RepeatedCompositeFieldContainer[Routing]
    packed_experts: PackedExperts
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., versions: _Optional[_Iterable[_Union[VersionSpan, _Mapping]]] = ..., finish_reason: _Optional[str] = ..., stop_token_id: _Optional[int] = ..., stop_text: _Optional[str] = ..., text: _Optional[str] = ..., top_logprobs: _Optional[_Iterable[_Union[TopLogprobs, _Mapping]]] = ..., message_json: _Optional[str] = ..., untruncated_logprobs: _Optional[_Iterable[float]] = ..., sampling_mask: _Optional[_Iterable[_Union[Ids, _Mapping]]] = ..., routed_experts: _Optional[_Iterable[_Union[Routing, _Mapping]]] = ..., packed_experts: _Optional[_Union[PackedExperts, _Mapping]] = ...) -> None: ...

class PackedExperts(_message.Message):
    __slots__ = ("shape", "base64")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    BASE64_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    base64: str
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., base64: _Optional[str] = ...) -> None: ...

class Ids(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Routing(_message.Message):
    __slots__ = ("ids", "top_k")
    IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    top_k: int
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., top_k: _Optional[int] = ...) -> None: ...

class VersionSpan(_message.Message):
    __slots__ = ("version", "start", "end")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    version: int
    start: int
    end: int
    def __init__(self, version: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class TopLogprobs(_message.Message):
    __slots__ = ("token_ids", "logprobs")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: str
    message: str
    def __init__(self, code: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class PushRequest(_message.Message):
    __slots__ = ("policy", "config_json", "metadata_json", "expected_version", "idempotency_key", "weights")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_VERSION_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    policy: str
    config_json: str
    metadata_json: str
    expected_version: int
    idempotency_key: str
    weights: bytes
    def __init__(self, policy: _Optional[str] = ..., config_json: _Optional[str] = ..., metadata_json: _Optional[str] = ..., expected_version: _Optional[int] = ..., idempotency_key: _Optional[str] = ..., weights: _Optional[bytes] = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ("policy", "config_json", "metadata_json", "expected_version", "idempotency_key", "size", "header", "base")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_VERSION_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    policy: str
    config_json: str
    metadata_json: str
    expected_version: int
    idempotency_key: str
    size: int
    header: str
    base: str
    def __init__(self, policy: _Optional[str] = ..., config_json: _Optional[str] = ..., metadata_json: _Optional[str] = ..., expected_version: _Optional[int] = ..., idempotency_key: _Optional[str] = ..., size: _Optional[int] = ..., header: _Optional[str] = ..., base: _Optional[str] = ...) -> None: ...

class Upload(_message.Message):
    __slots__ = ("upload_id", "part_size", "turn", "data_host", "data_port", "data_token")
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    PART_SIZE_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    DATA_HOST_FIELD_NUMBER: _ClassVar[int]
    DATA_PORT_FIELD_NUMBER: _ClassVar[int]
    DATA_TOKEN_FIELD_NUMBER: _ClassVar[int]
    upload_id: str
    part_size: int
    turn: int
    data_host: str
    data_port: int
    data_token: str
    def __init__(self, upload_id: _Optional[str] = ..., part_size: _Optional[int] = ..., turn: _Optional[int] = ..., data_host: _Optional[str] = ..., data_port: _Optional[int] = ..., data_token: _Optional[str] = ...) -> None: ...

class UploadList(_message.Message):
    __slots__ = ("uploads",)
    UPLOADS_FIELD_NUMBER: _ClassVar[int]
    uploads: _containers.RepeatedCompositeFieldContainer[UploadInfo]
    def __init__(self, uploads: _Optional[_Iterable[_Union[UploadInfo, _Mapping]]] = ...) -> None: ...

class UploadInfo(_message.Message):
    __slots__ = ("upload_id", "policy", "size", "received", "idle_seconds")
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    upload_id: str
    policy: str
    size: int
    received: int
    idle_seconds: float
    def __init__(self, upload_id: _Optional[str] = ..., policy: _Optional[str] = ..., size: _Optional[int] = ..., received: _Optional[int] = ..., idle_seconds: _Optional[float] = ...) -> None: ...

class UploadId(_message.Message):
    __slots__ = ("upload_id",)
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    upload_id: str
    def __init__(self, upload_id: _Optional[str] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("upload_id", "index", "data")
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    upload_id: str
    index: int
    data: bytes
    def __init__(self, upload_id: _Optional[str] = ..., index: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Published(_message.Message):
    __slots__ = ("policy", "version", "digest", "warnings")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    policy: str
    version: int
    digest: str
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, policy: _Optional[str] = ..., version: _Optional[int] = ..., digest: _Optional[str] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class PolicyName(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class PolicyList(_message.Message):
    __slots__ = ("policies",)
    POLICIES_FIELD_NUMBER: _ClassVar[int]
    policies: _containers.RepeatedCompositeFieldContainer[PolicyInfo]
    def __init__(self, policies: _Optional[_Iterable[_Union[PolicyInfo, _Mapping]]] = ...) -> None: ...

class PolicyInfo(_message.Message):
    __slots__ = ("name", "version", "versions")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    versions: _containers.RepeatedCompositeFieldContainer[VersionInfo]
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., versions: _Optional[_Iterable[_Union[VersionInfo, _Mapping]]] = ...) -> None: ...

class VersionInfo(_message.Message):
    __slots__ = ("version", "digest", "size", "created_at", "metadata_json", "rollback_of", "sent_bytes")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    ROLLBACK_OF_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    version: int
    digest: str
    size: int
    created_at: float
    metadata_json: str
    rollback_of: int
    sent_bytes: int
    def __init__(self, version: _Optional[int] = ..., digest: _Optional[str] = ..., size: _Optional[int] = ..., created_at: _Optional[float] = ..., metadata_json: _Optional[str] = ..., rollback_of: _Optional[int] = ..., sent_bytes: _Optional[int] = ...) -> None: ...

class VersionName(_message.Message):
    __slots__ = ("name", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class VersionDetail(_message.Message):
    __slots__ = ("version", "digest", "size", "created_at", "metadata_json", "rollback_of", "config_json", "parts", "files", "sent_bytes")
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    ROLLBACK_OF_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    version: int
    digest: str
    size: int
    created_at: float
    metadata_json: str
    rollback_of: int
    config_json: str
    parts: int
    files: _containers.ScalarMap[str, str]
    sent_bytes: int
    def __init__(self, version: _Optional[int] = ..., digest: _Optional[str] = ..., size: _Optional[int] = ..., created_at: _Optional[float] = ..., metadata_json: _Optional[str] = ..., rollback_of: _Optional[int] = ..., config_json: _Optional[str] = ..., parts: _Optional[int] = ..., files: _Optional[_Mapping[str, str]] = ..., sent_bytes: _Optional[int] = ...) -> None: ...

class WeightsRequest(_message.Message):
    __slots__ = ("name", "version", "part")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    part: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., part: _Optional[int] = ...) -> None: ...

class WeightsPart(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class RollbackRequest(_message.Message):
    __slots__ = ("name", "version", "expected_version", "idempotency_key")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_VERSION_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    expected_version: int
    idempotency_key: str
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., expected_version: _Optional[int] = ..., idempotency_key: _Optional[str] = ...) -> None: ...

class PauseRequest(_message.Message):
    __slots__ = ("mode", "seconds")
    MODE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    mode: str
    seconds: float
    def __init__(self, mode: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class Pause(_message.Message):
    __slots__ = ("mode", "expires_at", "settled")
    MODE_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    SETTLED_FIELD_NUMBER: _ClassVar[int]
    mode: str
    expires_at: float
    settled: bool
    def __init__(self, mode: _Optional[str] = ..., expires_at: _Optional[float] = ..., settled: _Optional[bool] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("policy", "seconds", "pin_id")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PIN_ID_FIELD_NUMBER: _ClassVar[int]
    policy: str
    seconds: float
    pin_id: str
    def __init__(self, policy: _Optional[str] = ..., seconds: _Optional[float] = ..., pin_id: _Optional[str] = ...) -> None: ...

class PinId(_message.Message):
    __slots__ = ("pin_id",)
    PIN_ID_FIELD_NUMBER: _ClassVar[int]
    pin_id: str
    def __init__(self, pin_id: _Optional[str] = ...) -> None: ...

class Pin(_message.Message):
    __slots__ = ("pin_id", "policy", "version", "expires_at", "caller")
    PIN_ID_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    pin_id: str
    policy: str
    version: int
    expires_at: float
    caller: str
    def __init__(self, pin_id: _Optional[str] = ..., policy: _Optional[str] = ..., version: _Optional[int] = ..., expires_at: _Optional[float] = ..., caller: _Optional[str] = ...) -> None: ...

class PinList(_message.Message):
    __slots__ = ("pins",)
    PINS_FIELD_NUMBER: _ClassVar[int]
    pins: _containers.RepeatedCompositeFieldContainer[Pin]
    def __init__(self, pins: _Optional[_Iterable[_Union[Pin, _Mapping]]] = ...) -> None: ...

class ReservationRequest(_message.Message):
    __slots__ = ("replicas", "seconds", "reservation_id")
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    RESERVATION_ID_FIELD_NUMBER: _ClassVar[int]
    replicas: int
    seconds: float
    reservation_id: str
    def __init__(self, replicas: _Optional[int] = ..., seconds: _Optional[float] = ..., reservation_id: _Optional[str] = ...) -> None: ...

class ReservationId(_message.Message):
    __slots__ = ("reservation_id",)
    RESERVATION_ID_FIELD_NUMBER: _ClassVar[int]
    reservation_id: str
    def __init__(self, reservation_id: _Optional[str] = ...) -> None: ...

class Reservation(_message.Message):
    __slots__ = ("reservation_id", "replicas", "expires_at")
    RESERVATION_ID_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    reservation_id: str
    replicas: int
    expires_at: float
    def __init__(self, reservation_id: _Optional[str] = ..., replicas: _Optional[int] = ..., expires_at: _Optional[float] = ...) -> None: ...

class ReservationList(_message.Message):
    __slots__ = ("reservations",)
    RESERVATIONS_FIELD_NUMBER: _ClassVar[int]
    reservations: _containers.RepeatedCompositeFieldContainer[Reservation]
    def __init__(self, reservations: _Optional[_Iterable[_Union[Reservation, _Mapping]]] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("model", "revision", "dtype", "logprobs_mode", "tuned", "limits", "running_rollouts", "replicas", "open_samples", "waiting_samples", "ingresses", "scale", "pause", "served_model_name", "full_weights", "tied_head", "keys_fault", "oldest_wait")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_MODE_FIELD_NUMBER: _ClassVar[int]
    TUNED_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_ROLLOUTS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    OPEN_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    WAITING_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    INGRESSES_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    SERVED_MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    FULL_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TIED_HEAD_FIELD_NUMBER: _ClassVar[int]
    KEYS_FAULT_FIELD_NUMBER: _ClassVar[int]
    OLDEST_WAIT_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    dtype: str
    logprobs_mode: str
    tuned: bool
    limits: Limits
    running_rollouts: int
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaStatus]
    open_samples: int
    waiting_samples: int
    ingresses: int
    scale: Scale
    pause: Pause
    served_model_name: str
    full_weights: bool
    tied_head: bool
    keys_fault: str
    oldest_wait: Wait
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., dtype: _Optional[str] = ..., logprobs_mode: _Optional[str] = ..., tuned: _Optional[bool] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., running_rollouts: _Optional[int] = ..., replicas: _Optional[_Iterable[_Union[ReplicaStatus, _Mapping]]] = ..., open_samples: _Optional[int] = ..., waiting_samples: _Optional[int] = ..., ingresses: _Optional[int] = ..., scale: _Optional[_Union[Scale, _Mapping]] = ..., pause: _Optional[_Union[Pause, _Mapping]] = ..., served_model_name: _Optional[str] = ..., full_weights: _Optional[bool] = ..., tied_head: _Optional[bool] = ..., keys_fault: _Optional[str] = ..., oldest_wait: _Optional[_Union[Wait, _Mapping]] = ...) -> None: ...

class Wait(_message.Message):
    __slots__ = ("seconds", "cause")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    cause: str
    def __init__(self, seconds: _Optional[float] = ..., cause: _Optional[str] = ...) -> None: ...

class Scale(_message.Message):
    __slots__ = ("min_replicas", "max_replicas", "wanted_replicas", "reserved_replicas")
    MIN_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    WANTED_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    RESERVED_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    min_replicas: int
    max_replicas: int
    wanted_replicas: int
    reserved_replicas: int
    def __init__(self, min_replicas: _Optional[int] = ..., max_replicas: _Optional[int] = ..., wanted_replicas: _Optional[int] = ..., reserved_replicas: _Optional[int] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_model_len", "max_lora_rank", "max_loras", "max_adapter_bytes")
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_LORA_RANK_FIELD_NUMBER: _ClassVar[int]
    MAX_LORAS_FIELD_NUMBER: _ClassVar[int]
    MAX_ADAPTER_BYTES_FIELD_NUMBER: _ClassVar[int]
    max_model_len: int
    max_lora_rank: int
    max_loras: int
    max_adapter_bytes: int
    def __init__(self, max_model_len: _Optional[int] = ..., max_lora_rank: _Optional[int] = ..., max_loras: _Optional[int] = ..., max_adapter_bytes: _Optional[int] = ...) -> None: ...

class ReplicaStatus(_message.Message):
    __slots__ = ("id", "state", "node", "pid", "running_samples", "generated_tokens", "loaded_versions", "error", "version_lag", "updating_to", "engine", "phase", "tokens_per_second", "cache_hits", "cache_used", "cache_wanted")
    ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    RUNNING_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOADED_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    VERSION_LAG_FIELD_NUMBER: _ClassVar[int]
    UPDATING_TO_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    CACHE_USED_FIELD_NUMBER: _ClassVar[int]
    CACHE_WANTED_FIELD_NUMBER: _ClassVar[int]
    id: str
    state: str
    node: str
    pid: int
    running_samples: int
    generated_tokens: int
    loaded_versions: _containers.RepeatedScalarFieldContainer[str]
    error: str
    version_lag: int
    updating_to: str
    engine: EngineBuild
    phase: str
    tokens_per_second: float
    cache_hits: float
    cache_used: float
    cache_wanted: float
    def __init__(self, id: _Optional[str] = ..., state: _Optional[str] = ..., node: _Optional[str] = ..., pid: _Optional[int] = ..., running_samples: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., loaded_versions: _Optional[_Iterable[str]] = ..., error: _Optional[str] = ..., version_lag: _Optional[int] = ..., updating_to: _Optional[str] = ..., engine: _Optional[_Union[EngineBuild, _Mapping]] = ..., phase: _Optional[str] = ..., tokens_per_second: _Optional[float] = ..., cache_hits: _Optional[float] = ..., cache_used: _Optional[float] = ..., cache_wanted: _Optional[float] = ...) -> None: ...

class EngineBuild(_message.Message):
    __slots__ = ("vllm", "tuned", "kernels", "warnings", "multi_step", "cache_tokens", "cache_tokens_per_sample", "agreement")
    VLLM_FIELD_NUMBER: _ClassVar[int]
    TUNED_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    MULTI_STEP_FIELD_NUMBER: _ClassVar[int]
    CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_TOKENS_PER_SAMPLE_FIELD_NUMBER: _ClassVar[int]
    AGREEMENT_FIELD_NUMBER: _ClassVar[int]
    vllm: str
    tuned: bool
    kernels: _containers.RepeatedScalarFieldContainer[str]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    multi_step: bool
    cache_tokens: int
    cache_tokens_per_sample: int
    agreement: Agreement
    def __init__(self, vllm: _Optional[str] = ..., tuned: _Optional[bool] = ..., kernels: _Optional[_Iterable[str]] = ..., warnings: _Optional[_Iterable[str]] = ..., multi_step: _Optional[bool] = ..., cache_tokens: _Optional[int] = ..., cache_tokens_per_sample: _Optional[int] = ..., agreement: _Optional[_Union[Agreement, _Mapping]] = ...) -> None: ...

class Agreement(_message.Message):
    __slots__ = ("gap", "limit", "longest_probe")
    GAP_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    LONGEST_PROBE_FIELD_NUMBER: _ClassVar[int]
    gap: float
    limit: float
    longest_probe: int
    def __init__(self, gap: _Optional[float] = ..., limit: _Optional[float] = ..., longest_probe: _Optional[int] = ...) -> None: ...

class OpenEpisodeRequest(_message.Message):
    __slots__ = ("policy", "sampling", "on_update", "seconds", "group", "metadata_json", "priority", "keep_reasoning", "chat_template_kwargs_json")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    ON_UPDATE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    KEEP_REASONING_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_KWARGS_JSON_FIELD_NUMBER: _ClassVar[int]
    policy: str
    sampling: Sampling
    on_update: str
    seconds: float
    group: str
    metadata_json: str
    priority: int
    keep_reasoning: bool
    chat_template_kwargs_json: str
    def __init__(self, policy: _Optional[str] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., on_update: _Optional[str] = ..., seconds: _Optional[float] = ..., group: _Optional[str] = ..., metadata_json: _Optional[str] = ..., priority: _Optional[int] = ..., keep_reasoning: _Optional[bool] = ..., chat_template_kwargs_json: _Optional[str] = ...) -> None: ...

class EpisodeId(_message.Message):
    __slots__ = ("episode_id",)
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    episode_id: str
    def __init__(self, episode_id: _Optional[str] = ...) -> None: ...

class CloseEpisodeRequest(_message.Message):
    __slots__ = ("episode_id", "reward", "aborted")
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    ABORTED_FIELD_NUMBER: _ClassVar[int]
    episode_id: str
    reward: float
    aborted: bool
    def __init__(self, episode_id: _Optional[str] = ..., reward: _Optional[float] = ..., aborted: _Optional[bool] = ...) -> None: ...

class GetEpisodeRequest(_message.Message):
    __slots__ = ("episode_id", "first_turn")
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_TURN_FIELD_NUMBER: _ClassVar[int]
    episode_id: str
    first_turn: int
    def __init__(self, episode_id: _Optional[str] = ..., first_turn: _Optional[int] = ...) -> None: ...

class ListEpisodesRequest(_message.Message):
    __slots__ = ("policy",)
    POLICY_FIELD_NUMBER: _ClassVar[int]
    policy: str
    def __init__(self, policy: _Optional[str] = ...) -> None: ...

class EpisodeInfo(_message.Message):
    __slots__ = ("episode_id", "caller", "policy", "version", "group", "metadata_json", "opened_at", "expires_at", "closed_at", "reward", "aborted")
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    OPENED_AT_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    CLOSED_AT_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    ABORTED_FIELD_NUMBER: _ClassVar[int]
    episode_id: str
    caller: str
    policy: str
    version: int
    group: str
    metadata_json: str
    opened_at: float
    expires_at: float
    closed_at: float
    reward: float
    aborted: bool
    def __init__(self, episode_id: _Optional[str] = ..., caller: _Optional[str] = ..., policy: _Optional[str] = ..., version: _Optional[int] = ..., group: _Optional[str] = ..., metadata_json: _Optional[str] = ..., opened_at: _Optional[float] = ..., expires_at: _Optional[float] = ..., closed_at: _Optional[float] = ..., reward: _Optional[float] = ..., aborted: _Optional[bool] = ...) -> None: ...

class OpenedEpisode(_message.Message):
    __slots__ = ("episode_id", "caller", "policy", "version", "group", "metadata_json", "opened_at", "expires_at", "closed_at", "reward", "aborted", "key", "port")
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    OPENED_AT_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    CLOSED_AT_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    ABORTED_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    episode_id: str
    caller: str
    policy: str
    version: int
    group: str
    metadata_json: str
    opened_at: float
    expires_at: float
    closed_at: float
    reward: float
    aborted: bool
    key: str
    port: int
    def __init__(self, episode_id: _Optional[str] = ..., caller: _Optional[str] = ..., policy: _Optional[str] = ..., version: _Optional[int] = ..., group: _Optional[str] = ..., metadata_json: _Optional[str] = ..., opened_at: _Optional[float] = ..., expires_at: _Optional[float] = ..., closed_at: _Optional[float] = ..., reward: _Optional[float] = ..., aborted: _Optional[bool] = ..., key: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...

class EpisodeDetail(_message.Message):
    __slots__ = ("episode_id", "caller", "policy", "version", "group", "metadata_json", "opened_at", "expires_at", "closed_at", "reward", "aborted", "turn_count", "turns")
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    OPENED_AT_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    CLOSED_AT_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    ABORTED_FIELD_NUMBER: _ClassVar[int]
    TURN_COUNT_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    episode_id: str
    caller: str
    policy: str
    version: int
    group: str
    metadata_json: str
    opened_at: float
    expires_at: float
    closed_at: float
    reward: float
    aborted: bool
    turn_count: int
    turns: _containers.RepeatedCompositeFieldContainer[Turn]
    def __init__(self, episode_id: _Optional[str] = ..., caller: _Optional[str] = ..., policy: _Optional[str] = ..., version: _Optional[int] = ..., group: _Optional[str] = ..., metadata_json: _Optional[str] = ..., opened_at: _Optional[float] = ..., expires_at: _Optional[float] = ..., closed_at: _Optional[float] = ..., reward: _Optional[float] = ..., aborted: _Optional[bool] = ..., turn_count: _Optional[int] = ..., turns: _Optional[_Iterable[_Union[Turn, _Mapping]]] = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("number", "parent", "kept", "continues", "token_ids", "images", "sample", "trainable", "timing")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    CONTINUES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    TRAINABLE_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    number: int
    parent: int
    kept: int
    continues: bool
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    images: _containers.RepeatedScalarFieldContainer[str]
    sample: Sample
    trainable: bool
    timing: Timing
    def __init__(self, number: _Optional[int] = ..., parent: _Optional[int] = ..., kept: _Optional[int] = ..., continues: _Optional[bool] = ..., token_ids: _Optional[_Iterable[int]] = ..., images: _Optional[_Iterable[str]] = ..., sample: _Optional[_Union[Sample, _Mapping]] = ..., trainable: _Optional[bool] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class EpisodeList(_message.Message):
    __slots__ = ("episodes",)
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    episodes: _containers.RepeatedCompositeFieldContainer[EpisodeInfo]
    def __init__(self, episodes: _Optional[_Iterable[_Union[EpisodeInfo, _Mapping]]] = ...) -> None: ...
