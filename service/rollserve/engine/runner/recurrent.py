"""Spares a hybrid's steps the two launches that copy recurrent state between KV blocks.

Each has thousands of programs, even when nothing is to be copied. Without a draft model, state
moves only when a sample enters another block, and the host knows when that is.
"""

from typing import Any


def skip_idle_copies(model_state: Any, block: int) -> None:
    def move_if_needed(batch: Any, *rest: Any) -> None:
        last = batch.num_computed_tokens_np - 1
        if (last // block != (last + batch.num_scheduled_tokens) // block).any():
            type(model_state).preprocess_state(model_state, batch, *rest)

    model_state.preprocess_state = move_if_needed
    model_state.postprocess_state = lambda *_: None  # It only takes failed drafts back.
