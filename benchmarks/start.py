"""The time from the command to a ready server, with warm caches, beside stock `vllm serve`.

python -m benchmarks.start
"""

import tempfile
from contextlib import closing
from pathlib import Path

import cyclopts
import torch

from benchmarks import models
from benchmarks.figures import OURS, Figures, alternating
from benchmarks.servers import Ours, Stock


def main(
    *,
    rounds: int = 3,
    warm_up: bool = True,
    shape: str = "7b",
    tokenizer: str = models.TOKENIZER,
    logs: Path | None = None,
) -> None:
    """The model is in `logs`, so a later run with the same folder needs no warm-up."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, figures = logs or Path(temporary), Figures(models.device_name(), None)
        shape = shape if torch.cuda.is_available() else "small"
        models.save_model(folder / "model", shape, tokenizer)
        settings = {"model": folder / "model", "dtype": "bfloat16", "max_model_len": 4096}
        settings |= {"max_lora_rank": models.RANK, "max_loras": 8}
        engine = models.shared_engine_arguments(1)
        arms = [(Ours, OURS), (Stock, "vllm serve")]
        for server in [kind(name, folder, settings, engine) for kind, name in arms * warm_up]:
            with closing(server):
                server.wait_until_ready()
        for kind, name in alternating(arms, rounds):
            with closing(kind(name, folder, settings, engine)) as server:
                server.wait_until_ready()
                figures.note("until ready, s", name, server.start_seconds)
        figures.summarize()


if __name__ == "__main__":
    cyclopts.run(main)
