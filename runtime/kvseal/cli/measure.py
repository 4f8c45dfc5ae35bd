"""`kvseal measure`."""

import argparse
import json
from pathlib import Path

from kvseal.core.errors import KvsealError
from kvseal.provenance import files
from kvseal.provenance.cache import fetch_into_cache, require_in_cache
from kvseal.provenance.fetch import fetch
from kvseal.provenance.fingerprint import fingerprint
from kvseal.provenance.source import Source, cache_folder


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
    source, folder, adapter = Source.parse(args.uri), args.folder, args.cache == "adapter"
    if args.cache:
        measured, commit = fetch_into_cache(source, folder, adapter=adapter)
        folder /= cache_folder(measured.weights, None if adapter else measured.tokenizer)
    else:
        commit = fetch(source, folder)
        measured = fingerprint(folder)
    # What a pod would have to download. A spec can give up its cache, and not be measured again.
    size = {} if source.claim else {"size": sum(files.sizes(folder).values())}
    return {"weights": measured.weights, "tokenizer": measured.tokenizer, "commit": commit, **size}
