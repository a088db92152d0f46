"""One sample's sampling into vLLM's parameters."""

import secrets
from dataclasses import replace
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import GroupJob, SampleJob
from rollserve.core.seeds import derive_seed
from rollserve.core.status import EngineBuild
from rollserve.engine.messages import CHUNK_TOKENS, KEY, Ask

# Stop strings are found outside the engine core, and what it generated past one is wasted.
_CHUNK_TOKENS_WITH_STOP_STRINGS = 8


def model_input(job: GroupJob, sample: SampleJob) -> ModelInput:
    if _scores_last_apart(job):
        return replace(job.prompt, token_ids=job.prompt.token_ids[:-1])
    return job.prompt.followed_by(sample.generated)


def engine_prompt(given: ModelInput, cache_salt: str | None) -> dict[str, Any]:
    """With a type, vLLM does not render it."""
    prompt = {"type": "token", "prompt_token_ids": given.token_ids.tolist()}
    return prompt if cache_salt is None else prompt | {"cache_salt": cache_salt}


def sampling_params(
    job: GroupJob,
    sample: SampleJob,
    max_model_len: int,
    build: EngineBuild,
    grammar: dict[str, Any] | None,
) -> SamplingParams:
    sampling, ask = job.sampling, _ask(job, sample, build)
    max_tokens = min(job.max_tokens, max_model_len - len(job.prompt)) - len(sample.generated)
    return SamplingParams(
        max_tokens=1 if sampling.only_scores else max_tokens,
        min_tokens=max(0, min(max_tokens, sampling.min_tokens - len(sample.generated))),
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        seed=secrets.randbits(63) if sample.seed is None else sample.seed,
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=sampling.ignore_eos,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=sampling.logit_bias or None,
        allowed_token_ids=sampling.allowed_token_ids and sampling.allowed_token_ids.tolist(),
        structured_outputs=grammar and StructuredOutputsParams(**grammar),
        thinking_token_budget=sampling.thinking_token_budget,
        logprobs=sampling.logprobs,
        skip_reading_prefix_cache=ask.scores is not None,
        detokenize=False,
        skip_clone=True,
        output_kind=RequestOutputKind.DELTA,
        extra_args={KEY: list(ask)},
    )


def _ask(job: GroupJob, sample: SampleJob, build: EngineBuild) -> Ask:
    sampling = job.sampling
    chunk_tokens = _CHUNK_TOKENS_WITH_STOP_STRINGS if sampling.stop else CHUNK_TOKENS
    draws = not sampling.only_scores
    bursts = build.multi_step and draws and not sampling.structured_outputs
    drafts = bursts and "drafts" in build.kernels
    return Ask(
        chunk_tokens=1 if job.terms.live else chunk_tokens,
        bursts=bursts,
        scope=(derive_seed(job.terms.cache_salt) or 1) if drafts else 0,
        masks=draws and sampling.return_sampling_mask,
        untruncated=draws and sampling.return_untruncated_logprobs,
        experts=draws and sampling.return_routed_experts,
        scores=sampling.prompt_logprobs if sample.score_prompt else None,
        score_temperature=1.0 if draws else sampling.temperature or 1.0,
        score_last=job.prompt.token_ids[-1] if _scores_last_apart(job) else None,
        forced=sample.forced,
    )


def _scores_last_apart(job: GroupJob) -> bool:
    return job.sampling.only_scores and len(job.prompt) > 1
