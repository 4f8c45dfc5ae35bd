"""`python -m devcluster`: what the Makefile's targets run."""

import argparse
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from devcluster.ending import exit_status
from devcluster.images import MODEL_INFOS
from devcluster.kubelet.confinement import own_ids
from devcluster.preflight import MEMORY_GB, memory_gb
from devcluster.setup.cache import Part
from devcluster.setup.engine import ENGINE, install_torch_here
from devcluster.setup.parts import parts_for

# Tests on a cluster mostly wait, so a third worker pays on two cores, if its engines have room.
WORKERS = 3 if memory_gb() >= MEMORY_GB + 6 else 2
# tests/conftest.py orders the groups, by how long they take.
SHARING = (f"--numprocesses={WORKERS}", "--dist=loadgroup", "--no-loadscope-reorder")
# When a PID namespace's first process ends, the kernel ends every other in it.
OWN_PIDS = ("--pid", "--fork", "--kill-child", "--mount-proc")


def _install(purpose: str, but: Part | None = None) -> None:
    for part in parts_for(purpose):
        if part is not but:
            part.ensure()


def _demo(args: argparse.Namespace) -> None:
    _install("demo")
    from devcluster.demo.show import run

    run(keep=args.keep)


def _test(args: argparse.Namespace) -> None:
    with ThreadPoolExecutor(1) as beside:
        # This builds the engine first, which takes the cores while the rest wait for the network.
        engine = beside.submit(MODEL_INFOS.ensure)
        _install("test", but=ENGINE)
        engine.result()
    install_torch_here()
    # Or each of the hundreds of commands that the tests run compiles its imports afresh.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # The shell stays, as that first process, to reap the orphans of servers that tests kill.
    reaper = ["sh", "-c", '"$@"; exit $?', "sh"]
    pytest = [sys.executable, "-m", "pytest", *SHARING, "-m", "not wide", *args.pytest_args]
    _unshare("--user", "--map-current-user", *OWN_PIDS, *reaper, *pytest)


def _kubelet(args: argparse.Namespace) -> None:
    _install("kubelet")
    # Or a closed terminal ends `unshare`, which kills the node before it has removed its files.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    _unshare(*own_ids(), *OWN_PIDS, sys.executable, "-m", "devcluster.kubelet.serve", *args.command)


def _unshare(*words: str) -> None:
    os.execvp("unshare", ["unshare", *words])  # noqa: S606


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m devcluster")
    commands = parser.add_subparsers(required=True)
    demo = commands.add_parser("demo", help="run the main job on a throwaway cluster")
    demo.add_argument("--keep", action="store_true", help="leave the cluster up until Ctrl-C")
    demo.set_defaults(run=_demo)
    test = commands.add_parser("test", help="install the tests' parts, and run pytest")
    test.add_argument("pytest_args", nargs="*", metavar="-- ARGS")
    test.set_defaults(run=_test)
    kubelet = commands.add_parser("kubelet", help="run a command beside a real kubelet")
    kubelet.add_argument("command", nargs="+", metavar="-- COMMAND")
    kubelet.set_defaults(run=_kubelet)
    setup = commands.add_parser("setup", help="install torch, whose types mypy reads")
    setup.set_defaults(run=lambda _: install_torch_here())
    args = parser.parse_args()
    return exit_status(lambda: args.run(args))


if __name__ == "__main__":
    sys.exit(main())
