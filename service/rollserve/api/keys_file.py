"""Reads the file of named keys. A fault in it opens nothing, and keeps no removed key working."""

import re
from collections import Counter
from typing import Annotated, Any

import yaml
from pydantic import Field, model_validator

from rollserve.api.followed_file import FollowedFile
from rollserve.core import limits
from rollserve.core.caller import ADMIN, ANYONE, API, Caller
from rollserve.core.schema import Input, parse
from rollserve.errors import BadRequestError

# Left out, each of these opens more than a list does.
_LISTS = ("policies", "pushes")
_COMMENT = re.compile(r"(?<!\S)#.*")


class NamedKey(Caller):
    key: Annotated[str, Field(pattern=r"^[!-~]{16,}$")]

    @model_validator(mode="before")
    @classmethod
    def _read_null_as_empty(cls, given: Any) -> Any:
        """YAML gives null for a list whose last item is commented out."""
        if not isinstance(given, dict):
            return given
        return given | {name: [] for name in _LISTS if given.get(name, []) is None}


class _Contents(Input):
    keys: Annotated[list[NamedKey], Field(max_length=limits.KEYS)] = []


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """PyYAML would silently keep the last of two entries with one name."""
        counts = Counter(str(name.value) for name, _ in node.value)
        if any(count > 1 for count in counts.values()):
            again = next(name for name, _ in node.value[::-1] if counts[str(name.value)] > 1)
            raise BadRequestError(f"line {again.start_mark.line + 1} repeats an earlier field")
        return super().construct_mapping(node, deep)


class KeysFile:
    def __init__(self, path: str) -> None:
        self.keys: list[NamedKey] = []
        self.fault: str | None = None
        """While there is one, `keys` are those from before it that the file still has."""
        self._file = FollowedFile(path)
        self._accepted: list[NamedKey] = []
        self._take()

    def follow(self) -> bool:
        if changed := self._file.follow():
            self._take()
        return changed

    def _take(self) -> None:
        if isinstance(found := self._file.contents, str):
            self.keys, self.fault = [], f"{self._file.path}: {found}"
            return
        try:
            self._check(keys := _parse(found))
        except BadRequestError as error:
            text = _COMMENT.sub("", found.decode(errors="replace"))
            self.keys = [each for each in self._accepted if _has_key(text, each.key)]
            self.fault = f"{self._file.path}: {error}"
        else:
            self.keys, self._accepted, self.fault = keys, keys, None

    def _check(self, keys: list[NamedKey]) -> None:
        names, secrets = {ADMIN.name, API.name, ANYONE.name}, set()
        before = {each.key: each.model_fields_set for each in self._accepted}
        for each in keys:
            if each.name in names or each.key in secrets:
                raise BadRequestError(f"the name or the key of {each.name!r} is taken")
            names.add(each.name)
            secrets.add(each.key)
            for name in set(_LISTS) & before.get(each.key, set()) - each.model_fields_set:
                if each.role == "trainer" or (each.role, name) == ("sampler", "policies"):
                    raise BadRequestError(
                        f"{each.name!r} has lost its {name}, which would open more to it. "
                        f'If that is meant, list them, or write {name}: ["*"]'
                    )


def _parse(data: bytes) -> list[NamedKey]:
    try:
        contents = yaml.load(data, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:  # Its text would show a key.
        mark = getattr(error, "problem_mark", None)
        raise BadRequestError(
            f"it is not YAML{f' at line {mark.line + 1}' if mark else ''}"
        ) from None
    if contents is None:
        raise BadRequestError("it is empty, or has only comments. For no keys, write keys: []")
    return parse(_Contents, contents).keys


def _has_key(text: str, key: str) -> bool:
    return bool(re.search(rf"""(?<![^\s"':]){re.escape(key)}(?![^\s"',}}])""", text))
