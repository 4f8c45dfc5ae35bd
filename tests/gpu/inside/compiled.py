"""Triton's compiler makes machine code of each launch for real GPUs, though none is here."""

import contextlib
import re
from collections import defaultdict
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvseal.state.device import Device
from kvseal.state.kernels import proof, triton_blocks, triton_checks

GPUS = {
    "A100": GPUTarget("cuda", 80, 32),
    "H100": GPUTarget("cuda", 90, 32),
    "B200": GPUTarget("cuda", 100, 32),
    "MI300": GPUTarget("hip", "gfx942", 64),
}
# A block of one layer, in bytes, and the order of its dimensions in a row.
BLOCKS = {
    "long runs": ((8, 64, 512), (0, 1, 2)),
    "a run for each head": ((64, 8, 512), (1, 0, 2)),
    "odd runs": ((4, 2, 13), (1, 0, 2)),
}
CPU = Device(torch.device("cpu"))


@contextlib.contextmanager
def compiling(gpu):
    """Each launch goes as far as its machine code. Gives what has been made of each kernel."""
    made, run = defaultdict(set), triton.JITFunction.run

    def compile_only(kernel, *args, **kwargs):
        made[kernel.__name__].add(run(kernel, *args, **kwargs | {"warmup": True}))

    driver = mock.Mock()
    driver.get_current_target.return_value, driver.get_current_device.return_value = GPUS[gpu], gpu
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield made


def one_each(made, count):
    """No kernel was compiled twice, so that the code which passes a proof is the code that runs."""
    assert [len(versions) for versions in made.values()] == [1] * count
    codes = [version.asm for [version] in made.values()]
    assert all({"cubin", "hsaco"} & code.keys() for code in codes)
    return codes


@pytest.mark.parametrize("gpu", GPUS)
def test_each_check_is_compiled_once_whatever_its_tables(gpu):
    with compiling(gpu) as made, mock.patch.object(proof, "_require"):
        for requests, blocks, columns in ((4, 64, 9), (1, 33, 16), (16, 17, 33)):
            with mock.patch.multiple(proof, REQUESTS=requests, BLOCKS=blocks):
                proof.prove_checks(triton_checks.Checks, CPU, columns=columns)
    one_each(made, 3)


@pytest.mark.parametrize(
    ("gpu", "block"), sorted({("H100", one) for one in BLOCKS} | {(g, "long runs") for g in GPUS})
)
def test_each_kernel_for_blocks_is_compiled_once_and_moves_16_bytes_where_it_can(gpu, block):
    shape, order = BLOCKS[block]
    views = [torch.empty(16, *shape, dtype=torch.uint8).permute(0, *(1 + axis for axis in order))]
    zeroer, copier = triton_blocks.Zeroer(views, CPU), triton_blocks.Copier(views, CPU)
    with compiling(gpu) as made:
        for blocks in ([1], [2, 0, 5], range(16)):
            zeroer.zero(blocks)
            zeroer.holds_data(blocks)
            copier.gather(blocks, rows := CPU.buffer(len(blocks), copier.block_bytes))
            copier.scatter(blocks, rows)
    for code in one_each(made, 4):
        if gpu == "H100":
            moves = set(re.findall(r"\b(?:ld|st)\.global\S*", code["ptx"]))
            assert any(".v4.b32" in one for one in moves) == (block != "odd runs")
            assert any(one.endswith("b8") for one in moves) == (block == "odd runs")
