"""Gives finished samples their text and their message."""

from contextlib import suppress

from rollserve.core.jobs import ParseJob
from rollserve.core.model import ModelCard
from rollserve.core.requests import Prompt, Sampling
from rollserve.core.results import Group
from rollserve.errors import ReplicaLostError, UnavailableError
from rollserve.ingress.rollout import Fleet
from rollserve.ingress.tokenizer import Tokenizer
from rollserve.settings import Settings

_PROMPT_END_TOKENS = 8
_PARSE_TRIES = 3


class Postprocessor:
    def __init__(self, settings: Settings, tokenizer: Tokenizer, fleet: Fleet) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._fleet = fleet

    async def add(self, group: Group, prompt: Prompt, sampling: Sampling, card: ModelCard) -> None:
        wants_text = (
            prompt.token_ids is None if sampling.detokenize is None else sampling.detokenize
        )
        if wants_text or prompt.parse:
            await self._tokenizer.add_text(group, sampling, card)
        if prompt.parse is None:
            return
        messages = [{"role": "assistant", "content": sample.text} for sample in group.samples]
        tools = prompt.tools if prompt.parse == "all" and self._settings.tool_call_parser else None
        # A rollout that was aborted while it waited for a replica must not wait for one now.
        drawn = any(sample.token_ids for sample in group.samples)
        if drawn and (tools or self._settings.reasoning_parser):
            end = group.prompt_token_ids[-_PROMPT_END_TOKENS:]
            job = ParseJob(end, group.samples, sampling, tools, prompt.chat_template_kwargs)
            messages = await self._parse(job)
        for sample, message in zip(group.samples, messages, strict=True):
            sample.message = message

    async def _parse(self, job: ParseJob) -> list[dict[str, str | None]]:
        for _ in range(_PARSE_TRIES):
            with suppress(ReplicaLostError):
                return await self._fleet.parse(job)
        raise UnavailableError("no replica could parse the samples")
