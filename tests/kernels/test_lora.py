import pytest
import torch
import torch.nn.functional as F  # noqa: N812

from rollserve.engine.kernels import lora
from tests.support.kernels import HALF, assert_near, cases

# A 7B model's layers, whole and as the shards of tensor parallelism 2 and 8.
LAYERS = [
    layer
    for ranks in (1, 2, 8)
    for heads, kv, mlp in [(3584 // ranks, max(128, 512 // ranks), 18944 // ranks)]
    for layer in [(3584, [heads, kv, kv]), (heads, [3584]), (3584, [mlp, mlp]), (mlp, [3584])]
]
SHAPES = cases(
    [
        (1, 16, 40, [24]),
        (19, 48, 1300, [100, 8, 70]),
        (70, 32, 600, [72, 72]),
        (5, 16, 64, [64, 65, 130, 1]),
    ],
    [(tokens, 32, *layer) for tokens in (16, 250, 2100) for layer in LAYERS]
    + [(300, rank, *LAYERS[0]) for rank in (16, 64, 320)]
    + [(250, 32, 2560, [2048, 2048, 4096, 4096]), (250, 32, 2560, [32, 32])],
)


@pytest.mark.parametrize(("tokens", "rank", "inputs", "sizes"), SHAPES)
def test_each_token_gets_its_own_adapter(device, tokens, rank, inputs, sizes):
    a = (torch.randn(4, len(sizes) * rank, inputs) / inputs**0.5).to(HALF)
    b = (torch.randn(4, sum(sizes), rank) / rank**0.5).to(HALF)
    a[1], b[1] = torch.nan, torch.nan
    x, base = torch.randn(tokens, inputs).to(HALF), torch.randn(tokens, sum(sizes)).to(HALF)
    tickets = lora.make_tickets(device)
    for choices in ([2], [-1, 0, 2, 3], [-1]):
        slots = torch.tensor(choices, dtype=torch.int32)[torch.randint(len(choices), (tokens,))]
        wanted = base + lora.reference(x, a, b, slots, sizes)
        low = lora.shrink(x, a, slots, tickets)
        assert torch.equal(low, lora.shrink(x, a, slots, tickets))
        lora.expand(y := base.clone(), low, b, slots, sizes)
        assert_near(y, wanted)
        assert torch.equal(y[slots < 0], base[slots < 0])
        if len(sizes) == 2:
            gate, up = wanted.chunk(2, 1)
            for gelu, opened in enumerate([F.silu(gate), F.gelu(gate, approximate="tanh")]):
                assert_near(lora.expand_gated(base, low, b, slots, bool(gelu)), opened * up)
