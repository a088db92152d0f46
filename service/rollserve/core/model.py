"""What the service knows about its base model."""

from collections.abc import Collection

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
    max_images: int = 0
    image_token_id: int | None = None
    """Stands where an image's features go."""
    routing_shape: tuple[int, int] | None = None
    """The layers and top-k of `routed_experts`, if the engine captures them."""

    def check_takes_adapters(self) -> None:
        if self.full_weights:
            raise BadRequestError("this service takes full weights; merge the adapter into them")
        if not self.max_loras:
            raise BadRequestError(
                "this service takes no adapters: max_loras is 0, or vLLM has no LoRA for "
                f"{self.identity.name}"
            )


OWN_LAYERS = "rollserve_"
"""Begins the engine's name for a layer whose adapter is ours to apply."""


class Module(Output):
    """A linear layer that an adapter can change."""

    target: str
    """The engine's name for it. Trainers may know one layer by several names."""
    in_features: int
    out_features: int
    twin: str | None = None
    """A layer to which the engine has copied this one's weights, so it needs the adapter too."""
    paired_head_size: int | None = None
    """The engine has put each head's even outputs before its odd ones, for its rotary embedding."""


class Experts(Output):
    """One layer's."""

    count: int
    hidden: int
    intermediate: int
    joined: bool = False
    """The engine has one adapter for the gate and the up projection together."""
    transposed: bool = False
    """transformers keeps each expert's inputs before its outputs."""


class Tensor(Output):
    """What a push of full weights must hold under one name."""

    shape: tuple[int, ...]
    floating: bool = True
    required: bool = True
    padded: bool = False
    """It has a row for each token, and may come with more."""
    tied_to: str | None = None
    """The model uses that tensor in this one's place."""


class FrozenTensor(Output):
    """A sample of a base weight; see `weights.frozen`."""

    checksums: list[int]
    """One for each dtype in which a trainer may hold it."""
    values: list[float]


class ModelRecord(Output):
    card: ModelCard
    modules: dict[str, Module]
    experts: dict[int, Experts] = {}
    """Those that an adapter can change, by their layer's number."""
    tensors: dict[str, Tensor] = {}
    refused: dict[str, str] = {}
    """Layers that a trainer can adapt and the engine cannot, with the reason."""
    tower: list[str] = []
    """How the names of layers begin that only images reach."""
    frozen: dict[str, FrozenTensor] = {}
    files: dict[str, str] = {}
    """What full weights need beside them for transformers to load them."""

    @property
    def unused(self) -> tuple[str, ...]:
        return () if self.card.max_images else tuple(self.tower)

    def first_names(self) -> dict[str, str]:
        """By target, the name that vLLM itself takes to it."""
        return {module.target: name for name, module in reversed(self.modules.items())}

    def refuse(self, targets: Collection[str], reason: str) -> None:
        for name in [name for name, each in self.modules.items() if each.target in targets]:
            del self.modules[name]
            self.refused[name] = reason
