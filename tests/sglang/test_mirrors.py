"""The host's copies of tensors of slots."""

import torch

from kvseal.engines.sglang import mirrors


def mirrored(*slots):
    """Its mirror differs from it, which shows what was read and what was followed."""
    mirrors.put(made := torch.tensor(slots) + 100, slots)
    return made


def test_each_view_has_its_part_of_a_mirror():
    slots = mirrored(4, 5, 8, 9)
    assert (mirrors.known(slots[2:], size=2), mirrors.known(slots[1])) == ([4], [5])
    assert mirrors.known(slots.view(2, 2)[:, 0]) == [4, 8]


def test_what_is_not_known_is_read_once():
    mirrors.put((slots := torch.tensor([4, 5, 8]))[:2], [4, 5])
    assert mirrors.known(slots, size=2) is None
    assert mirrors.pages_of(slots, size=2) == mirrors.known(slots, size=2) == [2, 4]


def test_copies_have_mirrors_only_while_they_are_followed():
    slots = mirrored(1, 2)
    assert mirrors.known(slots.clone()) is None
    with mirrors.Following():
        both = torch.cat([slots[1:].clone(), slots.to(torch.int32)])
        mixed = torch.cat([slots, torch.cat(tensors=[slots])])
        rows = slots.new_full((2, 1), -1)
        rows[:, :1] = slots.reshape(2, 1)
    assert list(map(mirrors.known, (both, mixed, rows))) == [[2, 1, 2], None, [1, 2]]


def test_a_change_that_cannot_be_followed_leaves_no_stale_mirror():
    one, other = mirrored(1, 2), mirrored(1, 2)
    with mirrors.Following():
        one[0], other[torch.tensor([0])] = torch.tensor(9), one[1]
    assert (mirrors.known(one[1:]), mirrors.known(one), mirrors.known(other)) == ([2], None, None)
