"""Each kernel against its reference: on a GPU if there is one, and else in Triton's interpreter.

Triton chooses when it is imported, so this suite needs a process of its own.
"""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def device():
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu") as chosen:
        yield chosen
