"""The actor that verl's agent loops call, once for each sample. It sends them on in groups.

Every call is answered once: with its sample, as aborted, or with an error.
"""

import asyncio
import json
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

import numpy as np
from verl.workers.rollout.replica import TokenOutput

from rollserve.client.rollout import build_batch
from rollserve.core import limits
from rollserve.core.requests import Sampling
from rollserve.core.results import Group, Sample
from rollserve.core.schema import parse
from rollserve.errors import BadRequestError, ConflictError
from rollserve.integrations.verl.run import Run

# A batch goes once no call has come for the first of these, or after the second.
_QUIET_SECONDS, _GATHER_SECONDS = 0.01, 0.2

_Answer = asyncio.Future[tuple[Sample, int]]
"""With verl's step."""


class Server:
    def __init__(self, run: Run, config: Any) -> None:
        self._run = run
        self._config = config
        self._client = run.connect()
        self._unsent: list[tuple[dict[str, Any], _Answer]] = []
        self._sending: dict[str, asyncio.Task[None]] = {}
        self._open = asyncio.Event()
        self._open.set()
        self._rejects = False
        self._step = 0

    async def generate(
        self,
        request_id: str,
        prompt_ids: Sequence[int],
        sampling_params: dict[str, Any],
        **media: Any,
    ) -> TokenOutput:
        prompt = self._prompt(list(prompt_ids), sampling_params, media)
        while not self._open.is_set():
            if self._rejects:
                return _output(Sample(finish_reason="abort"), self._step, False)
            await self._open.wait()
        if not self._unsent:
            batch_id = uuid.uuid4().hex
            self._sending[batch_id] = asyncio.create_task(self._send(batch_id))
        self._unsent.append((prompt, answer := asyncio.get_running_loop().create_future()))
        sample, step = await answer
        return _output(sample, step, bool(sampling_params.get("logprobs")))

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Running samples return what they have. New calls wait for `resume_generation`."""
        self._open.clear()
        self._rejects = reject_request
        while self._sending:
            await asyncio.gather(*map(self._client.abort, list(self._sending)))
            if self._sending:
                await asyncio.wait(self._sending.values(), timeout=_GATHER_SECONDS)

    async def resume_generation(self) -> None:
        self._open.set()

    async def sleep(self, **_: Any) -> None:
        """The service shares no GPU with the trainer, and no cache between versions."""

    wake_up = clear_kv_cache = release_kv_cache = resume_kv_cache = sleep
    start_profile = stop_profile = sleep

    def _prompt(
        self, ids: list[int], given: dict[str, Any], media: dict[str, Any]
    ) -> dict[str, Any]:
        images = media.pop("image_data", None) or []
        for name in (name for name, value in media.items() if value):
            raise BadRequestError(f"rollserve does not take {name}")
        config, sampling = self._config, given | {"logprobs": 0}
        room = min(config.response_length, config.prompt_length + config.response_length - len(ids))
        room = sampling.pop("max_new_tokens", max(1, room))
        defaults = {"max_tokens": room, "ignore_eos": config.ignore_eos}
        defaults["return_routed_experts"] = config.enable_rollout_routing_replay
        parse(Sampling, defaults | sampling)  # In a batch, a bad value would fail the others too.
        return {"token_ids": ids, "images": list(images), "sampling": defaults | sampling}

    async def _send(self, batch_id: str) -> None:
        answers: list[_Answer] = []
        try:
            for _ in range(round(_GATHER_SECONDS / _QUIET_SECONDS)):
                before = len(self._unsent)
                await asyncio.sleep(_QUIET_SECONDS)
                if len(self._unsent) == before:
                    break
            calls, self._unsent = self._unsent, []
            answers = [answer for _, answer in calls]
            await self._roll_out(batch_id, _groups(calls))
        except Exception as error:
            _fail(answers, error)
        finally:
            del self._sending[batch_id]

    async def _roll_out(
        self, batch_id: str, groups: list[tuple[dict[str, Any], list[_Answer]]]
    ) -> None:
        prompts = [prompt | {"n": len(answers)} for prompt, answers in groups]
        batch = build_batch(prompts, {"policy": self._run.policy, "request_id": batch_id})
        steps: dict[int, int] = {}
        async with aclosing(self._client._events(batch)) as events:
            async for event in events:
                known = event.start.metadata if event.start else event.metadata or {}
                for version, metadata in known.items():
                    if metadata.get("run") != self._run.name:
                        raise ConflictError(
                            f"{self._run.policy}@{version} is not this run's; give each run its "
                            "own rollout.custom.policy"
                        )
                    steps[int(version)] = self._step = metadata["global_steps"]
                if event.group is not None:
                    self._answer(event.group, groups[event.group.index][1], steps)

    def _answer(self, group: Group, answers: list[_Answer], steps: dict[int, int]) -> None:
        if group.error is not None:
            _fail(answers, group.error.exception())
        for answer, sample in zip(answers, group.samples, strict=False):
            if not answer.done():
                step = steps[sample.versions[0].version] if sample.versions else self._step
                answer.set_result((sample, step))


def _groups(
    calls: list[tuple[dict[str, Any], _Answer]],
) -> list[tuple[dict[str, Any], list[_Answer]]]:
    alike = defaultdict(list)
    for prompt, answer in calls:
        pixels = tuple((each.size, each.convert("RGB").tobytes()) for each in prompt["images"])
        key = tuple(prompt["token_ids"]), pixels, json.dumps(prompt["sampling"])
        alike[key].append((prompt, answer))
    size = limits.SAMPLES_PER_PROMPT
    return [
        (same[0][0], [answer for _, answer in same[start : start + size]])
        for same in alike.values()
        for start in range(0, len(same), size)
    ]


def _fail(answers: list[_Answer], error: Exception) -> None:
    for answer in answers:
        if not answer.done():
            answer.set_exception(error)


def _output(sample: Sample, step: int, with_logprobs: bool) -> TokenOutput:
    return TokenOutput(
        token_ids=sample.token_ids,
        log_probs=sample.logprobs if with_logprobs else None,
        routed_experts=np.array(sample.routed_experts, np.int32) if sample.routed_experts else None,
        stop_reason="aborted" if sample.finish_reason == "abort" else "completed",
        extra_fields={"global_steps": step},
    )
