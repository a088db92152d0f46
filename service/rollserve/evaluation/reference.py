"""Holds a live service's logprobs against transformers and PEFT, run here in float32."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM

from rollserve.client.weights import is_whole_model
from rollserve.core.results import Group
from rollserve.core.schema import Output
from rollserve.errors import BadRequestError


class Gap(Output):
    mean: float
    largest: float


class Gaps(Output):
    tokens: int
    reference: Gap
    without_adapter: Gap | None = None
    """What a service that ignored the adapter would show."""


class Reference:
    def __init__(
        self, folder: Path, base: str, revision: str | None, trust_remote_code: bool
    ) -> None:
        self._whole = is_whole_model(folder)
        name, revision = (str(folder), None) if self._whole else (base, revision)
        try:
            model = AutoModelForCausalLM.from_pretrained(
                name, revision=revision, dtype=torch.float32, trust_remote_code=trust_remote_code
            )
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise BadRequestError(
                f"transformers cannot load {name} here; see --model. It says: {reason}"
            ) from None
        try:
            self._model = model if self._whole else peft.PeftModel.from_pretrained(model, folder)
        except (OSError, RuntimeError, ValueError) as error:
            reason = " ".join(str(error).splitlines()[:2])
            raise BadRequestError(f"PEFT cannot put {folder} on {name}: {reason}") from None
        self._model.eval()

    def compare(self, groups: list[Group]) -> Gaps:
        gaps = self._gaps(groups)
        found = Gaps(tokens=len(gaps), reference=_summary(gaps))
        if not self._whole:
            with self._model.disable_adapter():
                found.without_adapter = _summary(self._gaps(groups))
        return found

    @torch.no_grad()
    def _gaps(self, groups: Iterable[Group]) -> Any:
        gaps = []
        for group in groups:
            for sample in group.samples:
                ids, drawn = group.prompt_token_ids + sample.token_ids, len(sample.token_ids)
                logits = self._model(torch.tensor([ids])).logits[0, -drawn - 1 : -1]
                own = logits.log_softmax(-1)[range(drawn), sample.token_ids]
                gaps.append((own - torch.tensor(sample.logprobs)).abs())
        return torch.cat(gaps)


def _summary(gaps: Any) -> Gap:
    return Gap(mean=gaps.mean().item(), largest=gaps.max().item())
