"""PEFT's LoraConfig: the options that set an adapter's scale, and those that must be refused."""

import math
import time
from typing import Annotated, Any

import regex
from pydantic import BaseModel, ConfigDict, Field, StrictInt

from rollserve.core.schema import parse
from rollserve.errors import BadRequestError, quote

# With any of these set, the adapter is more than `W + scale * B @ A` on linear layers.
UNSUPPORTED_OPTIONS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "megatron_config",
    "modules_to_save",
    "monteclora_config",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
    "velora_config",
)
# The others (PiSSA, OLoRA, LoftQ, CorDA and more) rewrite the trainer's base weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")
_PATTERN_SECONDS = 10.0

_Rank = Annotated[StrictInt, Field(ge=1, lt=2**31)]


class LoraConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    r: _Rank
    lora_alpha: float
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] = []

    def name_of(self, module: str) -> str:
        """For patterns. In transformers 5 a router is no linear layer, but has such a weight."""
        weight = f"{module}.weight"
        targeted = any(f".{weight}".endswith(f".{each}") for each in self.target_parameters)
        return weight if targeted else module

    def ranks_and_scales(self, modules: list[str]) -> dict[str, tuple[int, float]]:
        ranks = _by_pattern("rank_pattern", self.rank_pattern, modules)
        alphas = _by_pattern("alpha_pattern", self.alpha_pattern, modules)
        result = {}
        for module in modules:
            rank = ranks.get(module, self.r)
            divisor = math.sqrt(rank) if self.use_rslora else rank
            result[module] = rank, alphas.get(module, self.lora_alpha) / divisor
        return result


def read_config(config: dict[str, Any]) -> LoraConfig:
    given = {option: value for option, value in config.items() if value is not None}
    if str(given.get("peft_type", "LORA")).upper() != "LORA":
        raise BadRequestError(f"peft_type is {quote(given['peft_type'])}; only LORA is served")
    if given.get("bias", "none") != "none":
        raise BadRequestError(f"the adapter option bias={quote(given['bias'])} is not supported")
    for option in UNSUPPORTED_OPTIONS:
        # An empty sub-config still switches its variant on.
        if given.get(option, False) not in (False, []):
            raise BadRequestError(f"the adapter option {option} is not supported")
    init = given.get("init_lora_weights", True)
    if (init.lower() if isinstance(init, str) else init) not in _PLAIN_INITS:
        raise BadRequestError(
            f"init_lora_weights={quote(init)} is not supported, since it may change the trainer's "
            "base weights. Convert the adapter to plain LoRA with PEFT first."
        )
    try:
        return parse(LoraConfig, given)
    except BadRequestError as error:
        raise BadRequestError(f"the adapter's config: {error}") from None


def doubts(config: dict[str, Any]) -> list[str]:
    """What is legal in a config, and still a sign of a mistake."""
    is_idle = config.get("lora_alpha") == 0 and not config.get("alpha_pattern")
    return ["lora_alpha is 0, so the adapter changes nothing"] if is_idle else []


def _by_pattern(option: str, patterns: dict[str, Any], modules: list[str]) -> dict[str, Any]:
    """As in PEFT, a module takes the first pattern that matches the end of its name."""
    values: dict[str, Any] = {}
    deadline = time.monotonic() + _PATTERN_SECONDS
    for pattern, value in patterns.items():
        try:
            compiled = regex.compile(rf"(?:.*\.)?(?:{pattern})$")
            for module in modules:
                left = max(deadline - time.monotonic(), 1e-6)
                if module not in values and compiled.match(module, timeout=left):
                    values[module] = value
        except (regex.error, TimeoutError, RecursionError, OverflowError) as error:
            raise BadRequestError(f"{option} {quote(pattern)} cannot be used: {error}") from None
    return values
