import torch

ON_GPU = torch.cuda.is_available()
# The interpreter cannot multiply in bfloat16.
HALF = torch.bfloat16 if ON_GPU else torch.float16


def cases(anywhere, on_gpu):
    return anywhere + on_gpu * ON_GPU


def assert_near(found, wanted):
    """Row by row, so that one wrong row cannot hide among many."""
    errors = (found.float() - wanted).flatten(1).norm(dim=1) / wanted.flatten(1).norm(dim=1)
    assert errors.max() < 1.5 * torch.finfo(HALF).eps
