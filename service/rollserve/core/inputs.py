"""What a model is given."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True, slots=True)
class ModelInput:
    """A prompt after tokenizing, perhaps with the tokens that a sample has so far."""

    token_ids: "array[int]" = field(default_factory=lambda: array("i"))

    @classmethod
    def of(cls, token_ids: Iterable[int]) -> Self:
        return cls(array("i", token_ids))

    def __len__(self) -> int:
        return len(self.token_ids)

    def followed_by(self, token_ids: Iterable[int]) -> "ModelInput":
        return ModelInput(self.token_ids + array("i", token_ids))
