"""The `kubectl kvseal` plugin."""

import argparse
import io
import sys
from collections.abc import Sequence

from kvseal.core.errors import KvsealError
from kvseal_operator.kubectl import (
    cache,
    importing,
    offline,
    purge,
    report,
    requests,
    status,
    tenants,
    top,
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="kubectl kvseal", description="Day-to-day work with kvseal."
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (status, top, requests, purge, cache, tenants, report, importing, offline):
        module.add_commands(commands)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may hold what the locale cannot write.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args.run(args)
    except KvsealError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
