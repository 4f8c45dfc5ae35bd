"""`kvseal fetch`."""

import argparse
from pathlib import Path

from kvseal.core.errors import ConfigError
from kvseal.provenance.fetch import fetch
from kvseal.provenance.source import Source


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("uri", metavar="URI", help="hf://OWNER/REPO[@REVISION] or s3://BUCKET/PATH")
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument(
        "--no-weights", action="store_true", help="only the configs, the tokenizer and the code"
    )


def run(args: argparse.Namespace) -> None:
    source = Source.parse(args.uri)
    if source.claim:
        raise ConfigError("a claim is mounted, not downloaded")
    fetch(source, args.folder, weights=not args.no_weights)
