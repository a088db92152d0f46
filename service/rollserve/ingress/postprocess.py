"""Gives finished samples their text and their message."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rollserve.core.jobs import Finish, ParseJob
from rollserve.core.pacing import breathe, offload
from rollserve.core.requests import Prompt
from rollserve.core.text import PROMPT_END_TOKENS, sample_text
from rollserve.errors import ReplicaLostError, RollserveError, UnavailableError
from rollserve.ingress.ingress import Ingress
from rollserve.ingress.progress import GroupProgress

_PARSE_TRIES = 3


async def postprocess(ingress: Ingress, group: GroupProgress, prompt: Prompt) -> None:
    await breathe()
    detokenize = group.sampling.detokenize
    wants_text = prompt.token_ids is None if detokenize is None else detokenize
    if group.error is not None or not (wants_text or prompt.parse):
        return
    try:
        messages = await _decode(ingress, group, prompt)
    except RollserveError as error:
        group.error = error
        return
    if prompt.parse is not None:
        for sample, message in zip(group.samples, messages, strict=True):
            sample.message = message


async def _decode(ingress: Ingress, group: GroupProgress, prompt: Prompt) -> Sequence[Any]:
    """Sets each sample's text, and gives its message."""
    settings, card, sampling = ingress.settings, ingress.registry.state.card, group.sampling
    # A rollout that was aborted while it waited for a replica must not wait for anything now.
    if card is None or not (tokens := sum(len(sample.columns) for sample in group.samples)):
        for sample in group.samples:
            sample.text = ""
        return [{"role": "assistant", "content": ""}] * group.n
    await ingress.tokenizer.load(card.identity)
    decode = ingress.tokenizer.decoder(sampling.skip_special_tokens)
    end = group.prompt.token_ids[-PROMPT_END_TOKENS:].tolist()
    ended = [(each.columns.token_ids, each.finish or Finish("abort")) for each in group.samples]

    def read() -> list[str]:
        return [sample_text(decode, end, ids.tolist(), finish, sampling) for ids, finish in ended]

    texts = await offload(tokens, read)
    for sample, text in zip(group.samples, texts, strict=True):
        sample.text = text
    if (start := prompt.turn_start) is not None:
        given = group.prompt.token_ids
        end = given[:start][-PROMPT_END_TOKENS:].tolist()
        ended = [(given[start:] + ids, finish) for ids, finish in ended]
        texts = await offload(tokens + group.n * len(given), read)
    tools = prompt.tools if prompt.parse == "all" and settings.tool_call_parser else None
    if prompt.parse is None or not (tools or settings.reasoning_parser):
        return [{"role": "assistant", "content": text} for text in texts]
    job = ParseJob(end, ended, sampling, tools, prompt.chat_template_kwargs)
    for _ in range(_PARSE_TRIES):
        with suppress(ReplicaLostError):
            return await ingress.fleet.parse(job)
    raise UnavailableError("no replica could parse the samples")
