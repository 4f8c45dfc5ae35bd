"""The part of `sglang` that runs in SGLang's Python. It prints the time that each step took."""

import contextlib
import gc
import itertools
import json
import multiprocessing
import operator
import sys
import time

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput

from benchmarks import instant_gpu
from benchmarks.accounts import SPENT, charged
from tests.sglang.inside.core import Core

PROMPT, PAGE, TENANTS, STEPS = 8192, 16, 16, 48
LONGEST = PROMPT + 1024


class Engine(Core):
    def __init__(self, sequences, sealed, queued):
        pool = (sequences + 2) * (PROMPT + 4 * STEPS)
        args = [f"--max-total-tokens={pool}", f"--max-running-requests={sequences + 1}"]
        args += [f"--page-size={PAGE}", f"--context-length={LONGEST}", "--schedule-policy=fcfs"]
        args += [f"--{name}={pool}" for name in ("chunked-prefill-size", "max-prefill-tokens")]
        args += ["--disable-overlap-schedule", "--mem-fraction-static=0.5"]
        with instant_gpu.installed() if queued else contextlib.nullcontext():
            super().__init__(*args, sealed=sealed)
        self.scheduler.tp_worker.model_runner.model.forward = self._forward
        self.sequences, self.names = sequences, itertools.count()
        # The least that an exact check of every slot must do: compare the table with a copy.
        self.twins = [bytearray(b"\1") * (4 * sequences * PROMPT) for _ in range(2)]
        while len(self.prompts) < sequences:
            for _ in range(256):
                self.start(answer=3 * STEPS)
            self.step()
        self.step()
        if sealed:
            self._instrument()

    def start(self, tokens=None, answer=1):
        number = next(self.names)
        # Their lengths differ, so that some take a new page in every step.
        prompt = [number + 10] * (tokens or PROMPT + number % PAGE)
        self.add(str(number), prompt, str(number // PAGE % TENANTS), answer)

    def fill_pool(self):
        """As after a while in service: each page that is free is cached for somebody."""
        free = self.scheduler.token_to_kv_pool_allocator.available_size
        while free() > PROMPT // 2:
            self.start(min(free() // 2, PROMPT))
            self.step()
        self.step(PAGE)

    def timed_step(self):
        SPENT.clear()
        charged("sglang", self.step)()
        charged("table", operator.eq)(*self.twins)
        assert len(self.scheduler.running_batch.reqs) == self.sequences
        return {name: SPENT[name] for name in ("sglang", "scheduler", "worker", "table")}

    def _forward(self, new_tokens, _, batch, **__):
        logits = torch.zeros(batch.batch_size, 8, device=new_tokens.device)
        return LogitsProcessorOutput(next_token_logits=logits)

    def _take(self, message):
        pass

    def _instrument(self):
        scheduler, guard = self.scheduler, self.scheduler._steps.guard
        # On a GPU the step wakes a thread, which a machine with few cores would run in its place.
        clock = time.thread_time if guard.device.queues else time.perf_counter
        for owner, name, account in (
            (scheduler._steps, "check", "scheduler"),
            (scheduler._steps, "confirm", "scheduler"),
            (guard, "begin", "worker"),
            (guard, "check", "worker"),
        ):
            setattr(owner, name, charged(account, getattr(owner, name), clock))


def obey(pipe, *args):
    engine = Engine(*args)
    gc.disable()  # SGLang freezes its heap, and a pass over this one would land in any account
    while True:
        pipe.send(getattr(engine, pipe.recv())())


def measure(sequences, *, evicting, queued=False):
    """A process can hold one scheduler, so kvseal's and a stock one take turns in two."""
    fork, pipes, processes = multiprocessing.get_context("fork"), {}, []
    for name in ("kvseal", "stock"):
        pipes[name], theirs = fork.Pipe()
        args = theirs, sequences, name == "kvseal", queued
        processes.append(fork.Process(target=obey, args=args))
        processes[-1].start()
        theirs.close()

    def both(call, turn=0):
        answers = {}
        for name in sorted(pipes, reverse=turn % 2):
            pipes[name].send(call)
            answers[name] = pipes[name].recv()
        return answers

    def steps():
        turns = [both("timed_step", turn) for turn in range(STEPS)]
        return [one["kvseal"] | {"engine": one["stock"]["sglang"]} for one in turns]

    try:
        both("step")
        times = {"decode": steps()}
        if evicting:
            both("fill_pool")
            times["evicting"] = steps()
        return times
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    device, few, many = sys.argv[1], *map(int, sys.argv[2:])
    # The larger pool is not filled: its batch does not stay whole for that long.
    times = [measure(few, evicting=True), measure(many, evicting=False)]
    if device == "cpu":
        times[0]["queued"] = {PAGE: measure(few, evicting=True, queued=True)}
    print(json.dumps(times))
