import pytest
import torch

from rollserve.engine.kernels import sampling
from rollserve.engine.kernels.truncation import find_cuts, list_kept, reference
from tests.support.kernels import ON_GPU, cases

VOCAB = 152_064 if ON_GPU else 9000
# Temperature, min_p, top_k and top_p.
SETTINGS = [
    (1, 0, 0, 1),
    (0.7, 0, 0, 0.9),
    (1.3, 0, 12, 1),
    (1, 0.05, 0, 1),
    (2, 0.01, 40, 0.8),
    (0, 0, 0, 1),
    (1, 0, 1, 1),
    (0.01, 0, 0, 1e-6),
    (100, 0, 2**31, 0.5),
]


def run(logits, settings, first_seed=0, position=5, likeliest=0, sample=sampling.sample):
    seeds = torch.arange(len(logits)) + first_seed + 2**62
    settings = torch.tensor(settings, dtype=torch.float32).expand(len(logits), 4).contiguous()
    truncates = bool((settings[:, 1:] != torch.tensor([0, 0, 1])).any())
    positions = torch.full((len(logits),), position, dtype=torch.int32)
    if sample is sampling.sample:
        truncates = find_cuts(logits, settings) if truncates else None
    ids, logprobs = sample(logits, settings, seeds, positions, truncates, likeliest)
    return ids.long(), logprobs


def tied(*shape):
    return (3 * torch.randn(shape)).round()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", ["smooth", "tied", "negative", "masked"])
def test_logprobs_and_the_likeliest_are_the_references(dtype, kind):
    shape = len(SETTINGS), VOCAB + 3
    logits = tied(*shape) if kind == "tied" else 4 * torch.randn(shape) - 40 * (kind == "negative")
    if kind == "masked":
        logits[:, 3:-6] = -torch.inf
    logits = logits.to(dtype)[:, :VOCAB]
    ids, logprobs = run(logits, SETTINGS, likeliest=20 if ON_GPU else 8)
    wanted = reference(logits, torch.tensor(SETTINGS)).gather(1, ids).float()
    torch.testing.assert_close(logprobs, wanted, atol=1e-4, rtol=1e-5)
    assert logprobs[:, 0].isfinite().all()
    assert torch.equal(
        ids[:, 1:], logits.argsort(descending=True, stable=True)[:, : ids.shape[1] - 1]
    )
    assert ids[5, 0] == ids[5, 1]


def assert_follows(logits, setting, draws, bins=20):
    """A chi-squared test, over runs of the tokens in order of their chance."""
    rows = min(draws, 4000)
    many = logits.expand(rows, -1)
    ids = torch.cat([run(many, setting, seed)[0][:, 0] for seed in range(0, draws, rows)])
    chances = reference(logits[None], torch.tensor([setting]))[0].exp()
    assert chances[ids].min() > 0
    ordered, order = chances.sort(stable=True)
    # The unlikely half has bins of its own, however little its chance.
    rest = ordered[:-1].cumsum(0) / ordered[:-1].sum()
    places = torch.cat([(rest * (bins - 1e-6)).long(), torch.tensor([bins])])
    bin_of = torch.empty_like(order).scatter(0, order, places)
    wanted = bin_of.bincount(chances) * draws
    gaps = (bin_of[ids].bincount(minlength=bins + 1) - wanted)[wanted > 0] ** 2 / wanted[wanted > 0]
    half = torch.tensor([len(gaps) - 1, gaps.sum()]) / 2
    assert torch.special.gammaincc(*half) > 1e-4


@pytest.mark.parametrize("setting", cases(SETTINGS[:1], SETTINGS[1:5]))
@pytest.mark.parametrize("ties", cases([True], [False]))
def test_draws_follow_the_reference(setting, ties):
    logits = (tied(VOCAB) if ties else 3 * torch.randn(VOCAB)).bfloat16()
    assert_follows(logits, setting, *((200_000, 50) if ON_GPU else (300, 8)))


@pytest.mark.parametrize("gap", [18, 20][: 2 * ON_GPU] or [9])
def test_unlikely_tokens_come_as_often_as_they_should(gap):
    logits = torch.zeros(VOCAB)
    logits[5000] = gap
    assert_follows(logits.bfloat16(), SETTINGS[0], *((2_000_000, 37) if ON_GPU else (200, 4)))


def test_noise_goes_by_seed_and_position_and_not_by_the_batch():
    logits = torch.randn(VOCAB).expand(6, -1)
    ids, _ = run(logits, [SETTINGS[1]] * 2 + [SETTINGS[0]] * 4)
    assert torch.equal(ids[2:], run(logits[2:], SETTINGS[0], first_seed=2)[0])
    assert (
        len({*ids[2:, 0].tolist(), *run(logits, SETTINGS[0], position=6)[0][:, 0].tolist()}) == 10
    )


@pytest.mark.parametrize("setting", [SETTINGS[0], SETTINGS[4], SETTINGS[5]])
def test_logits_that_overflowed_show_in_the_logprob(setting):
    logits = torch.randn(4, VOCAB)
    logits[0, 7], logits[1, 7], logits[2], logits[3] = torch.nan, torch.inf, torch.nan, -torch.inf
    ids, logprobs = run(logits.half(), setting, likeliest=2)
    assert not logprobs[:, 0].isfinite().any()
    assert 0 <= ids.min() <= ids.max() < VOCAB


@pytest.mark.parametrize("vocab", [300, VOCAB])
@pytest.mark.parametrize("settings", [SETTINGS, SETTINGS[0]], ids=["truncated", "whole"])
def test_a_seed_gives_the_same_tokens_with_the_kernel_and_without(vocab, settings):
    logits = torch.randn(len(SETTINGS), vocab)
    for position in (0, 70_000):
        given = logits, settings, position, position, 3
        ids, logprobs = run(*given, sample=sampling.reference)
        torch.testing.assert_close(run(*given), (ids, logprobs), atol=1e-4, rtol=1e-5)


def test_the_reference_keeps_what_vllm_keeps():
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    settings = torch.tensor([(1, 0, k, p) for k in (1, 7, 500, VOCAB) for p in (0.1, 0.9, 1)])
    logits = 4 * torch.randn(len(settings), VOCAB, dtype=torch.float64)
    theirs = apply_top_k_top_p_pytorch(
        logits.clone(), settings[:, 2].int(), settings[:, 3].double()
    )
    assert torch.equal(reference(logits, settings).isfinite(), theirs.isfinite())


@pytest.mark.parametrize("dtype", cases([torch.bfloat16], [torch.float32]))
def test_the_kernel_keeps_what_vllm_keeps(dtype):
    """Of tokens that tie, vLLM keeps all or any. So for it, the lower id is a little likelier."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    settings = torch.tensor([(1, 0, k, p) for k in (1, 7, 500, VOCAB) for p in (0.1, 0.9)])
    logits = (4 * torch.randn(len(settings), VOCAB)).to(dtype)
    cuts, kept = find_cuts(logits, settings), reference(logits, settings).isfinite()
    rows = torch.arange(len(settings)).flip(0)
    for row, ids, size in zip(rows, *list_kept(logits, cuts, rows, 100), strict=True):
        assert size == kept[row].sum()
        assert ids[:size].tolist() == kept[row].nonzero()[:100, 0].tolist()
    top_k, top_p = settings.T[2:]
    untied = logits.double() - 1e-13 * torch.arange(VOCAB, dtype=torch.float64)
    theirs = apply_top_k_top_p_pytorch(untied, top_k.int(), top_p.double())
    assert torch.equal(kept, theirs.isfinite())
