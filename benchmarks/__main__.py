"""Run the benchmarks and print one Markdown table.

A suite is a module with `rows(seconds)`. It gets `device` and `trace` too if it names them.
"""

import argparse
import importlib
import inspect
import os
import platform
import sys
import time
import traceback
from pathlib import Path

SUITES = (
    *("vllm", "hybrid", "sglang_serving", "hits", "store", "scrub", "ledger", "sglang", "purge"),
    *("fairness", "gate", "grammars", "envelope", "fingerprint", "memory", "fleet", "nodes"),
)
# What `fleet` is made of. Each can run alone.
PARTS = ("fleet.placement", "fleet.budget", "fleet.routers", "fleet.first_token", "hop")
NEED_TRACE = ("hits", "fleet", *PARTS[:3])
GPU_SUITES = ("scrub", "ledger", "vllm", "hybrid")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", metavar="SUITE", nargs="*", help=f"any of {', '.join(SUITES + PARTS)}")
    add("--seconds", type=float, default=2, help="for each row (default: %(default)s)")
    add(
        "--trace",
        type=Path,
        help="the trace that `hits` and `fleet` replay; see docs/performance.md",
    )
    add("--device", choices=["cpu", "cuda"], default="cpu", help="(default: %(default)s)")
    add("--check", action="store_true", help="exit with 1 if a target is missed")
    args = parser.parse_args()
    if unknown := set(args.suites) - {*SUITES, *PARTS}:
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if args.trace and not args.trace.is_file():
        parser.error(f"there is no file {args.trace}")
    if not args.trace and (needy := next((s for s in args.suites if s in NEED_TRACE), None)):
        parser.error(f"{needy} needs TRACE=PATH; docs/performance.md says where to get the trace")
    if args.device == "cuda" and (reason := _lacking_for_gpu()):
        sys.exit(f"The GPU benchmarks cannot run: {reason}.")
    suites = list(args.suites or (GPU_SUITES if args.device == "cuda" else SUITES))
    if not args.trace and set(suites) & set(NEED_TRACE):
        print("Leaving out hits and fleet, which need TRACE=PATH; see docs/performance.md.")
        suites = [suite for suite in suites if suite not in NEED_TRACE]
    return _run(suites, args)


def _run(suites, args):
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    print(f"Python {platform.python_version()}, {cores} cores, load {load:.1f} at the start\n")
    print("| Benchmark | kvseal | Peer | Ratio | Middle half | Target |\n|---|---|---|---|---|---|")
    missed, failed, taken = False, False, []
    for suite in suites:
        started = time.monotonic()
        try:
            rows = importlib.import_module(f"benchmarks.{suite}").rows
            wanted = list(inspect.signature(rows).parameters)[1:]
            for row in rows(args.seconds, **{name: getattr(args, name) for name in wanted}):
                print(row, flush=True)
                missed |= not row.met
        except Exception:  # the other suites' figures are still worth having
            traceback.print_exc()
            print(f"| {suite} | | | | | FAILED |", flush=True)
            failed = True
        taken.append(f"{suite} {time.monotonic() - started:.0f} s")
    print(f"\nTook: {', '.join(taken)}")
    return int(failed or (args.check and missed))


def _lacking_for_gpu():
    import torch

    from devcluster.setup.engine import chosen_engine

    if not torch.cuda.is_available():
        return "torch sees no GPU; they need one, and torch's CUDA build in .venv"
    if not chosen_engine():
        return "set KVSEAL_DEV_ENGINE to a Python environment that holds the makers' vLLM"
    return None


if __name__ == "__main__":
    sys.exit(main())
