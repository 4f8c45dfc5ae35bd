"""`kvseal inject`"""

import argparse
from pathlib import Path

from kvseal.engines.launch.inject import inject


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the engine's PYTHONPATH")


def run(args: argparse.Namespace) -> None:
    inject(args.dir)
