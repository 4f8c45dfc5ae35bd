"""What the commands share: kubectl's flags, finding the resource, waiting and printing."""

import argparse
import json
import re
import sys
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TypeAlias

from pydantic import ValidationError

from kvseal.core.errors import KvsealError
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.api.schema import problems, seconds

if TYPE_CHECKING:
    from kvseal_operator.cluster.api import Api

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Run = Callable[[argparse.Namespace], None]
KIND = "SecureInferenceDeployment"


def command(commands: Commands, name: str, summary: str, run: Run) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    return parser


def cluster_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("as for kubectl").add_argument
    add("-n", "--namespace")
    add("--kubeconfig", metavar="FILE")
    add("--context")
    add("--as", dest="user", metavar="USER")
    add("-o", "--output", choices=["json"])


def change_flags(parser: argparse.ArgumentParser, *, needs_reason: bool = False) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help=f"the {KIND}")
    add("--reason", required=needs_reason, type=nonempty, help="why, for the audit log")
    add("--wait", action="store_true", help="show progress, and return once it is done")
    add("--timeout", type=duration, default="30m", help="for --wait (default: 30m)")
    cluster_flags(parser)


def nonempty(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def duration(text: str) -> int:
    if not re.fullmatch(r"(\d+[hms])+", text):
        raise argparse.ArgumentTypeError("must be a duration such as 90s or 15m")
    return seconds(text)


def connect(args: argparse.Namespace) -> "tuple[Api, str]":
    # The Kubernetes client takes a second to import, which the offline commands need not wait for.
    from kvseal_operator.cluster.api import Api

    api = Api.connect(args.kubeconfig, args.context, args.user)
    return api, args.namespace or api.namespace


class Target:
    """The resource that a command names."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.api, self.namespace = connect(args)
        self.name: str = args.name
        self._args = args

    def read(self) -> SecureInferenceDeployment:
        if not (self.name and (found := self.api.get(KIND, self.namespace, self.name))):
            raise KvsealError(f"there is no {KIND} {self.name} in the namespace {self.namespace}")
        return parse(found)

    def annotate(self, annotations: dict[str, str | None], **metadata: object) -> None:
        change = {"metadata": {"annotations": annotations, **metadata}}
        self.api.patch(KIND, self.namespace, self.name, change)

    def request(self, annotation: str) -> str:
        """Set an annotation to a value that it never had."""
        value = f"{datetime.now(UTC).isoformat()} {self._args.reason or ''}".strip()
        self.annotate({annotation: value})
        return value

    def wait(self, progress: Callable[[], str | None]) -> None:
        """With --wait, show each new thing that `progress` says, until it says None."""
        deadline, shown = time.monotonic() + self._args.timeout, None
        while self._args.wait and (note := progress()) is not None:
            if note != shown:
                print(shown := note, file=sys.stderr, flush=True)
            if time.monotonic() > deadline:
                raise KvsealError(f"timed out: {note}")
            time.sleep(0.2)

    def conclude(self, done: str, asked: str) -> None:
        show(
            self._args,
            lambda: self.read().dump(),
            f"{self.name}: {done if self._args.wait else asked}",
        )


def parse(found: Object) -> SecureInferenceDeployment:
    try:
        return SecureInferenceDeployment.model_validate(found)
    except ValidationError as error:
        cause = problems(error)[0]
        raise KvsealError(
            f"cannot read the resource; is this plugin out of date? {cause}"
        ) from None


def show(args: argparse.Namespace, data: Callable[[], object], text: str) -> None:
    print(json.dumps(data(), indent=2) if args.output == "json" else text)


def printable(text: str) -> str:
    """Without a terminal's control codes, which a tenant's name or a pod's message could hold."""
    return "".join(c if c.isprintable() else "?" for c in text)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
