"""Triton's compiler makes machine code of each kernel for real GPUs, though none is here."""

import re

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvseal.state.kernels import triton_blocks, triton_checks
from kvseal.state.kernels.pieces import pieces_of

GPUS = {
    "A100": GPUTarget("cuda", 80, 32),
    "H100": GPUTarget("cuda", 90, 32),
    "B200": GPUTarget("cuda", 100, 32),
    "MI300": GPUTarget("hip", "gfx942", 64),
}
TYPES = dict.fromkeys(["pieces", "blocks", "flags", "owners", "changes", "work"], "*i64")
TYPES |= {"rows": "*u8"}
# A block of one layer, in bytes, and the order of its dimensions in a row.
BLOCKS = {
    "long runs": ((8, 64, 512), (0, 1, 2)),
    "a run for each head": ((64, 8, 512), (1, 0, 2)),
    "odd runs": ((4, 2, 13), (1, 0, 2)),
}


def compiled(kernel, gpu, warps=4, **constants):
    types = {n: "constexpr" if n in constants else TYPES.get(n, "i32") for n in kernel.arg_names}
    aligned = {(at,): [["tt.divisibility", 16]] for at, n in enumerate(types) if n == "rows"}
    source = ASTSource(kernel, types, constants, aligned)
    return triton.compile(source, target=GPUS[gpu], options={"num_warps": warps}).asm


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", ["assign", "confine_blocks", "confine_slots"])
def test_a_check_compiles(name, gpu):
    assert {"cubin", "hsaco"} & compiled(
        getattr(triton_checks, name), gpu, triton_checks.WARPS
    ).keys()


@pytest.mark.parametrize(
    ("gpu", "block"), sorted({("H100", one) for one in BLOCKS} | {(g, "long runs") for g in GPUS})
)
@pytest.mark.parametrize("name", ["zero_blocks", "find_data", "gather_blocks", "scatter_blocks"])
def test_a_kernel_for_blocks_compiles_and_moves_16_bytes_at_once_where_it_can(name, gpu, block):
    shape, order = BLOCKS[block]
    view = torch.empty(2, *shape, dtype=torch.uint8).permute(0, *(1 + axis for axis in order))
    _, unit, width, height = pieces_of([view])
    made = compiled(getattr(triton_blocks, name), gpu, UNIT=unit, HEIGHT=height, WIDTH=width)
    assert {"cubin", "hsaco"} & made.keys()
    if gpu == "H100":
        moves = set(re.findall(r"\b(?:ld|st)\.global\S*", made["ptx"]))
        assert any(".v4.b32" in one for one in moves) == (block != "odd runs")
        assert any(one.endswith("b8") for one in moves) == (block == "odd runs")
