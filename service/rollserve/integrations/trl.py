"""Sampling for TRL's `GRPOTrainer`: pass it `rollout_func=rollout_func`."""

import itertools
from functools import cached_property
from typing import Any, Unpack, cast

from accelerate.utils import broadcast_object_list

from rollserve.client.rollout import RolloutOptions
from rollserve.client.synchronous import Client
from rollserve.core.results import ErrorInfo
from rollserve.core.seeds import derive_seed
from rollserve.errors import BadRequestError, RollserveError, UnavailableError

__all__ = ["RolloutFunc", "rollout_func"]


class RolloutFunc:
    """Pushes the trainer's model whenever it has stepped, and samples from just that version.

    Sampling follows the trainer's config, and `options` are laid over it. Without a client, it
    makes one from ROLLSERVE_URL and ROLLSERVE_ADMIN_KEY.
    """

    def __init__(self, client: Client | None = None, **options: Unpack[RolloutOptions]) -> None:
        self._given = client
        self._options: dict[str, Any] = dict(options)
        self._policy = self._options.pop("policy", None) or "trl"
        self._pushed: tuple[Any, int, int] | None = None
        """The trainer's state, its step, and the version."""
        self._calls = itertools.count()

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        if trainer.use_vllm:
            raise BadRequestError("set use_vllm=False, or TRL also syncs a vLLM of its own")
        options = self._sampling(trainer) | {"policy": f"{self._policy}@{self._push(trainer)}"}
        token_ids, images, _ = trainer._tokenize_prompts(prompts)
        rows = zip(token_ids, images or [None] * len(prompts), strict=True)
        # Prompts come already repeated, and a group may go on in the next rank.
        asked = [
            {"token_ids": ids, "images": own, "n": len([*same])}
            for (ids, own), same in itertools.groupby(rows)
        ]
        samples = []
        for group in self._client.rollout(asked, **cast(RolloutOptions, options)):
            if group.error is not None:
                raise group.error.exception()
            samples += group.samples
        for sample in samples:
            if not sample.token_ids:
                raise UnavailableError(f"a sample got no token: {sample.stop_reason}")
        return {
            "prompt_ids": token_ids,
            "completion_ids": [sample.token_ids for sample in samples],
            "logprobs": [sample.logprobs for sample in samples],
        }

    @cached_property
    def _client(self) -> Client:
        return self._given or Client()

    def _sampling(self, trainer: Any) -> dict[str, Any]:
        names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
        options = {name: getattr(trainer, name) for name in names}
        options |= {"max_tokens": trainer.max_completion_length}
        options |= {"stop_token_ids": trainer.eos_token_ids, **self._options}
        if (seed := options.get("seed")) is not None:
            place = trainer.state.global_step, trainer.accelerator.process_index
            options["seed"] = derive_seed(seed, *place, next(self._calls))
        return options

    def _push(self, trainer: Any) -> int:
        state, accelerator = trainer.state, trainer.accelerator
        if self._pushed and self._pushed[0] is state and self._pushed[1] == state.global_step:
            return self._pushed[2]
        model, config = accelerator.unwrap_model(trainer.model), None
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:  # All ranks gather it.
            config = getattr(model, "active_peft_config", None)
            model = accelerator.get_state_dict(trainer.model_wrapped)
        outcome: list[Any] = [None]
        if accelerator.is_main_process:
            try:
                metadata = {"step": state.global_step}
                outcome = [self._client.push(self._policy, model, config, metadata=metadata)]
            except RollserveError as error:
                outcome = [ErrorInfo.of(error)]
        (version,) = broadcast_object_list(outcome)
        if isinstance(version, ErrorInfo):
            raise version.exception()
        self._pushed = state, state.global_step, version
        return int(version)


rollout_func = RolloutFunc()
