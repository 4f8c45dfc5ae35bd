"""`kvseal doctor`"""

import argparse
import importlib.util
from collections import Counter

from kvseal.core.errors import KvsealError


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", action="append", help="such as cuda:0 or cpu (default: every GPU in sight)"
    )
    parser.add_argument(
        "--pool-mib",
        type=int,
        default=4096,
        metavar="MIB",
        help="the size of each pool that is tried (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    if not importlib.util.find_spec("torch"):
        raise KvsealError("the doctor needs torch; run it in the engine's image")
    if args.pool_mib < 1:
        raise KvsealError("--pool-mib must be 1 or more")
    from kvseal.doctor import examination

    verdicts: Counter[str] = Counter()
    for device in examination.devices(args.device):
        for line in examination.examine(device, args.pool_mib << 20):
            print(line, flush=True)
            verdicts.update([] if isinstance(line, str) else [line.verdict])
    print(f"\n{verdicts['ok']} ok, {verdicts['slow']} slow, {verdicts['FAILED']} failed")
    if verdicts["FAILED"]:
        raise KvsealError("a check failed, so do not trust this node until it is explained")
