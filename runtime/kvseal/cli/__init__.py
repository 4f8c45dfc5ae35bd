"""The `kvseal` command."""

import os
import signal
import sys
from collections.abc import Sequence

from kvseal.core.errors import KvsealError

# Each is a module here with `arguments(parser)` and `run(args)`. Only the chosen one is imported.
COMMANDS = {
    "fingerprint": "print the hashes of a model's weights and tokenizer",
    "store": "work on the sealed store",
    "serve": "run a protected engine on this machine, with no Kubernetes",
    "probe": "test from outside whether a server's cache leaks between two tenants",
    "doctor": "try this machine's GPUs with kvseal's kernels, streams and sealed transfers",
    "gate": "authenticate requests and pass them, salted, to an engine",
    "keys": "make and rotate a keyring, and issue tenants' API keys",
    "fetch": "download a model (run by the operator's pods)",
    "measure": "fetch and fingerprint a model (run by the operator's Jobs)",
    "inject": "copy the runtime for an engine to import (run by the operator's pods)",
}


def main(argv: Sequence[str] | None = None) -> int:
    # A container's first process never gets a signal for which it has no handler. The handler
    # does not raise, because an import can swallow an exception and a thread can outlast one.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    return _run(sys.argv[1:] if argv is None else argv)


def _run(argv: Sequence[str]) -> int:
    # Not at the top, where they would delay the handler.
    import argparse
    import importlib
    import logging

    parser = argparse.ArgumentParser(
        prog="kvseal", description="A KV cache that tenants can share."
    )
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:
            module = importlib.import_module(f"kvseal.cli.{name}")
            module.arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("kvseal").setLevel(logging.INFO)
    try:
        args.run(args)
    except KvsealError as error:
        print(f"kvseal: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _version() -> str:
    import importlib.metadata

    try:
        return importlib.metadata.version("kvseal")
    except importlib.metadata.PackageNotFoundError:
        return "an injected copy"
