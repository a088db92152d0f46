"""Sampling for TRL's `GRPOTrainer`: pass it `rollout_func=rollout_func`.

TRL gives a `rollout_func` no tools, no sampling masks and no importance correction. So at its first
call ours takes the place of the trainer's own generation, where TRL has all three.
"""

import itertools
import sys
import uuid
from functools import cached_property, partial
from typing import Any, Unpack, cast

from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback

from rollserve.client.rollout import RolloutOptions
from rollserve.client.synchronous import Client
from rollserve.core.results import ErrorInfo, Sample
from rollserve.core.seeds import derive_seed
from rollserve.errors import BadRequestError, RollserveError, UnavailableError

__all__ = ["RolloutFunc", "rollout_func"]

_TRIES = 3
# transformers' names in `generation_kwargs`. vLLM's are ours.
_OUR_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "eos_token_id": "stop_token_ids",
}


class RolloutFunc:
    """Pushes the trainer's model whenever it has stepped, and samples from just that version.

    Sampling follows the trainer's config, and `options` are laid over it. Without a client, it
    makes one from ROLLSERVE_URL and ROLLSERVE_ADMIN_KEY. Without a policy, each run has its own.
    `check_base` is that of `Client.push`.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        check_base: bool = True,
        **options: Unpack[RolloutOptions],
    ) -> None:
        self._given = client
        self._check_base = check_base
        self._options: dict[str, Any] = dict(options)

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        callbacks = trainer.callback_handler.callbacks
        if (run := next((each for each in callbacks if isinstance(each, _Run)), None)) is None:
            run = _Run(trainer, self._client, self._options, self._check_base)
            if trainer.rollout_func is self:  # A function around this one must still be called.
                trainer.rollout_func = None
        run.takes_masks = False
        prompt_ids, images = trainer._tokenize_prompts(prompts)
        completion_ids, logprobs, _ = run.generate(prompt_ids, images)
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": logprobs}

    @cached_property
    def _client(self) -> Client:
        return self._given or Client()


class _Run(TrainerCallback):
    def __init__(
        self, trainer: Any, client: Client, options: dict[str, Any], check_base: bool
    ) -> None:
        if trainer.use_vllm:
            raise BadRequestError("set use_vllm=False, or TRL also syncs a vLLM of its own")
        if trainer._tp_size > 1:
            raise BadRequestError("rollout_func does not work with a tensor-parallel trainer")
        self.takes_masks = False
        """TRL takes none for a batch that began in a `rollout_func`."""
        self._trainer, self._client, self._options = trainer, client, options
        self._publish = partial(client.push, check_base=check_base)
        self._pushed: tuple[Any, int, str] | None = None
        """The trainer's state, its step, and the version as `policy@number`."""
        self._calls = itertools.count()
        self._stock_loss, trainer._compute_loss = trainer._compute_loss, self._compute_loss
        trainer._generate_single_turn = self.generate
        trainer.add_callback(self)

    def generate(
        self, prompt_ids: list[Any], images: Any, num_generations: int = 1
    ) -> tuple[Any, ...]:
        """Each sample's ids, logprobs and masks, as `_generate_single_turn` gives them."""
        state, options = self._trainer.state, self._sampling()
        if not (self._pushed and self._pushed[0] is state and self._pushed[1] == state.global_step):
            self._push()
        assert self._pushed is not None
        rows = zip(prompt_ids, images or [None] * len(prompt_ids), strict=True)
        # Prompts come already repeated, and a group may go on in the next rank.
        asked = [
            {"token_ids": ids, "images": own, "n": len([*same])}
            for (ids, own), same in itertools.groupby(rows)
        ]
        samples = self._sample(asked, options | {"policy": self._pushed[2]})
        masks = [each.sampling_mask for each in samples]
        return (
            [each.token_ids for each in samples],
            [each.untruncated_logprobs or each.logprobs for each in samples],
            masks if options.get("return_sampling_mask") else None,
        )

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._push()

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        """With this set, TRL corrects for the gap between sampler and trainer, and logs it."""
        self._trainer.use_vllm = self.takes_masks = True
        try:
            return self._stock_loss(model, inputs)
        finally:
            self._trainer.use_vllm = False

    def _sample(self, asked: list[dict[str, Any]], options: dict[str, Any]) -> list[Sample]:
        """A group with an aborted sample is drawn again, since half an answer has no reward."""
        done: dict[int, list[Sample]] = {}
        for _ in range(_TRIES):
            left = [place for place in range(len(asked)) if place not in done]
            again = [asked[place] | {"seed_index": place} for place in left]
            groups = self._client.rollout(again, **cast(RolloutOptions, options))
            for place, group in zip(left, groups, strict=True):
                if group.error is not None:
                    raise group.error.exception()
                if all(each.finish_reason != "abort" for each in group.samples):
                    done[place] = group.samples
            if len(done) == len(asked):
                return [sample for place in sorted(done) for sample in done[place]]
        raise UnavailableError(f"samples were aborted {_TRIES} times, by a pause or a deadline")

    def _sampling(self) -> dict[str, Any]:
        trainer, names = self._trainer, ("temperature", "top_p", "top_k", "min_p")
        options = {name: getattr(trainer, name) for name in (*names, "repetition_penalty")}
        options["max_tokens"] = trainer.max_completion_length
        for name, value in (trainer.args.generation_kwargs or {}).items():
            is_one_id = name == "eos_token_id" and isinstance(value, int)
            options[_OUR_NAMES.get(name, name)] = [value] if is_one_id else value
        if options.pop("do_sample", True) is False:
            options["temperature"] = 0
        options |= self._options
        if not options.get("ignore_eos"):  # A stop id would end the sample all the same.
            options.setdefault("stop_token_ids", trainer.eos_token_ids)
        truncates = options["top_p"] < 1 or (options["top_k"] or 0) > 0 or options["min_p"]
        if truncates and trainer.vllm_importance_sampling_correction:
            asked = "return_sampling_mask" if self.takes_masks else "return_untruncated_logprobs"
            options[asked] = True
        if (seed := options.get("seed")) is not None:
            place = trainer.state.global_step, trainer.accelerator.process_index
            options["seed"] = derive_seed(seed, *place, next(self._calls))
        return options

    def _push(self) -> None:
        trainer = self._trainer
        model, config = trainer.accelerator.unwrap_model(trainer.model), None
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:  # All ranks gather it.
            config = getattr(model, "active_peft_config", None)
            model = trainer.accelerator.get_state_dict(trainer.model_wrapped)
        outcome: list[Any] = [None]
        if trainer.accelerator.is_main_process:
            policy, metadata = self._policy(), {"step": trainer.state.global_step}
            try:
                outcome = [f"{policy}@{self._publish(policy, model, config, metadata=metadata)}"]
            except RollserveError as error:
                outcome = [ErrorInfo.of(error)]
        (pushed,) = broadcast_object_list(outcome)
        if isinstance(pushed, ErrorInfo):
            raise pushed.exception()
        self._pushed = trainer.state, trainer.state.global_step, pushed

    def _policy(self) -> str:
        """A made name goes into the trainer's checkpoints, so a resumed run has the same."""
        if given := self._options.get("policy"):
            return str(given)
        kept = self._trainer.state.stateful_callbacks
        if "rollserve" not in kept:
            earlier = self._pushed and self._pushed[2].partition("@")[0]
            kept["rollserve"] = {"policy": earlier or f"trl-{uuid.uuid4().hex[:8]}"}
            print(f"rollserve: this run's policy is {kept['rollserve']['policy']}", file=sys.stderr)
        return str(kept["rollserve"]["policy"])


rollout_func = RolloutFunc()
