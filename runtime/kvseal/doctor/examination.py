"""All of the doctor's checks of one device, in order."""

import importlib.metadata
import time
from collections.abc import Iterator, Sequence

import torch

from kvseal.core.errors import KvsealError
from kvseal.doctor import ordering, pools, tables
from kvseal.doctor.ordering import Stall
from kvseal.doctor.result import Figure, Result, judge
from kvseal.state.device import Device, at
from kvseal.state.kernels import choice
from kvseal.state.owners import Owners

MOST_OF_A_CORE = 0.2


def devices(names: Sequence[str] | None) -> Iterator[Device]:
    """Each is torch's current one while it is examined, as a rank's is."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if not (names or gpus):
        raise KvsealError(
            f"torch {torch.__version__} sees no GPU; give the container one, or pass --device cpu"
        )
    wanted = ["cuda:0" if name == "cuda" else name for name in names or gpus]
    if unknown := [name for name in wanted if name not in (*gpus, "cpu")]:
        raise KvsealError(
            f"there is no device {unknown[0]}; torch sees {', '.join([*gpus, 'cpu'])}"
        )
    for place in map(torch.device, wanted):
        with torch.cuda.device(place if place.type == "cuda" else -1):
            yield at(place)


def examine(
    device: Device, pool_bytes: int, stall: Stall = ordering.sleep_kernel
) -> Iterator[str | Result]:
    """Headings, and under each its results."""
    yield _description(device)
    yield f"\nTables of {tables.SEQUENCES} sequences of {tables.TOKENS:,} tokens"
    if device.runs_triton:
        yield judge("the kernels agree with torch", choice.proven_checks, [Owners(1)], device)
    yield judge("vLLM's, of blocks", tables.of_blocks, device)
    yield judge("SGLang's, of slots", tables.of_slots, device)
    if device.queues:
        yield "\nStreams"
        for name, trial in ordering.TRIALS.items():
            yield judge(name, trial, device, stall)
        yield judge("a thread that waits for the device sleeps", _sleeps, device, stall)
    for shape in pools.SHAPES:
        yield f"\n{shape.name}: blocks of {shape.block_bytes >> 10:,} KiB"
        yield from _examine_pool(shape, device, pool_bytes)


def _examine_pool(shape: pools.Shape, device: Device, size: int) -> Iterator[Result]:
    try:
        pool = pools.TrialPool(shape, device, size)
    except RuntimeError as error:
        yield Result("making the pool", "FAILED", f"try a smaller --pool-mib ({error})")
        return
    if device.runs_triton:
        yield judge("the kernels agree with torch", pool.kernels)
    yield judge("zeroing", pool.scrub)
    # SGLang copies blocks to the host by itself.
    if not shape.apart:
        yield judge("sealed transfers", pool.transfers)


def _sleeps(device: Device, stall: Stall) -> Figure:
    with stall():
        stalled = device.mark()
    started, used = time.perf_counter(), time.thread_time()
    stalled.synchronize()
    share = (time.thread_time() - used) / (time.perf_counter() - started)
    return Figure(f"{share:.0%} of a core", share <= MOST_OF_A_CORE)


def _description(device: Device) -> str:
    name = torch.cuda.get_device_name(device.place) if device.place.type == "cuda" else "no GPU"
    tritons = importlib.metadata.packages_distributions().get("triton", ())
    triton = next((f"Triton {importlib.metadata.version(one)}" for one in tritons), "no Triton")
    return f"{device.place}: {name}, torch {torch.__version__}, {triton}"
