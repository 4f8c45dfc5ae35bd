"""`python -m devcluster`: what the Makefile's targets run."""

import argparse
import sys

from devcluster import bare, testing
from devcluster.ending import exit_status
from devcluster.needs import needed_for
from devcluster.setup.engine import install_torch_here


def _install(purpose: str) -> None:
    for part in needed_for(purpose):
        part.ensure()


def _demo(args: argparse.Namespace) -> None:
    _install("demo")
    from devcluster.demo.show import run

    run(keep=args.keep)


def _cluster(_args: argparse.Namespace) -> None:
    _install("cluster")
    bare.run()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m devcluster")
    commands = parser.add_subparsers(required=True)
    demo = commands.add_parser("demo", help="run the main job on a throwaway cluster")
    demo.add_argument("--keep", action="store_true", help="leave the cluster up until Ctrl-C")
    demo.set_defaults(run=_demo)
    cluster = commands.add_parser("cluster", help="run a cluster with the chart, until Ctrl-C")
    cluster.set_defaults(run=_cluster)
    test = commands.add_parser("test", help="install the tests' parts, and run pytest")
    test.add_argument("--only", choices=testing.SELECTIONS, help="a tier, or the wide tests")
    test.add_argument("pytest_args", nargs="*", metavar="-- ARGS")
    test.set_defaults(run=lambda args: testing.run(args.only, args.pytest_args))
    setup = commands.add_parser("setup", help="install torch, whose types mypy reads")
    setup.set_defaults(run=lambda _: install_torch_here())
    args = parser.parse_args()
    return exit_status(lambda: args.run(args))


if __name__ == "__main__":
    sys.exit(main())
