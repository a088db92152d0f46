"""What OpenAI's and vLLM's clients send, and the rollout that it stands for."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, field_validator, model_validator

from rollserve.core import limits
from rollserve.core.requests import LOWEST_TEMPERATURE, Sampling
from rollserve.core.schema import Ids, Input, Packed, bounded_json
from rollserve.errors import BadRequestError, quote

_Ids = Annotated[Ids, Packed()]
Object = Annotated[dict[str, Any], bounded_json()]
_Count = Annotated[StrictInt, Field(ge=0, le=limits.TOP_LOGPROBS)]

# These change no token, or only matter with an option that is refused.
_IGNORED = {
    *("conversation_params", "length_penalty", "metadata", "output_kind"),
    *("prompt_cache_key", "routed_experts_prompt_start", "safety_identifier", "service_tier"),
    *("store", "user", "client_metadata", "context_management", "inference_geo", "prediction"),
    *("prompt_cache_options", "prompt_cache_retention", "speed", "verbosity"),
}
# These are taken only with the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "bad_words": [],
    "best_of": 1,
    "mm_processor_kwargs": {},
    "modalities": ["text"],
    "spaces_between_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
}


class _Lenient(Input):
    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        ignored = _IGNORED | ({"priority"} - cls.model_fields.keys())
        return {
            key: value
            for key, value in given.items()
            if key not in ignored and (key not in _NEUTRAL or value != _NEUTRAL[key])
        }


class SamplingParams(_Lenient, Sampling):
    n: StrictInt = 1

    @field_validator("temperature", mode="before")
    @classmethod
    def _raise_as_vllm_does(cls, given: Any) -> Any:
        tiny = isinstance(given, float) and 0 < given < LOWEST_TEMPERATURE
        return LOWEST_TEMPERATURE if tiny else given

    def sampling(self) -> dict[str, Any]:
        given = self.model_fields_set & Sampling.model_fields.keys()
        return self.model_dump(include=given, by_alias=True, exclude_unset=True)


class StreamOptions(Input):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class _Common(_Lenient):
    model: str | None = None
    """The base model's name, a policy, or `policy@version`. Default: the base model."""
    request_id: str | None = None
    cache_salt: str | None = None
    on_update: str = "finish"
    timeout_seconds: float | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    """Lower goes first. vLLM takes any integer, so one past the limit counts as the limit."""

    @field_validator("priority", mode="before")
    @classmethod
    def _keep_within_limit(cls, priority: Any) -> int:
        given = priority if isinstance(priority, int) else 0
        return max(-limits.PRIORITY, min(given, limits.PRIORITY))


class _Generation(_Common, SamplingParams):
    response_format: Object | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def sampling(self) -> dict[str, Any]:
        match self.response_format:
            case None | {"type": "text"}:
                return super().sampling()
            case _ if self.structured_outputs is not None:
                raise BadRequestError("give response_format or structured_outputs, not both")
            case {"type": "json_object"}:
                grammar: dict[str, Any] = {"json_object": True}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                grammar = {"json": schema}
            case {"type": "structural_tag"}:
                grammar = {"structural_tag": self.response_format}
            case _:
                raise BadRequestError(
                    "response_format must be text, json_object, structural_tag, or json_schema "
                    "with its schema"
                )
        return super().sampling() | {"structured_outputs": grammar}


