"""A grammar is enforced in full, or refused.

Left to choose, vLLM checks each grammar for one back end and runs it on the first that it ever
used. So there is one, llguidance, which refuses a keyword that it cannot enforce. If it hits a
limit in mid-sample it just ends the sample, so each finished one is matched again here.
"""

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from llguidance import StructTag
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output.request import get_structured_output_key

from rollserve.core.pacing import offload
from rollserve.core.requests import StructuredOutputs
from rollserve.core.schema import parse_json
from rollserve.engine.patches.grammars import Backend
from rollserve.errors import BadRequestError, quote

BACKEND = "guidance"

_KEPT = 64
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "prefixItems", "items", "additionalProperties")


@dataclass(frozen=True)
class Grammar:
    fields: dict[str, Any]
    """Those of vLLM's `StructuredOutputsParams`."""
    matcher: Any = None
    eos: int | None = None
    covers_reasoning: bool = False

    async def check(self, prompt: Sequence[int], tokens: Sequence[int], reasoner: Any) -> None:
        """A stop of the caller's own may cut a sample anywhere, as its length may."""
        if tokens[-1] == self.eos and not await offload(
            len(tokens), self._matches, prompt, tokens[:-1], reasoner
        ):
            raise BadRequestError("the grammar is too complex to be enforced in full")

    def _matches(self, prompt: Sequence[int], tokens: Sequence[int], reasoner: Any) -> bool:
        seen, rest = list(prompt), iter(tokens)
        if reasoner and not self.covers_reasoning and not reasoner.is_reasoning_end(seen):
            for token in rest:
                seen.append(token)
                if reasoner.is_reasoning_end_streaming(seen, [token]):
                    break
            else:
                return True
        matcher = self.matcher.deep_copy()
        return bool(matcher.consume_tokens(list(rest)) and matcher.is_accepting())


class Grammars:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._compiling = lru_cache(_KEPT)(
            lambda text: asyncio.ensure_future(asyncio.to_thread(self._compile, json.loads(text)))
        )

    async def compile(self, given: StructuredOutputs) -> Grammar:
        text = given.model_dump_json(by_alias=True, exclude_none=True)
        found = await asyncio.shield(self._compiling(text))
        if isinstance(found, str):
            raise BadRequestError(f"the grammar cannot be enforced: {found}")
        return found

    @cached_property
    def _backend(self) -> Any:
        return Backend(self._config, self._tokenizer, self._config.model_config.get_vocab_size())

    def _compile(self, fields: dict[str, Any]) -> Grammar | str:
        ours = self._config.structured_outputs_config.backend == BACKEND
        try:
            for name in fields.keys() & {"json", "structural_tag"}:
                if isinstance(value := fields[name], str):
                    value = parse_json(value, name)
                if name == "structural_tag" and ours:
                    fields = {"grammar": _tags(value, self._backend.special)}
                else:
                    fields[name] = json.dumps(_closed(value) if name == "json" else value)
            if not ours:
                return Grammar(fields)
            key = get_structured_output_key(StructuredOutputsParams(**fields))
            matcher = self._backend.compile_grammar(*key).ll_matcher
            probe = matcher.deep_copy()
            probe.compute_bitmask()
            problems = [probe.get_error(), *matcher.get_grammar_warnings()]
        except Exception as error:  # In the engine's core, the same would end the engine.
            problems = [str(error) or type(error).__name__]
        if problem := next(filter(None, problems), None):
            return quote(problem)
        covers_reasoning = self._config.structured_outputs_config.enable_in_reasoning
        return Grammar(fields, matcher, self._backend.ll_tokenizer.eos_token, covers_reasoning)


def _tags(given: Any, special: set[bytes]) -> str:
    """As a Lark grammar. vLLM's own lets any JSON stand for each schema."""
    match given:
        case {"structures": [_, *_] as structures, "triggers": list(triggers)}:
            tags: list[Any] = []
        case _:
            raise BadRequestError("a structural_tag needs the lists structures and triggers")
    for each in structures:
        if (trigger := next(filter(each["begin"].startswith, triggers), None)) is None:
            raise BadRequestError(f"no trigger starts {each['begin']!r}")
        schema = _closed(each.get("schema", {}))
        tags.append(
            StructTag(trigger=trigger, begin=each["begin"], grammar=schema, end=each["end"])
        )
    has_special = any(each.trigger.encode() in special for each in tags)
    return str(StructTag.to_grammar(tags, assume_special=has_special))


def _closed(schema: Any) -> Any:
    """Forbids the keys and items that a schema does not list, as vLLM does by default.

    Where schemas are combined, that could change what they mean together, so there it is not done.
    """
    nodes = list(_subschemas(schema))
    for node in nodes:
        combined = node.keys() & {"anyOf", "$ref"} and node.keys() & {*_SCHEMA_MAPS[:2], "required"}
        if combined or node.keys() & {"allOf", "oneOf"}:
            return schema
    for node in nodes:
        if isinstance(listed := node.get("properties"), dict) and listed:
            fits = {*node.get("required", [])} <= listed.keys()
            if fits and node.get("minProperties", 0) <= len(listed):
                node.setdefault("additionalProperties", False)
        if isinstance(listed := node.get("prefixItems"), list):
            node.setdefault("items", node.get("minItems", 0) > len(listed))
    return schema


def _subschemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
        maps = (node[key] for key in _SCHEMA_MAPS if isinstance(node.get(key), dict))
        node = [*map(node.get, _SCHEMA_LISTS), *(list(each.values()) for each in maps)]
    for child in node if isinstance(node, list) else []:
        yield from _subschemas(child)
