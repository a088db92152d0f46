"""What the service knows about its base model."""

from rollserve.core.schema import Output
from rollserve.errors import BadRequestError, StartError


class ModelIdentity(Output):
    name: str
    revision: str | None = None
    fingerprint: str

    def __str__(self) -> str:
        revision = f", revision {self.revision[:12]}" if self.revision else ""
        return f"{self.name} (fingerprint {self.fingerprint[:12]}{revision})"

    def check_matches(self, recorded: "ModelIdentity | None") -> None:
        if recorded is not None and recorded.fingerprint != self.fingerprint:
            raise StartError(
                f"the store belongs to the model {recorded}, and this is {self}. "
                "Its adapters would give wrong logprobs here; use another store."
            )


class ModelCard(Output):
    """The part that a rollout is checked against."""

    identity: ModelIdentity
    dtype: str
    vocab_size: int
    eos_token_ids: list[int]
    max_model_len: int
    max_lora_rank: int
    max_loras: int
    max_sequences: int = 256
    """How many samples an engine runs at once."""
    full_weights: bool = False

    def check_takes_adapters(self) -> None:
        if self.full_weights:
            raise BadRequestError("this service takes full weights; merge the adapter into them")
        if not self.max_loras:
            raise BadRequestError(
                "this service takes no adapters: max_loras is 0, or vLLM has no LoRA for "
                f"{self.identity.name}"
            )


class Module(Output):
    """A linear layer that an adapter can change."""

    target: str
    """The engine's name for it. Trainers may know one layer by several names."""
    in_features: int
    out_features: int


class Tensor(Output):
    """What a push of full weights must hold under one name."""

    shape: tuple[int, ...]
    floating: bool = True
    required: bool = True
    padded: bool = False
    """It has a row for each token, and may come with more."""
    tied_to: str | None = None
    """The model uses that tensor in this one's place."""


class ModelRecord(Output):
    card: ModelCard
    modules: dict[str, Module]
    tensors: dict[str, Tensor] = {}
