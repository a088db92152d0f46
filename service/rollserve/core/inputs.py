"""What a model is given."""

import zlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from rollserve.core.results import ImagePlace


@dataclass(frozen=True, slots=True)
class Image:
    data: bytes
    """Its file."""
    digest: str
    place: ImagePlace


@dataclass(frozen=True, slots=True)
class ModelInput:
    """A prompt after tokenizing, perhaps with the tokens that a sample has so far."""

    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    images: tuple[Image, ...] = ()

    @classmethod
    def of(cls, token_ids: Iterable[int]) -> Self:
        return cls(array("i", token_ids))

    def __len__(self) -> int:
        return len(self.token_ids)

    def followed_by(self, token_ids: Iterable[int]) -> "ModelInput":
        return replace(self, token_ids=self.token_ids + array("i", token_ids))

    def without_image_data(self) -> "ModelInput":
        """A reply has only their places."""
        images = tuple(replace(each, data=b"") for each in self.images)
        return replace(self, images=images) if images else self

    def fingerprint(self) -> "array[int]":
        """The ids, but with those of different images told apart."""
        ids = self.token_ids[:] if self.images else self.token_ids
        for image in self.images:
            ids[image.place.start] = zlib.crc32(image.digest.encode()) >> 1
        return ids
