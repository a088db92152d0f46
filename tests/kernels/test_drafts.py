import random

import pytest
import torch

from rollserve.engine.kernels import drafts, sequences

PAGE = 4


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def teach(drafter, tokens, scope):
    drafter.learn(ints(tokens), torch.tensor([0] * 8 + [scope] * (len(tokens) - 8)))


def guesses(drafter, contexts, scope, count):
    tokens = ints([[*each, *[0] * count] for each in contexts])
    drafter.propose(tokens, ints([8] * len(tokens)), torch.tensor([scope] * len(tokens)), count)
    return tokens[:, 8:].tolist()


def test_the_longest_known_suffix_gives_the_guess_and_only_in_its_own_scope(device):
    chance, drafter = random.Random(0), drafts.Drafter(device)
    words = [1, 2, 3, 2**20 - 1]
    learned = [chance.choices(words, k=size) for size in (150, 9, 70)]
    for tokens in learned:
        teach(drafter, tokens, 2**63 - 1)
    teach(drafter, chance.choices([*words, 9], k=200), 5)
    contexts = [learned[0][at : at + 8] for at in range(50)]
    contexts += [chance.choices([*words, 9], k=8) for _ in range(50)]
    for context, found in zip(contexts, guesses(drafter, contexts, 2**63 - 1, 7), strict=True):
        assert found == [drafts.reference(learned, context + found[:at]) for at in range(7)]
    assert guesses(drafter, contexts, 6, 1) == [[0]] * 100


def test_the_memory_does_not_depend_on_the_order_of_the_rows(device):
    rows, scopes = torch.randint(3, (40, 16)).int(), (torch.arange(16) >= 8).long().repeat(40, 1)
    one, other = drafts.Drafter(device), drafts.Drafter(device)
    one.learn(rows, scopes)
    other.learn(rows.flip(0), scopes)
    assert one.table.any()
    assert torch.equal(one.table, other.table)


@pytest.mark.parametrize("rows", [1, 70])
def test_steps_feed_each_other_through_bursts_limits_and_lost_rows(device, rows):
    chance, drafter = random.Random(rows), drafts.Drafter(device)
    texts = [chance.choices([1, 2], k=chance.randint(8, 20)) for _ in range(rows)]
    state = sequences.Sequences(
        ints([each[-8:] for each in texts]),
        ints([len(each) - 1 for each in texts]),
        torch.ones(rows, dtype=torch.int64),
    )
    for count in (0, 7, 1, 3):
        width, limits = 1 + count, [len(each) + chance.randrange(6) for each in texts]
        state.begin(3, count, ints(limits))
        table = torch.randint(99, (len(texts) * width, 20)).int()
        for _ in range(3):
            inputs = tuple(torch.zeros(len(table), dtype=torch.int64) for _ in range(4))
            state.draft(drafter)
            state.feed(table, PAGE, inputs)
            sampled = 1 + (torch.rand(len(table), 3) < 0.8).int()
            outcomes = state.accept(sampled).tolist()
            fed = torch.stack(inputs).view(4, -1, width).transpose(0, 1).tolist()
            for row, (text, (ids, positions, lengths, slots)) in enumerate(
                zip(texts, fed, strict=True)
            ):
                pages, last = table[row * width :][:width].tolist(), len(text) - 1
                room = limits[row] - last
                assert ids[0] == text[-1]
                assert positions == [min(last + at, limits[row] - 1) for at in range(width)]
                assert lengths == [each + 1 for each in positions]
                assert slots == [
                    pages[at][each // PAGE] * PAGE + each % PAGE if at < room else -1
                    for at, each in enumerate(positions)
                ]
                own = sampled[row * width :][:width, 0].tolist()
                gained, right = sequences.reference(ids[1:], own, room)
                assert outcomes[row][0] == len(gained)
                assert outcomes[row][1] == right or not count
                text += gained
        state.teach(drafter)
        kept = chance.sample(range(len(texts)), max(1, len(texts) - 2))
        state.keep(torch.tensor(kept))
        texts = [texts[row] for row in kept]
