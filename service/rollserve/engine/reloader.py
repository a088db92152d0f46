"""Gives an idle engine another whole set of weights."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from vllm.config import VllmConfig
from vllm.v1.engine.async_llm import AsyncLLM

from rollserve.core.model import ModelRecord, Tensor
from rollserve.core.policies import DRAFT
from rollserve.errors import RollserveError, StartError
from rollserve.weights import full_weights
from rollserve.weights.tensors import TensorSpec, read_layout

_SLOWEST_BYTES_PER_SECOND = 20 * 2**20
_IDLE_POLL_SECONDS = 0.05
_PROBE_SCALE = 0.5
_TIED = "tie_word_embeddings"


def describe_weights(config: VllmConfig, files: list[Path]) -> dict[str, Tensor]:
    """What a push must hold: the tensors of the model's checkpoint, and of an Eagle3 draft's."""
    model = config.model_config
    quantized = getattr(model.hf_config, "quantization_config", None)
    if quantized or not files or files[0].suffix != ".safetensors":
        raise StartError(
            "full_weights needs a checkpoint in safetensors that is not quantized. To serve it "
            'quantized, set engine_args to {"quantization": "fp8"}.'
        )
    # A wrapper's own setting goes before that of its text model.
    tied = getattr(model.hf_config, _TIED, getattr(model.hf_text_config, _TIED, False))
    tensors = full_weights.describe(_specs(files), [model.get_vocab_size()], tied)
    if config.speculative_config is None or config.speculative_config.method != "eagle3":
        return tensors
    draft = config.speculative_config.draft_model_config
    sizes = [draft.hf_config.vocab_size, getattr(draft.hf_config, "draft_vocab_size", 0)]
    if not (folder := Path(draft.model)).is_dir():
        folder = Path(
            hub.snapshot_download(
                draft.model, revision=draft.revision, allow_patterns="*.safetensors"
            )
        )
    own = full_weights.describe(_specs(sorted(folder.glob("*.safetensors"))), sizes)
    return tensors | {DRAFT + name: tensor for name, tensor in own.items()}


def _specs(files: list[Path]) -> list[TensorSpec]:
    specs: list[TensorSpec] = []
    for path in files:
        with path.open("rb") as file:
            specs += read_layout(file).specs.values()
    return specs


class Reloader:
    def __init__(
        self, llm: AsyncLLM, record: ModelRecord, base: list[Path], patience: float
    ) -> None:
        self.busy = False
        self.broken = False
        """The engine may hold a mixture of weights, and must never generate again."""
        self._llm = llm
        self._record = record
        self._base = base
        self._patience = patience

    async def replace(self, file: Path | None) -> None:
        """Without a file, it goes back to the base model."""
        await self._replace([file] if file else self._base, 1.0)

    @asynccontextmanager
    async def probe(self) -> AsyncIterator[None]:
        """Logprobs would move even if some layers kept their weights, so each is measured."""
        measure = partial(self._llm.collective_rpc, "measure_layers")
        before = await measure()
        await self._replace(self._base, _PROBE_SCALE)
        during = await measure()
        yield
        await self.replace(None)
        for first, scaled, last in zip(before, during, await measure(), strict=True):
            for name, total in first.items():
                if last[name] != total or scaled[name] == total != 0:
                    raise StartError(
                        f"the self-check failed: vLLM does not reload {name}, so this model "
                        "cannot take full weights"
                    )

    async def _replace(self, files: list[Path], scale: float) -> None:
        self.busy, failure = True, "it took too long"
        arguments = list(map(str, files)), self._record.model_dump_json(), scale
        try:
            size = sum(file.stat().st_size for file in files)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._patience + size / _SLOWEST_BYTES_PER_SECOND):
                    await self._empty_cache()
                    if self._record.card.max_images:
                        await self._llm.reset_encoder_cache()
                    failures = await self._llm.collective_rpc("replace_weights", args=arguments)
                    failure = next(filter(None, failures), "")
        finally:
            self.busy, self.broken = False, self.broken or bool(failure)
        if failure:
            raise RollserveError(f"the engine could not replace its weights: {failure}")

    async def _empty_cache(self) -> None:
        """vLLM declines until the last request has given up its blocks."""
        connected = self._llm.vllm_config.kv_transfer_config is not None
        while not await self._llm.reset_prefix_cache(False, connected):  # noqa: ASYNC110
            await asyncio.sleep(_IDLE_POLL_SECONDS)
