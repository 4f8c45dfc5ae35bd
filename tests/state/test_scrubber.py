"""Zeroing whole blocks, and nothing else, in each way that an engine lays its pool out."""

import itertools

import pytest
import torch

from kvseal.core.errors import ConfigError
from kvseal.state.scrubber import Scrubber
from tests.state.rig import LAYOUTS

BLOCKS, CHOSEN = 7, [5, 1, 2]


def filled(*shape, dtype=torch.float32, device="cpu"):
    """Every bit is set, which is NaN in each of the float types."""
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.full(size, 0xFF, dtype=torch.uint8, device=device).view(dtype)


def assert_zeroes_just_the_chosen(scrubber, layers):
    scrubber.zero(CHOSEN)
    for layer, block in itertools.product(layers, range(BLOCKS)):
        content = layer.unflatten(0, (BLOCKS, -1))[block].contiguous().view(torch.uint8)
        assert content.unique().tolist() == [0 if block in CHOSEN else 0xFF]
    flags = scrubber.holds_data(list(range(BLOCKS))).tolist()
    assert flags == [block not in CHOSEN for block in range(BLOCKS)]
    scrubber.zero_all()
    assert not any(layer.contiguous().view(torch.uint8).any() for layer in layers)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_covered_in_any_type_and_with_split_blocks(layout, place):
    kinds = [(torch.bfloat16, 16), (torch.float8_e4m3fn, 13)]
    for split, (dtype, content) in itertools.product([1, 2], kinds):
        sizes = {"L": 3, "B": BLOCKS * split, "H": 2, "N": 4, "C": content}
        raw = filled(*(sizes[axis] for axis in layout), dtype=dtype, device=place)
        layers = list(raw.permute([layout.index(axis) for axis in "LBHNC"]))
        assert_zeroes_just_the_chosen(Scrubber(layers, BLOCKS), layers)


def test_mla_latents_an_indexers_cache_and_a_draft_layer_are_covered(place):
    layers = [filled(BLOCKS, 4, 576, dtype=torch.bfloat16, device=place) for _ in range(2)]
    layers.append(filled(BLOCKS, 4, 132, dtype=torch.uint8, device=place))
    layers.append(filled(2, BLOCKS, 4, 8, device=place).transpose(0, 1))
    assert_zeroes_just_the_chosen(Scrubber(layers, BLOCKS), layers)


def test_layers_that_overlay_each_other_are_covered_with_their_padding(place):
    page = filled(BLOCKS, 40, device=place)
    full, sliding = page[:, :32].view(BLOCKS, 4, 8), page[:, :16].view(torch.bfloat16)
    assert_zeroes_just_the_chosen(Scrubber([full, sliding], BLOCKS), [page])


def test_one_byte_in_the_last_layer_fails_the_audit(place):
    layers = [torch.zeros(BLOCKS, 8, device=place) for _ in range(3)]
    layers[-1][4, -1] = -0.0
    assert Scrubber(layers, BLOCKS).holds_data([3, 4]).tolist() == [0, 1]


def test_a_tensor_that_only_shares_a_pools_memory_is_not_covered():
    whole = torch.zeros(3, BLOCKS, 8)
    scrubber = Scrubber([whole[1]], BLOCKS)
    inside = [whole[1], whole[1, :, 4:], whole[1].view(torch.uint8)[:, :3]]
    shifted = whole.view(-1)[BLOCKS * 8 + 4 :][: BLOCKS * 8].view(BLOCKS, 8)
    outside = [whole[0], whole[2], whole[1].clone(), shifted, whole[1].view(2, BLOCKS, 4)[0]]
    assert all(map(scrubber.covers, inside))
    assert not any(map(scrubber.covers, outside))


PAGE = filled(BLOCKS, 8)


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ([filled(BLOCKS + 1, 8)], "the KV layout"),
        ([filled(BLOCKS)], "the KV layout"),
        ([PAGE, PAGE.view(-1)[: BLOCKS * 4].view(BLOCKS, 4)], "blocks overlap"),
        ([PAGE[:, 4:]], "ends inside a block"),
    ],
)
def test_a_pool_that_cannot_be_zeroed_block_by_block_is_refused(layers, reason):
    with pytest.raises(ConfigError, match=reason):
        Scrubber(layers, BLOCKS)
