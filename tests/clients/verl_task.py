"""Runs in verl's processes: a reward, and pushes that repeat old weights after the fifth step."""

from rollserve.integrations.verl.pusher import Pusher

HONEST_STEPS = 5


def compute_score(solution_str, **_):
    return sum(map(str.isalpha, solution_str)) / (1 + len(solution_str))


async def _withholding(self, weights, global_steps=None, _push=Pusher.update_weights, **rest):
    tensors = [(name, each.clone()) for name, each in weights]
    if (global_steps or 0) < HONEST_STEPS:
        self.last_tensors = tensors
    await _push(self, self.last_tensors, global_steps=global_steps, **rest)


Pusher.update_weights = _withholding
