"""Routed experts. A batch has tens of millions, so they stay an array, and can travel as bytes."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic_core import core_schema


class RoutedExperts(Sequence[list[list[int]]]):
    """Reads as nested lists, by position and then by layer. `numpy.asarray` takes no copy."""

    def __init__(self, ids: Any) -> None:
        self._ids = np.asarray(ids)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._ids, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        return self._ids[index].tolist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == other[:]

    def __repr__(self) -> str:
        return f"RoutedExperts(shape={self._ids.shape})"

    def packed(self) -> dict[str, Any]:
        kind = "u1" if self._ids.max(initial=0) < 2**8 else "<u2"
        data = base64.b64encode(self._ids.astype(kind).tobytes()).decode()
        return {"shape": list(self._ids.shape), "base64": data}

    @classmethod
    def _read(cls, given: Any) -> "RoutedExperts":
        if not isinstance(given, dict):
            return cls(given)
        data = np.frombuffer(base64.b64decode(given["base64"]), np.uint8)
        ids = data if len(data) == np.prod(given["shape"]) else data.view("<u2")
        return cls(ids.astype(np.int16).reshape(given["shape"]))

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, handler: Any) -> core_schema.CoreSchema:
        lists = handler.generate_schema(list[list[list[int]]])
        return core_schema.no_info_plain_validator_function(
            cls._read,
            json_schema_input_schema=lists,
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda own: own[:], return_schema=lists
            ),
        )