class CompletionRequest(_Generation):
    prompt: (
        str
        | _Ids
        | Annotated[list[str], Field(fail_fast=True, max_length=limits.PROMPTS)]
        | Annotated[list[_Ids], Field(fail_fast=True, max_length=limits.PROMPTS)]
    )
    max_tokens: Annotated[StrictInt, Field(ge=0)] | None = 16
    """Null is the room left in the context. 0 goes with `echo`, to score the prompt."""
    logprobs: _Count | None = None  # type: ignore[assignment]
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _count_true_as_one(cls, given: Any) -> Any:
        return int(given) if isinstance(given, bool) else given

    @model_validator(mode="wrap")
    @classmethod
    def _tell_null_from_absent(cls, given: Any, validate: Any) -> Self:
        request: Self = validate(given)
        unbounded = isinstance(given, dict) and given.get("max_tokens", 0) is None
        return request.model_copy(update={"max_tokens": None}) if unbounded else request

    def prompts(self) -> list[dict[str, Any]]:
        return [
            {"text": each, "add_special_tokens": self.add_special_tokens}
            if isinstance(each, str)
            else {"token_ids": each}
            for each in (
                self.prompt if isinstance(self.prompt, list) and self.prompt else [self.prompt]
            )
        ]

    def sampling(self) -> dict[str, Any]:
        own = {"max_tokens": 1 if self.echo and self.max_tokens == 0 else self.max_tokens}
        if self.echo and self.logprobs is not None:
            own["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return super().sampling() | own | {"detokenize": True}


class _Chat(_Lenient):
    tools: list[Object] | None = None
    chat_template_kwargs: Object = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[Object] | None = None
    reasoning_effort: str | None = None
    add_special_tokens: bool | None = None
    required_prefix_token_ids: _Ids | None = None

    def template_variables(self) -> dict[str, Any]:
        variables = {
            "add_generation_prompt",
            "continue_final_message",
            "documents",
            "reasoning_effort",
        }
        return self.model_dump(include=variables, exclude_none=True) | self.chat_template_kwargs

    def chat_prompt(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "messages": messages,
            "tools": self.tools or None,
            "chat_template_kwargs": self.template_variables(),
            "add_special_tokens": self.add_special_tokens,
            "required_prefix_token_ids": self.required_prefix_token_ids or None,
        }


class ChatRequest(_Generation, _Chat):
    messages: list[Object]
    max_completion_tokens: StrictInt | None = None
    logprobs: bool = False
    top_logprobs: _Count = 0
    tool_choice: Literal["none", "auto", "required"] | Object = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    _ignored_tools: list[str] = []

    @model_validator(mode="wrap")
    @classmethod
    def _leave_out_hosted_tools(cls, given: Any, validate: Any) -> Self:
        request: Self = validate(given)
        kinds = [str(tool.get("type", "function")) for tool in request.tools or []]
        functions = [
            t for t, kind in zip(request.tools or [], kinds, strict=True) if kind == "function"
        ]
        for tool in functions:
            match tool:
                case {"function": {"name": str()}}:
                    continue
            raise ValueError("every one of tools needs a function with a name")
        if len(functions) < len(kinds):
            request = request.model_copy(update={"tools": functions or None})
            request._ignored_tools = [kind for kind in kinds if kind != "function"]
        return request

    def ignored(self) -> dict[str, Any]:
        """For the reply, the tools that only their provider could run."""
        return {"ignored_tools": self._ignored_tools} if self._ignored_tools else {}

    @property
    def forced(self) -> str | None:
        """The function that must be called, if one is named."""
        match self.tool_choice:
            case str():
                return None
            case {"function": {"name": str(name)}}:
                return name
        raise BadRequestError("tool_choice must be none, auto, required or a named function")

    @property
    def parses_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice == "auto"

    def prompts(self) -> list[dict[str, Any]]:
        return [
            self.chat_prompt(self.messages) | {"parse": "all" if self.parses_tools else "reasoning"}
        ]

    def sampling(self) -> dict[str, Any]:
        sampling = super().sampling() | {"logprobs": self.top_logprobs * self.logprobs}
        if self.max_completion_tokens is not None:
            sampling["max_tokens"] = self.max_completion_tokens
        if self.tool_choice not in ("none", "auto"):
            sampling["structured_outputs"] = {"json": self._call_schema()}
        return sampling | {"detokenize": True}

    def _call_schema(self) -> dict[str, Any]:
        """As in vLLM, a call that must be made is sampled as JSON, whatever the model's format."""
        functions = (tool["function"] for tool in self.tools or [])
        schemas = {each["name"]: each.get("parameters") or {"type": "object"} for each in functions}
        if not all(isinstance(schema, dict) for schema in schemas.values()):
            raise BadRequestError("a function's parameters must be a JSON schema")
        if not schemas or self.forced not in (None, *schemas):
            raise BadRequestError(
                f"tool_choice {quote(self.forced or 'required')} matches none of tools"
            )
        if self.forced is not None:
            return dict(schemas[self.forced])
        calls = [
            {
                "type": "object",
                "properties": {"name": {"enum": [name]}, "parameters": schema},
                "required": ["name", "parameters"],
            }
            for name, schema in schemas.items()
        ]
        # A reference is resolved from the root.
        shared = [each["$defs"] for each in schemas.values() if isinstance(each.get("$defs"), dict)]
        definitions = {name: schema for each in shared for name, schema in each.items()}
        array = {"type": "array", "minItems": 1, "items": {"anyOf": calls}, "$defs": definitions}
        return array if self.parallel_tool_calls else array | {"maxItems": 1}


class Extensions(_Common):
    """What the Responses and Messages APIs take as a chat does."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: StrictInt | None = None
    seed: StrictInt | None = None
    logit_bias: Object | None = None
    structured_outputs: Object | None = None
    chat_template_kwargs: Object = {}
    return_token_ids: bool = False
    required_prefix_token_ids: _Ids | None = None


class GenerateRequest(_Common):
    token_ids: _Ids
    sampling_params: SamplingParams = SamplingParams()

    @property
    def n(self) -> int:
        return self.sampling_params.n

    def prompts(self) -> list[dict[str, Any]]:
        return [{"token_ids": self.token_ids}]

    def sampling(self) -> dict[str, Any]:
        return self.sampling_params.sampling() | {"detokenize": False}


class TokenizeRequest(_Chat):
    model: str | None = None
    prompt: str | None = None
    messages: list[Object] | None = None
    return_token_strs: bool = False


class DetokenizeRequest(_Lenient):
    model: str | None = None
    tokens: _Ids
