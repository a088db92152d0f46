"""Every call but sampling, declared once: its class has the RPC's name, and its route and fields.

REST, gRPC and the SDK are built from these. `registry/admin.py` answers them, except for those
that carry weights or turns, or end a rollout, which `api/service.py` answers in the ingress.
"""

import uuid
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from pydantic import AfterValidator, Field, StrictInt

from rollserve.core import episodes, holds, limits, policies
from rollserve.core.caller import Role
from rollserve.core.requests import Priority, Sampling, check_on_update
from rollserve.core.results import Aborted
from rollserve.core.schema import Input, Metadata, Output
from rollserve.core.status import RolloutList, Status

R = TypeVar("R", bound=Output)

_Identifier = Annotated[str, AfterValidator(policies.check_identifier)]
_Name = Annotated[str, AfterValidator(policies.check_name)]
_NewIdentifier = Annotated[_Identifier, Field(default_factory=lambda: uuid.uuid4().hex)]
_Seconds = Annotated[float, Field(gt=0, le=limits.HOLD_SECONDS)]

BY_NAME: dict[str, type["Call[Any]"]] = {}
"""In the order in which routes are tried, so a longer one comes before its start."""


class Call(Input, Generic[R]):
    method: ClassVar[str]
    path: ClassVar[str]
    role: ClassVar[Role]
    """The weakest that may make the call."""
    reply: ClassVar[Any]

    def __init_subclass__(cls, route: str = "", role: Role = "admin") -> None:
        if route:
            (cls.method, cls.path), cls.role = route.split(), role
            (cls.reply,) = cls.__pydantic_generic_metadata__["args"]  # Still those of Call[R].
            BY_NAME[cls.__name__] = cls

    @property
    def wants_admin_key(self) -> bool:
        return self.role != "sampler"


class Abort(Call[Aborted], route="DELETE /v1/rollouts/{request_id}", role="sampler"):
    """Aborts a running rollout. Its caller gets the partial samples."""

    request_id: Annotated[str, AfterValidator(policies.check_rollout_name)]

    @property
    def wants_admin_key(self) -> bool:
        return "/" in self.request_id  # It names another key's rollout.


class OpenEpisode(Call[episodes.OpenedEpisode], route="POST /v1/episodes", role="sampler"):
    """Gives a key under which every call of an agent is sampled and recorded."""

    policy: Annotated[str, AfterValidator(policies.check_reference)] | None = None
    sampling: Sampling = Sampling()
    """For every turn, whatever the agent asks for."""
    on_update: Literal["finish", "switch"] = "finish"
    """Whether it stays on the version that it opens with, or follows pushes."""
    seconds: _Seconds = 3600
    """Its key stops working after this long."""
    group: Annotated[str, Field(max_length=256)] | None = None
    """Your name for the episodes of one task."""
    metadata: Metadata = {}
    priority: Priority = 0
    keep_reasoning: bool = True
    """Whether earlier turns stay as they were sampled, or are written as the template wants."""
    chat_template_kwargs: Metadata = {}

    def model_post_init(self, _: Any) -> None:
        check_on_update(self.on_update, self.policy, [self.sampling])
        if self.sampling.only_scores or self.sampling.prompt_logprobs is not None:
            raise ValueError("an episode needs max_tokens above 0, and takes no prompt_logprobs")


class _OnEpisode(Call[R], Generic[R]):
    episode_id: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]

    @property
    def wants_admin_key(self) -> bool:
        return True  # It may be another key's.


class CloseEpisode(
    _OnEpisode[episodes.EpisodeDetail], route="POST /v1/episodes/{episode_id}/close", role="sampler"
):
    """Ends an episode, and gives its turns. Closing it again can change its reward."""

    reward: float | None = None
    aborted: bool = False
    """The agent did not get to its end."""


class GetEpisode(
    _OnEpisode[episodes.EpisodeDetail], route="GET /v1/episodes/{episode_id}", role="sampler"
):
    first_turn: Annotated[int, Field(ge=0, lt=2**31)] = 0


class DeleteEpisode(
    _OnEpisode[episodes.EpisodeInfo], route="DELETE /v1/episodes/{episode_id}", role="sampler"
): ...


class ListEpisodes(Call[episodes.EpisodeList], route="GET /v1/episodes", role="sampler"):
    """The open episodes and those that were closed last, oldest first."""

    policy: _Name | None = None

    @property
    def wants_admin_key(self) -> bool:
        return True


class ListRollouts(Call[RolloutList], route="GET /admin/rollouts", role="trainer"):
    """The rollouts that are running or waiting in the whole fleet, oldest first."""


