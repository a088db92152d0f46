"""One sample's sampling into vLLM's parameters, and vLLM's outputs into chunks."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm import SamplingParams
from vllm.logprobs import FlatLogprobs
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from rollserve.core.columns import Columns
from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import Chunk, Finish, GroupJob, SampleJob
from rollserve.core.requests import Sampling
from rollserve.core.seeds import derive_seed
from rollserve.engine import compat
from rollserve.errors import BadRequestError, ReplicaLostError, RollserveError

CHUNK_TOKENS_ARGUMENT = "rollserve_chunk_tokens"
SEED_ARGUMENT = "rollserve_seed"
SCOPE_ARGUMENT = "rollserve_scope"
SCORE_ARGUMENT = "rollserve_score"
EXTRAS_ARGUMENT = "rollserve_extras"
EXTRAS = ("return_sampling_mask", "return_untruncated_logprobs", "return_routed_experts")

# Stop strings are found outside the engine core, and what it generated past one is wasted.
_CHUNK_TOKENS_WITH_STOP_STRINGS = 8


def scores_apart(job: GroupJob) -> bool:
    """vLLM wants room for a token, so the last one to score goes beside the prompt."""
    return job.sampling.only_scores and len(job.prompt) > 1


def model_input(job: GroupJob, sample: SampleJob) -> ModelInput:
    if scores_apart(job):
        return replace(job.prompt, token_ids=job.prompt.token_ids[:-1])
    return job.prompt.followed_by(sample.generated)


def sampling_params(
    job: GroupJob,
    sample: SampleJob,
    max_model_len: int,
    kernels: Sequence[str],
    grammar: dict[str, Any] | None,
) -> SamplingParams:
    sampling = job.sampling
    max_tokens = min(job.max_tokens, max_model_len - len(job.prompt)) - len(sample.generated)
    extra: dict[str, Any] = (
        {CHUNK_TOKENS_ARGUMENT: _CHUNK_TOKENS_WITH_STOP_STRINGS} if sampling.stop else {}
    )
    if scores_apart(job):
        extra[SCORE_ARGUMENT] = sampling.temperature or 1.0, job.prompt.token_ids[-1]
    if job.terms.live:
        extra[CHUNK_TOKENS_ARGUMENT] = 1
    if "drafts" in kernels and _needs_no_host(sampling):
        extra[SCOPE_ARGUMENT] = derive_seed(job.terms.cache_salt) or 1
    if our_sampler := "sampler" in kernels:
        extra[SEED_ARGUMENT] = secrets.randbits(63) if sample.seed is None else sample.seed
    return compat.sampling_params(
        max_tokens=1 if sampling.only_scores else max_tokens,
        min_tokens=max(0, min(max_tokens, sampling.min_tokens - len(sample.generated))),
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        seed=None if our_sampler else _stock_seed(sample),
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
        prompt_logprobs=sampling.prompt_logprobs if sample.score_prompt else None,
        detokenize=False,
        flat_logprobs=True,
        output_kind=RequestOutputKind.DELTA,
        extra_args=extra,
    )


def _needs_no_host(sampling: Sampling) -> bool:
    """Whether the sampler's kernel is all that lies between one step and the next."""
    extras = any(getattr(sampling, name) for name in EXTRAS)
    edits = sampling.min_tokens or sampling.logit_bias or sampling.allowed_token_ids
    return sampling.can_continue and sampling.repetition_penalty == 1 and not (extras or edits)


def _stock_seed(sample: SampleJob) -> int | None:
    if sample.seed is None:
        # The CPU sampler ignores every seed in a batch unless all of its requests have one.
        return secrets.randbits(63) if current_platform.is_cpu() else None
    # vLLM starts a seed's noise from its beginning, which a continued sample has used already.
    return derive_seed(sample.seed, sample.generated.tolist()) if sample.generated else sample.seed


def read_chunk(output: Any, job: GroupJob, sample: SampleJob) -> Chunk:
    (completion,) = output.outputs
    if completion.finish_reason == "abort":
        raise ReplicaLostError("the engine dropped a sample")
    if completion.finish_reason == "error" and job.sampling.structured_outputs:
        raise BadRequestError("the grammar is too complex to be enforced in full")
    if completion.finish_reason not in (None, "stop", "length"):
        raise RollserveError(f"the engine ended a sample with {completion.finish_reason!r}")
    columns = _read_columns(completion.token_ids, completion.logprobs, job.sampling.logprobs)
    chunk = Chunk(sample.index, columns, cached_tokens=output.num_cached_tokens or 0)
    if reason := completion.finish_reason:
        chunk.ending = Finish(reason, columns.token_ids[-1] if reason == "stop" else None)
    if job.sampling.only_scores:
        chunk.columns, chunk.ending = Columns(), Finish("length")
    if output.prompt_logprobs:
        ids, count = job.prompt.token_ids, job.sampling.prompt_logprobs or 0
        chunk.prompt_scores = Columns.of(
            token_ids=ids[:1],
            logprobs=[math.nan],
            top_ids=[0] * count,
            top_logprobs=[-math.inf] * count,
        )
        chunk.prompt_scores.extend(_read_columns(ids[1:], output.prompt_logprobs, count, first=1))
    return chunk


def _read_columns(ids: Sequence[int], flat: FlatLogprobs, count: int, first: int = 0) -> Columns:
    """Each position lists its own token, and then the likeliest."""
    logprobs = [flat.logprobs[start] for start in flat.start_indices[first:]]
    if len(logprobs) != len(ids):
        raise RollserveError(f"the engine gave {len(logprobs)} logprobs for {len(ids)} tokens")
    if not math.isfinite(sum(logprobs)):
        raise BadRequestError(
            "the model's logits overflowed or are NaN; check the weights and dtype"
        )
    columns = Columns.of(token_ids=ids, logprobs=logprobs)
    for end in flat.end_indices[first:] if count else []:
        # When vLLM merges outputs, it drops the second mention of a token that is among the
        # likeliest. Either way the last `count` entries are the likeliest, in some order.
        entries = zip(
            flat.logprobs[end - count : end], flat.token_ids[end - count : end], strict=True
        )
        ranked = sorted((-logprob, token) for logprob, token in entries)
        columns.top_ids.fromlist([token for _, token in ranked])
        columns.top_logprobs.fromlist([-cost for cost, _ in ranked])
    return columns
