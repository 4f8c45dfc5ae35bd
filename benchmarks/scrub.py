"""Zeroing scattered blocks, beside one plain fill of as many bytes. Neither fits in a cache."""

import random

import torch

from benchmarks.measure import MIB, compare
from kvseal.state.scrubber import Scrubber

# Llama 3.1's layers, and the KV heads that one rank holds.
MODELS = {"8B": (32, 8), "70B": (80, 8), "70B, one rank of 8": (80, 1)}
ENGINES = ("vLLM", "SGLang")
TOKENS, HEAD = 16, 128
POOL_BYTES = {"cpu": 1024 * MIB, "cuda": 16384 * MIB}


def rows(seconds, device):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a scrub takes one core, so a fill gets no more
    try:
        for model in MODELS:
            for engine in ENGINES:
                yield from _rows(model, engine, device, seconds)
    finally:
        torch.set_num_threads(threads)


def _rows(model, engine, device, seconds):
    layers, heads = MODELS[model]
    block = torch.Size([heads, TOKENS, 2 * HEAD])
    count = POOL_BYTES[device] // (block_bytes := layers * block.numel() * 2)
    pool = torch.ones(layers, count, *block, dtype=torch.bfloat16, device=device)
    # SGLang gives the keys and the values of each layer an allocation of their own.
    apart = pool.view(2 * layers, count * TOKENS, heads, HEAD)
    parts = list(pool) if engine == "vLLM" else [torch.from_dlpack(part) for part in apart]
    scrubber, chosen = Scrubber(parts, count), random.sample(range(count), count // 2)
    # The same memory, so that both sides have the same pages.
    plain = pool.view(torch.uint8).flatten()[: len(chosen) * block_bytes]
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def scrub():
        scrubber.zero(chosen)
        wait()

    def fill():
        plain.zero_()
        wait()

    name = f"scrub for {engine}, {model}, blocks of {block_bytes >> 10:,} KiB"
    sizes = {"size": plain.nbytes, "seconds": seconds}
    scrub()
    assert parts[-1].view(count, -1).any(1).count_nonzero() == count - len(chosen)
    yield compare(name, scrub, "one fill", fill, **sizes, at_least=0.9)
    if engine == "SGLang" and heads == 1:
        together = Scrubber(list(apart), count)
        name = "limit: the same pieces, if one call could reach them all"
        yield compare(name, lambda: (together.zero(chosen), wait()), "one fill", fill, **sizes)
    if (device, model, engine) == ("cpu", "8B", "vLLM"):
        # For a stretch that outsizes its caches, a CPU may write memory without reading it first.
        yield compare(name, scrub, "one memset", lambda: plain.numpy().fill(0), **sizes)