class Push(
    Call[policies.Published],
    policies.NewVersion,
    route="POST /admin/policies/{policy}/versions",
    role="trainer",
):
    """Publishes a safetensors file as the policy's next version."""

    weights: bytes


class BeginUpload(
    Call[policies.Upload], policies.NewVersion, route="POST /admin/uploads", role="trainer"
):
    """Begins a push whose weights follow in parts."""

    size: Annotated[StrictInt, Field(ge=1, lt=2**63)]
    """The size of the safetensors file, in bytes."""
    header: Annotated[str, Field(max_length=limits.HEADER_BYTES)] | None = None
    """The SDK's own. With the file's header ahead, each part is checked as it arrives."""
    base: Annotated[str, Field(max_length=128)] | None = None
    """The SDK's own: the digest of the weights that it could send a delta from."""


class PutPart(Call[Output], route="PUT /admin/uploads/{upload_id}/parts/{index}", role="trainer"):
    """Takes one part. They count from 0, and may come in any order or twice."""

    upload_id: str
    index: int
    data: bytes


class CommitUpload(
    Call[policies.Published], route="POST /admin/uploads/{upload_id}/commit", role="trainer"
):
    """Checks and publishes the uploaded weights."""

    upload_id: str


class CancelUpload(Call[Output], route="DELETE /admin/uploads/{upload_id}", role="trainer"):
    upload_id: str


class ListUploads(Call[policies.UploadList], route="GET /admin/uploads", role="trainer"):
    """The pushes that have begun and not ended."""


class Rollback(
    Call[policies.Published], route="POST /admin/policies/{name}/rollback", role="trainer"
):
    """Publishes an earlier version's weights, config and metadata as the policy's next version."""

    name: _Name
    version: Annotated[StrictInt, Field(ge=0, lt=2**31)]
    """0 is the base model."""
    expected_version: policies.ExpectedVersion = None
    idempotency_key: policies.IdempotencyKey


class GetWeights(
    Call[policies.WeightsPart],
    route="GET /admin/policies/{name}/versions/{version}/weights",
    role="trainer",
):
    """One part of a version's safetensors file. Over REST, no `part` means the whole file."""

    name: _Name
    version: int
    part: int


class GetVersion(
    Call[policies.VersionDetail],
    route="GET /admin/policies/{name}/versions/{version}",
    role="trainer",
):
    name: _Name
    version: int


class ListPolicies(Call[policies.PolicyList], route="GET /admin/policies", role="trainer"): ...


class GetPolicy(Call[policies.PolicyInfo], route="GET /admin/policies/{name}", role="trainer"):
    name: _Name


class DeletePolicy(
    Call[policies.PolicyInfo], route="DELETE /admin/policies/{name}", role="trainer"
):
    """Removes a policy. Running rollouts finish, and a later push continues its numbering."""

    name: _Name


class PauseFleet(Call[holds.Pause], route="POST /admin/pause"):
    """Holds new rollouts in the whole fleet. Waits up to 50 s for running ones to come to rest."""

    mode: holds.PauseMode = "wait"
    """Whether running rollouts finish, stand still, or end with what they have."""
    seconds: _Seconds = 600
    """The fleet resumes by itself after this long."""


class ResumeFleet(Call[holds.Pause], route="POST /admin/resume"): ...


class AddPin(Call[holds.Pin], route="POST /admin/pins", role="trainer"):
    """Keeps retention off a version for a time."""

    policy: Annotated[str, AfterValidator(policies.check_reference)]
    """`name@7`, or `name` for the version that is newest now."""
    seconds: _Seconds = 3600
    pin_id: _NewIdentifier
    """Giving a pin's id again replaces that pin."""


class ListPins(Call[holds.PinList], route="GET /admin/pins", role="trainer"): ...


class DeletePin(Call[holds.Pin], route="DELETE /admin/pins/{pin_id}", role="trainer"):
    pin_id: _Identifier


class AddReservation(Call[holds.Reservation], route="POST /admin/reservations"):
    """Keeps replicas up for a time, with or without load. Reservations add up."""

    replicas: Annotated[StrictInt, Field(ge=1, lt=2**16)]
    seconds: _Seconds = 3600
    reservation_id: _NewIdentifier
    """Giving a reservation's id again replaces that reservation."""


class ListReservations(Call[holds.ReservationList], route="GET /admin/reservations"): ...


class DeleteReservation(
    Call[holds.Reservation], route="DELETE /admin/reservations/{reservation_id}"
):
    reservation_id: _Identifier


class GetStatus(Call[Status], route="GET /admin/status", role="trainer"): ...
