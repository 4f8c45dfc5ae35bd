"""Triton's kernels against their forms in torch, and what a rank does if one of them is wrong."""

import itertools
import logging
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from kvseal.doctor.ordering import sleep_kernel
from kvseal.state import device
from kvseal.state.kernels import choice, proof, torch_blocks, triton_blocks, triton_checks
from kvseal.state.kernels.torch_checks import BlockTable, unpack
from kvseal.state.owners import Owners
from kvseal.state.plan import BlockChanges
from tests.gpu.simulated import SimulatedGpu

BLOCKS, CHOSEN = 7, [5, 1, 2]


@pytest.fixture
def gpu():
    if torch.cuda.is_available():
        yield device.at(torch.device("cuda"))
    else:
        with (made := SimulatedGpu(triton=True)).installed():
            yield made


def laid_out(order, content):
    def views(raw):
        sizes = {"L": 3, "B": BLOCKS, "H": 2, "N": 4, "C": content}
        shape = torch.Size(sizes[axis] for axis in order)
        return list(raw[: shape.numel()].view(shape).permute(*map(order.index, "LBHNC")))

    return views


def unlike(raw):
    """A layer that takes two tiles, a narrow one, and one with padding, at an odd address."""
    parts = raw[3:].split([BLOCKS * 9000, BLOCKS * 5, len(raw) - 3 - BLOCKS * 9005])
    padded = parts[2][: BLOCKS * 640].view(BLOCKS, 10, 64)[:, :9, :48]
    return [parts[0].view(BLOCKS, -1), parts[1].view(BLOCKS, -1), padded]


POOLS = {"unlike layers": unlike} | {
    f"{order} of {content}": laid_out(order, content)
    for order, content in itertools.product(["LBHNC", "LBNHC", "LHBNC", "BLNHC"], [32, 13])
}


def memory(gpu):
    chance = torch.Generator().manual_seed(0)
    return torch.randint(1, 256, (70_000,), dtype=torch.uint8, generator=chance).to(gpu.place)


@pytest.mark.parametrize("pool", POOLS)
def test_blocks_are_zeroed_and_copied_as_in_torch_and_no_other_byte_changes(gpu, pool):
    results = []
    for form in (torch_blocks, triton_blocks):
        views = POOLS[pool](raw := memory(gpu))
        zeroer, copier = form.Zeroer(views, gpu), form.Copier(views, gpu)
        copier.gather(CHOSEN, rows := gpu.buffer(len(CHOSEN), copier.block_bytes))
        zeroer.zero(CHOSEN)
        copier.scatter([0, 6, 2], rows)
        results.append([raw, rows, zeroer.holds_data([0, 1, 2, 5])])
    assert all(map(torch.equal, *results))
    assert results[1][2].tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(("seed", "columns"), [(1, 7), (2, 40), (3, 2048), (4, 4100)])
def test_tables_are_checked_as_in_torch(gpu, seed, columns):
    proof.prove_checks(triton_checks.Checks, gpu, seed, columns)


def test_scrubs_that_queue_up_each_zero_their_own_blocks(gpu):
    stall = sleep_kernel if torch.cuda.is_available() else gpu.stall
    zeroer = triton_blocks.Zeroer(unlike(memory(gpu)), gpu)
    zeroer.zero([0])  # which compiles it
    with stall():
        zeroer.zero([1])
        zeroer.zero([2])
    assert zeroer.holds_data([1, 2, 3]).tolist() == [0, 0, 1]


def test_a_block_outside_the_pool_never_reaches_a_kernel(gpu):
    zeroer = triton_blocks.Zeroer(unlike(memory(gpu)), gpu)
    for block in (-1, BLOCKS):
        with pytest.raises(IndexError, match="outside the pool"):
            zeroer.zero([1, block])


def choose(gpu, job):
    if job == "checks":
        return choice.checks([Owners(BLOCKS)], gpu)
    made = getattr(choice, job)(POOLS["LBNHC of 32"](raw := memory(gpu)), gpu)
    assert torch.equal(raw, memory(gpu)), "the proof has changed the pool"
    return made


@pytest.mark.parametrize("job", ["zeroer", "copier", "checks"])
def test_a_rank_takes_the_kernels_that_pass_their_proof(gpu, job):
    assert "triton" in type(choose(gpu, job)).__module__


class Faulty:
    """A kernel that leaves its last program out, or whose compiler fails."""

    def __init__(self, kernel, fault):
        self._kernel, self._fault = kernel, fault

    def __getitem__(self, grid):
        if self._fault == "does not compile":
            raise triton.TritonError("ptxas was not found")
        return self._kernel[(grid[0] - 1, *grid[1:])]


@pytest.mark.parametrize(
    ("job", "name", "fault"),
    [
        ("zeroer", "zero_blocks", "does not compile"),
        *(("zeroer", name, "stops short") for name in ("zero_blocks", "find_data")),
        *(("copier", name, "stops short") for name in ("gather_blocks", "scatter_blocks")),
        *(("checks", n, "stops short") for n in ("assign", "confine_blocks", "confine_slots")),
    ],
)
def test_a_rank_falls_back_to_torch_if_a_kernel_is_wrong(gpu, caplog, job, name, fault):
    module = triton_checks if job == "checks" else triton_blocks
    with mock.patch.object(module, name, Faulty(getattr(module, name), fault)):
        assert "torch" in type(choose(gpu, job)).__module__
    [(_, level, message)] = caplog.record_tuples
    assert level == logging.WARNING
    assert ("ptxas" if fault == "does not compile" else "another result") in message


@triton.jit
def zero_too_much(
    pieces, tiles, blocks, UNIT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):
    nth, memory, _, inside = triton_blocks._locate(pieces, tiles, blocks, UNIT, HEIGHT, WIDTH)
    tl.store(memory, 0, mask=inside)
    tl.store(memory - WIDTH, 0, mask=inside & (nth == 0))


def test_a_kernel_that_also_zeroes_the_next_block_fails_its_proof(gpu):
    with mock.patch.object(triton_blocks, "zero_blocks", zero_too_much):
        assert "torch" in type(choose(gpu, "zeroer")).__module__


def test_a_kernel_that_leaves_the_device_unusable_stops_the_start(gpu):
    lost = mock.patch.object(gpu, "synchronize", side_effect=RuntimeError("illegal memory access"))
    with lost, pytest.raises(RuntimeError, match="illegal memory access"):
        choose(gpu, "checks")


def test_a_table_of_an_unusual_type_is_left_to_torch_with_one_warning(gpu, caplog):
    owners, facts = Owners(BLOCKS), np.array([[0, 1, 0, 2]])
    checks, table = triton_checks.Checks([owners], gpu), gpu.upload([[3, 4]])
    owners.follow(BlockChanges(grants={3: 1}), 1)
    [[answer]] = checks.prepare_blocks([BlockTable(table, 2)], facts).launch()().tolist()
    assert (unpack(answer), table.tolist()) == ((1, 4), [[3, 0]])
    checks.prepare_blocks([BlockTable(table, 2)], facts)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
