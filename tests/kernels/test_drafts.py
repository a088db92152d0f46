import random

import torch

from rollserve.engine.kernels import drafts


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def teach(drafter, tokens, scope):
    drafter.learn(ints(tokens), torch.tensor([0] * 8 + [scope] * (len(tokens) - 8)))


def in_slots(contexts, scope):
    """As vLLM keeps them: in any order, and with stale tokens past their ends."""
    texts = ints([[*each, *[1] * 40][:40] for each in reversed(contexts)])
    lengths, slots = ints([len(each) for each in reversed(contexts)]), torch.arange(len(contexts))
    return texts, lengths, slots.flip(0), torch.tensor([scope] * len(contexts))


def guesses(drafter, contexts, scope, count):
    return drafter.propose(*in_slots(contexts, scope), count).tolist()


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


def test_only_the_ends_of_samples_are_learned_and_a_short_one_has_a_context(device):
    drafter, long, short = drafts.Drafter(device), list(range(10, 40)), [50, 51, 52]
    drafter.learn_ends(*in_slots([long, short], 7), 5)
    contexts = [long[:24], long[:25], long[:29], long, short[:1], short[:2], short]
    assert guesses(drafter, contexts, 7, 1) == [[0], [35], [39], [0], [51], [52], [0]]
