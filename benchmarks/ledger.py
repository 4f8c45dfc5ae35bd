"""What the ledger adds to a step of an engine's real scheduler, as a share of a GPU's step."""

import functools
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.measure import Row
from devcluster.setup.cache import CHECKOUT
from devcluster.setup.models import model_folder
from devcluster.setup.tritons import triton_package
from kvseal.engines.launch.inject import inject
from tests.vllm.pod import engine_env, mount, python

# 1% of a GPU's step of 10 ms.
ALLOWED = 100e-6
FEW, MANY = 256, 2560
OURS = ["scheduler", "worker"]
KINDS = {
    "decode": "decoding",
    "evicting": "each new block evicts one",
    "turnover": "one is replaced",
    "contended": "every tenant has one waiting",
}


def rows(_, device):
    env = functools.partial(engine_env, MODEL=str(model_folder()))
    yield from beside("vLLM", [python(), "-m", "benchmarks.ledger_steps", device], env, device)


def beside(engine, command, env_at, device):
    """`command` prints, for each number of sequences, what each kind of step took."""
    with tempfile.TemporaryDirectory(prefix="kvseal-") as name:
        inject(folder := Path(name))
        env = env_at(folder, **mount(folder), OMP_NUM_THREADS="1", TMPDIR=name)
        env["PYTHONPATH"] = os.pathsep.join([name, str(CHECKOUT)])
        env["TRITON_PACKAGE"] = str(triton_package())
        command = [*command, str(FEW), str(MANY)]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    few, many = json.loads(result.stdout.splitlines()[-1])

    def name(count, kind):
        return f"ledger in {engine}, {count:,} sequences, {KINDS[kind]}"

    yield _share(name(FEW, "decode"), few["decode"], OURS, at_most=1)
    yield _share("of which in the scheduler", few["decode"], ["scheduler"])
    yield _share("of which in a worker", few["decode"], ["worker"])
    if device == "cpu":
        # vLLM's table is so small that reading it is the lesser part.
        at_most = 2 if engine == "SGLang" else None
        check, read = (_spent(few["decode"], [part]) for part in ("worker", "table"))
        yield _beside(
            "the check in a worker", check, "one memcmp of the table with a copy", read, at_most
        )
    for block, queued in few.pop("queued", {}).items():
        yield from _on_a_gpus_path(engine, block, queued)
    yield _share(name(FEW, "evicting"), few["evicting"], OURS, at_most=1)
    for count, times in {FEW: few, MANY: many}.items():
        for kind, steps in times.items():
            ours, theirs = _spent(steps, OURS), _spent(steps, ["engine"])
            yield _beside(name(count, kind), ours, f"{engine}'s scheduler", theirs)
    yield _beside(
        f"ledger in {engine}, growth from {FEW} to {MANY:,} sequences",
        _spent(many["decode"], OURS),
        "linear would be",
        [cost * MANY / FEW for cost in _spent(few["decode"], OURS)],
        at_most=1,
    )


def _on_a_gpus_path(engine, block, times):
    path = f"on a GPU's path, less the driver's calls, with blocks of {block}"
    yield _share(f"the same {path}", times["decode"], OURS, at_most=1)
    yield _share("of which in a worker", times["decode"], ["worker"])
    for kind, steps in times.items():
        ours, theirs = _spent(steps, OURS), _spent(steps, ["engine"])
        yield _beside(f"{KINDS[kind]}, on that path", ours, f"{engine}'s scheduler", theirs)


def _share(name, steps, parts, at_most=None):
    return _beside(
        name, _spent(steps, parts), "1% of a 10 ms step,", [ALLOWED] * len(steps), at_most
    )


def _beside(name, ours, peer, theirs, at_most=None):
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    return Row(name, _micros(ours), f"{peer} {_micros(theirs)}", ratios, at_most=at_most)


def _spent(steps, parts):
    return [sum(step[part] for part in parts) for step in steps]


def _micros(seconds):
    return f"{statistics.median(seconds) * 1e6:,.0f} µs"
