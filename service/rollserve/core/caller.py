"""Who makes a call, and what its key allows."""

from fnmatch import fnmatchcase
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field, StrictInt

from rollserve.core import limits
from rollserve.core.policies import is_name
from rollserve.core.schema import Input
from rollserve.errors import ForbiddenError, quote

Role = Literal["sampler", "trainer", "admin"]

_Patterns = Annotated[list[Annotated[str, Field(pattern=r"^[\w.*-]+$")]], Field(max_length=256)]


def _check_name(name: str) -> str:
    if not is_name(name):
        raise ValueError("use letters, digits, '.', '_' and '-'")
    return name


class Caller(Input):
    name: Annotated[str, AfterValidator(_check_name)]
    """That of its key. Callers share the fleet by it."""
    role: Role = "sampler"
    policies: _Patterns = ["*"]
    """Those that it may use, with * for any text. Everyone may use the base model."""
    pushes: _Patterns | None = None
    """Those that a trainer may change. Default: those that it may use."""
    share: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    min_priority: Annotated[StrictInt, Field(ge=-limits.PRIORITY, le=limits.PRIORITY)] = 0
    max_open_samples: Annotated[StrictInt, Field(ge=1)] | None = None

    def check_role(self, weakest: Role) -> None:
        if get_args(Role).index(self.role) < get_args(Role).index(weakest):
            other = ", or a trainer's" if weakest == "trainer" else ""
            raise ForbiddenError(f"this call needs the admin key{other}")

    def may_use(self, reference: str) -> bool:
        name = reference.partition("@")[0]
        return self.may_push(name) or any(fnmatchcase(name, each) for each in self.policies)

    def may_push(self, name: str) -> bool:
        patterns = self.policies if self.pushes is None else self.pushes
        matches = any(fnmatchcase(name, each) for each in patterns)
        return self.role == "admin" or (self.role == "trainer" and matches)

    def may_see(self, owner: str) -> bool:
        return self.role == "admin" or owner == self.name

    def check_uses(self, reference: str | None) -> None:
        if reference is not None and not self.may_use(reference):
            raise ForbiddenError(f"the key {self.name!r} may not use {quote(reference)}")

    def check_pushes(self, name: str) -> None:
        if not self.may_push(name):
            raise ForbiddenError(f"the key {self.name!r} may not change {quote(name)}")

    def priority(self, asked: int) -> int:
        """0 is also what a request without one has."""
        if asked and asked < self.min_priority and self.role != "admin":
            raise ForbiddenError(
                f"the key {self.name!r} may not ask for a priority below {self.min_priority}"
            )
        return asked or max(0, self.min_priority)

    def own(self, request_id: str) -> str:
        """Keys choose their ids freely, so each has its own. No id or name holds a slash."""
        return request_id if self._built_in else f"{request_id}/{self.name}"

    def salt(self, asked: str | None) -> str | None:
        """Keys share no cache, or one could time it to learn another's prompts."""
        return asked and f"/{asked}" if self._built_in else f"{self.name}/{asked or ''}"

    @property
    def _built_in(self) -> bool:
        return self.name in (ADMIN.name, API.name, ANYONE.name)


ADMIN = Caller(name="admin", role="admin")
API = Caller(name="api", min_priority=-limits.PRIORITY)
ANYONE = Caller(name="anyone", role="admin")
