"""`kvseal measure`."""

import argparse
import json
from pathlib import Path

from kvseal.core.errors import KvsealError
from kvseal.provenance import files
from kvseal.provenance.cache import fetch_into_cache, require_in_cache
from kvseal.provenance.fetch import fetch
from kvseal.provenance.fingerprint import fingerprint
from kvseal.provenance.source import Source


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("uri", metavar="URI")
    parser.add_argument("folder", metavar="DIR", type=Path, help="where the model is, or is to go")
    parser.add_argument(
        "--cache", choices=["model", "adapter"], help="DIR is a cache of downloads, by their hashes"
    )
    parser.add_argument("--want", metavar="DIR", type=Path, help="do nothing if the cache has this")
    parser.add_argument("--report", metavar="FILE", type=Path, help="write the outcome as JSON")


def run(args: argparse.Namespace) -> None:
    try:
        if args.want:
            require_in_cache(Source.parse(args.uri), args.want, adapter=args.cache == "adapter")
            return
        outcome = json.dumps(_measure(args))
    except KvsealError as error:
        if args.report:
            args.report.write_text(json.dumps({"error": str(error)[:1000]}))
        raise
    print(outcome)
    if args.report:
        args.report.write_text(outcome)


def _measure(args: argparse.Namespace) -> dict[str, object]:
    source = Source.parse(args.uri)
    if args.cache:
        measured, commit = fetch_into_cache(source, args.folder, adapter=args.cache == "adapter")
    else:
        commit = fetch(source, args.folder)
        measured = fingerprint(args.folder)
    # A pod needs room on its node only for what no claim holds.
    size = {} if args.cache or source.claim else {"size": sum(files.sizes(args.folder).values())}
    return {"weights": measured.weights, "tokenizer": measured.tokenizer, "commit": commit, **size}
