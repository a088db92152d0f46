"""What a caller asks for."""

import unicodedata
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, StrictInt, field_validator, model_validator

from rollserve.core import limits
from rollserve.core.policies import check_identifier, check_reference
from rollserve.core.schema import Ids, Input, Packed, bounded_json, check_json, parse
from rollserve.errors import BadRequestError

# vLLM raises a lower temperature to this one, and would sample from another distribution.
LOWEST_TEMPERATURE = 0.01

_ROLES = {"system", "developer", "user", "assistant", "tool"}
_B = TypeVar("_B", bound="Batch")
_Int32 = Annotated[StrictInt, Field(ge=-(2**31), lt=2**31)]
_TokenIds = Annotated[Ids, Packed()]
_Place = Annotated[_Int32, Field(ge=0)]
_SampleCount = Annotated[StrictInt, Field(ge=1, le=limits.SAMPLES_PER_PROMPT)]
_TopCount = Annotated[StrictInt, Field(ge=0, le=limits.TOP_LOGPROBS)]
_ScoredCount = Annotated[StrictInt, Field(ge=0, le=limits.SCORED_TOP_LOGPROBS)]
_TokenKey = Annotated[int, Field(ge=0, lt=2**31)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_StopString = Annotated[str, Field(min_length=1, max_length=limits.STOP_STRING_CHARACTERS)]
Priority = Annotated[StrictInt, Field(ge=-limits.PRIORITY, le=limits.PRIORITY)]
_Objects = Annotated[list[dict[str, Any]], bounded_json()]


class StructuredOutputs(Input):
    """A grammar that samples must follow. Give exactly one field."""

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = Field(None, min_length=1)
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = Field(None, min_length=1)
    json_object: Literal[True] | None = None
    structural_tag: dict[str, Any] | str | None = None
    """Free text, in which each of `triggers` must start one of `structures`."""

    @model_validator(mode="after")
    def _give_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError(
                "give exactly one of json, regex, choice, grammar, json_object and structural_tag"
            )
        (field,) = self.model_fields_set
        check_json(getattr(self, field), limits.GRAMMAR_BYTES)
        if any("\0" in text for text in [self.regex, self.grammar, *(self.choice or [])] if text):
            raise ValueError("a grammar cannot hold a NUL character")
        return self


class Sampling(Input):
    """How to sample tokens, under vLLM's names. An omitted field is neutral."""

    max_tokens: Annotated[_Int32, Field(ge=0)] | None = None
    """Defaults to the room left in the context, and is cut to it. 0 only scores the prompt."""
    min_tokens: Annotated[_Int32, Field(ge=0)] = 0
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[_Int32, Field(ge=-1)] = 0
    """0 and -1 keep every token."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[list[_StopString], Field(max_length=limits.STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[_Int32], Field(max_length=limits.STOP_TOKEN_IDS)] = []
    ignore_eos: bool = False
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[dict[_TokenKey, _Bias], Field(max_length=limits.VOCABULARY)] = {}
    allowed_token_ids: Annotated[Ids, Packed(1, limits.VOCABULARY)] | None = None
    structured_outputs: StructuredOutputs | None = None
    thinking_token_budget: _Place | None = None
    """Reasoning is ended for the model after this many tokens. It needs a reasoning parser."""
    logprobs: _TopCount = 0
    """How many of the likeliest tokens to report at each position, beside the sampled one."""
    prompt_logprobs: _ScoredCount | None = None
    """Report the prompt's logprobs, with this many of the likeliest tokens."""
    return_sampling_mask: bool = False
    """Report, for each token, the ids that truncation kept."""
    return_untruncated_logprobs: bool = False
    """Report each token's logprob before top_k, top_p and min_p."""
    return_routed_experts: bool = False
    """Report the experts that each position went to."""
    pack_routed_experts: bool = False
    """Report them as `packed_experts`, which is far smaller and quicker. The SDK asks for that."""
    detokenize: bool | None = None
    """Return text. Defaults to true for text and chat prompts."""
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    @property
    def only_scores(self) -> bool:
        return self.max_tokens == 0

    @property
    def can_continue(self) -> bool:
        """Whether sampled tokens can be replayed as a prompt without changing what comes next.

        A repetition penalty counts prompt and output alike. The rest of these do not.
        """
        stateful = self.presence_penalty or self.frequency_penalty or self.structured_outputs
        return not stateful and self.thinking_token_budget is None

    @field_validator("stop", mode="before")
    @classmethod
    def _accept_one_string(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("temperature")
    @classmethod
    def _refuse_what_would_be_clamped(cls, temperature: float) -> float:
        if 0 < temperature < LOWEST_TEMPERATURE:
            raise ValueError(f"must be 0 or at least {LOWEST_TEMPERATURE}")
        return temperature


class Prompt(Input):
    """One of `token_ids`, `text` and `messages`."""

    id: Annotated[str, Field(max_length=256)] | StrictInt | None = None
    """Your own name for it, which its group carries."""
    token_ids: _TokenIds | None = None
    text: str | None = None
    messages: Annotated[_Objects, Field(min_length=1)] | None = None
    images: Annotated[list[str], Field(max_length=limits.IMAGES)] = []
    """Beside `token_ids` or `text`, the URL of each image. Messages have theirs in their parts."""
    tools: _Objects | None = None
    """Tool definitions for the chat template."""
    chat_template_kwargs: Annotated[dict[str, Any], bounded_json(limits.METADATA_BYTES)] = {}
    """Further variables for the chat template, such as `enable_thinking`."""
    required_prefix_token_ids: Annotated[Ids, Packed(1)] | None = None
    """Stands for the messages up to and including the last assistant's, in place of their text."""
    parse: Literal["all", "reasoning"] | None = None
    """Give each sample a `message`, with reasoning and tool calls, or only the former, apart."""
    turn_start: _Place | None = None
    """With `token_ids`: where in them an unfinished turn began. `message` then covers all of it."""
    add_special_tokens: bool | None = None
    """Have the tokenizer add such tokens as BOS. The default is true for text only."""
    continuation: str | _TokenIds | None = None
    """Text or ids to put after the prompt, such as an answer to score with `prompt_logprobs`."""
    session: Annotated[str, Field(max_length=256)] | None = None
    """Names the conversation, so that it returns to its cache. It never changes a result."""
    seed_index: _Place | None = None
    """The place that its seeds are made from. Default: its place in the request."""
    n: _SampleCount | None = None
    sampling: Sampling | None = None
    """Laid over the request's, field by field."""

    @model_validator(mode="after")
    def _give_one(self) -> Self:
        if len(self.model_fields_set & {"token_ids", "text", "messages"}) != 1:
            raise ValueError("give exactly one of token_ids, text and messages")
        for field in ("tools", "chat_template_kwargs", "required_prefix_token_ids", "parse"):
            if self.messages is None and self.turn_start is None and getattr(self, field):
                raise ValueError(f"{field} goes with messages")
        if self.images and self.messages:
            raise ValueError("with messages, images go in their content, as image_url parts")
        if self.turn_start is not None and (not self.token_ids or self.required_prefix_token_ids):
            raise ValueError("turn_start goes with token_ids")
        if any(not isinstance(message.get("role"), str) for message in self.messages or []):
            raise ValueError("every message needs a role")
        for role in {message["role"] for message in self.messages or []} - _ROLES:
            # Many templates would print it as it is, which the model has never seen.
            if (meant := unicodedata.normalize("NFKC", role[:32]).lower().strip(" .:")) in _ROLES:
                raise ValueError(f"write the role {role[:32]!r} as {meant!r}")
        return self


class ExtendingPrompt(Prompt):
    """The ingress's own, for a turn of an episode."""

    prefix_place: int
    """Of the assistant's message that `required_prefix_token_ids` end with."""


def check_on_update(on_update: str, policy: str | None, samplings: Iterable[Sampling]) -> None:
    if on_update != "finish" and "@" in (policy or ""):
        raise ValueError(f"on_update {on_update} needs a policy without @version")
    if on_update == "switch" and not all(each.can_continue for each in samplings):
        raise ValueError(
            "on_update switch cannot be exact with presence_penalty, frequency_penalty, "
            "structured_outputs or thinking_token_budget"
        )


class _Asking(Input):
    policy: Annotated[str, AfterValidator(check_reference)] | None = None
    """`name` for the newest version, `name@7` for one version, or absent for the base model."""
    timeout_seconds: Annotated[float, Field(gt=0, le=limits.HOLD_SECONDS)] | None = None
    """After this long, waiting included, the rollout is aborted and returns what it has."""
    request_id: Annotated[str, AfterValidator(check_identifier)] | None = None
    priority: Priority = 0
    """Lower goes first. Callers and policies with the same share the fleet."""


class Batch(_Asking):
    """A rollout of any size, as the SDK takes it."""

    prompts: Annotated[list[Prompt], Field(min_length=1)]
    n: _SampleCount = 1
    sampling: Sampling = Sampling()
    on_update: Literal["finish", "switch", "abort"] = "finish"
    """What a running rollout does when its policy gets a new version."""
    cache_salt: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    """Prompts share cached tokens only under the same salt. Versions never share them."""
    hold_seconds: Annotated[float, Field(ge=0, le=limits.ROLLOUT_HOLD_SECONDS)] = 0
    """Keeps retention off its version for this long after it ends, for a later turn."""

    @cached_property
    def samples(self) -> int:
        return sum(prompt.n or self.n for prompt in self.prompts)

    def model_post_init(self, _: Any) -> None:
        """A validator would run again whenever the parsed request is passed on."""
        check_on_update(self.on_update, self.policy, map(self.sampling_for, self.prompts))

    def sampling_for(self, prompt: Prompt) -> Sampling:
        if prompt.sampling is None:
            return self.sampling
        own = {field: getattr(prompt.sampling, field) for field in prompt.sampling.model_fields_set}
        return self.sampling.model_copy(update=own)


class RolloutRequest(Batch):
    prompts: Annotated[list[Prompt], Field(min_length=1, max_length=limits.PROMPTS)]
    part: _Place = 0
    """Requests that are parts of one batch have the same `request_id`, and differ in this."""
    stream: bool = False

    def model_post_init(self, context: Any) -> None:
        if self.samples > limits.SAMPLES:
            raise ValueError(f"a request can ask for at most {limits.SAMPLES} samples")
        super().model_post_init(context)


class Scoring(_Asking):
    """Sequences to score, any number of them, as the SDK takes it."""

    sequences: Annotated[list[Prompt], Field(min_length=1)]
    """Each is token ids, text, or a prompt."""
    temperature: Annotated[float, Field(ge=LOWEST_TEMPERATURE, le=100)] = 1.0
    logprobs: _ScoredCount = 0
    """How many of the likeliest tokens to report at each position."""

    @field_validator("sequences", mode="before")
    @classmethod
    def _accept_short_forms(cls, given: Any) -> Any:
        return list(map(as_prompt, given)) if isinstance(given, list) else given

    def as_rollout(self, kind: type[_B]) -> _B:
        fields = self.model_dump(include={*_Asking.model_fields}, exclude_unset=True)
        sampling = {"temperature": self.temperature, "prompt_logprobs": self.logprobs}
        fields["sampling"] = sampling | {"max_tokens": 0, "detokenize": False}
        return parse(kind, fields | {"prompts": list(map(_to_score, self.sequences))})


class ScoreRequest(Scoring):
    sequences: Annotated[list[Prompt], Field(min_length=1, max_length=limits.PROMPTS)]


def image_urls(messages: list[dict[str, Any]]) -> list[str]:
    contents = (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [url for url in map(image_url, parts) if url is not None]


def image_url(part: Any) -> str | None:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return url
    return None


def as_prompt(given: Any) -> Any:
    match given:
        case str():
            return {"text": given}
        case [Mapping(), *_]:
            return {"messages": given}
    return given if isinstance(given, Mapping | Prompt) else {"token_ids": given}


def _to_score(prompt: Prompt) -> Prompt:
    if prompt.sampling is not None or prompt.n is not None:
        raise BadRequestError("a sequence to score has no sampling or n of its own")
    if not prompt.messages or prompt.messages[-1]["role"] != "assistant" or prompt.continuation:
        return prompt
    variables = {"add_generation_prompt": False} | prompt.chat_template_kwargs
    return prompt.model_copy(update={"chat_template_kwargs": variables})
