from unittest import mock

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.offloader import UVAOffloader

from rollserve.engine.kernels import few_tokens, lora
from rollserve.engine.runner import lora as layers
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
# The fourth has too many tokens for our own product, and the fifth for one that includes A.
LAYERS_AS_A_WHOLE = cases(
    [
        (1, 16, 40, [24]),
        (19, 48, 2120, [100, 8, 70]),
        (40, 16, 200, [72, 72]),
        (130, 16, 40, [40, 40]),
        (260, 256, 40, [24]),
    ],
    [(tokens, 32, *layer) for tokens in (3, 64, 250, 2100) for layer in LAYERS]
    + [(128, rank, *LAYERS[0]) for rank in (16, 64, 320)]
    + [(32, 32, 2560, [2048, 2048, 4096, 4096]), (24, 32, 2560, [10240, 10240])],
)


def adapters(rank, inputs, sizes):
    """No token has slot 1."""
    a = (torch.randn(4, len(sizes) * rank, inputs) / inputs**0.5).to(HALF)
    b = (torch.randn(4, sum(sizes), rank) / rank**0.5).to(HALF)
    a[1], b[1] = torch.nan, torch.nan
    return a, b


def mixtures(tokens):
    for choices in ([2], [-1, 0, 2, 3], [-1]):
        yield torch.tensor(choices, dtype=torch.int32)[torch.randint(len(choices), (tokens,))]


def gated(y, sizes):
    if len(sizes) == 2:
        gate, up = y.chunk(2, 1)
        yield lora.SILU, F.silu(gate) * up
        yield lora.GELU, F.gelu(gate, approximate="tanh") * up


@pytest.mark.parametrize(("tokens", "rank", "inputs", "sizes"), SHAPES)
def test_each_token_gets_its_own_adapter(device, tokens, rank, inputs, sizes):
    a, b = adapters(rank, inputs, sizes)
    x, base = torch.randn(tokens, inputs).to(HALF), torch.randn(tokens, sum(sizes)).to(HALF)
    tickets = lora.make_tickets(device)
    for slots in mixtures(tokens):
        wanted = base + lora.reference(x, a, b, slots, sizes)
        low = lora.shrink(x, a, slots, tickets)
        assert torch.equal(low, lora.shrink(x, a, slots, tickets))
        given = lora.expand(y := base.clone(), low, b, slots, sizes)
        assert torch.equal(given, y)
        assert_near(y, wanted)
        assert torch.equal(y[slots < 0], base[slots < 0])
        for gate, opened in gated(wanted, sizes):
            assert_near(lora.expand(base, low, b, slots, sizes, gate), opened)


@pytest.mark.parametrize(("tokens", "rank", "inputs", "sizes"), LAYERS_AS_A_WHOLE)
def test_a_whole_layer_is_right_whichever_kernel_has_its_product(
    device, tokens, rank, inputs, sizes
):
    a, b = adapters(rank, inputs, sizes)
    weight = (torch.randn(sum(sizes), inputs) / inputs**0.5).to(HALF)
    x, bias = torch.randn(tokens, inputs).to(HALF), torch.randn(sum(sizes)).to(HALF)
    assert few_tokens.covers(x, sum(sizes)) == (tokens <= 128)
    joined, tickets = torch.cat([weight, *a]), lora.make_tickets(device)
    for slots, own_bias in zip(mixtures(tokens), [None, bias, bias], strict=True):
        wanted = x.float() @ weight.float().T + lora.reference(x, a, b, slots, sizes)
        wanted += 0 if own_bias is None else bias
        operands = [a, b, slots, tickets, (slots >= 0).any().cpu()]
        for gate, opened in [(lora.NO_GATE, wanted), *gated(wanted, sizes)]:
            assert_near(layers._linear(x, joined, own_bias, operands, sizes, gate), opened)


def test_what_the_copy_engine_cannot_read_is_left_to_cublas(device):
    x = torch.zeros(2, 64, dtype=HALF)
    assert few_tokens.covers(x, 64)
    assert not few_tokens.covers(x[:1, 4:36], 64)
    assert not few_tokens.covers(x[:, :12].clone(), 64)


def test_only_a_plain_matrix_that_stays_on_the_gpu_is_joined_with_a(monkeypatch):
    def moves(kind=UnquantizedLinearMethod, ndim=2):
        weight = mock.Mock(ndim=ndim, is_cuda=True)
        return layers._may_move_weights(mock.Mock(quant_method=object.__new__(kind), weight=weight))

    assert [moves(), moves(ndim=3), moves(kind=object)] == [True, False, False]
    monkeypatch.setattr("vllm.model_executor.offloader.base._instance", UVAOffloader(2**20))
    assert not moves()
