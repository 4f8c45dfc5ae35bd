"""`kubectl kvseal top`: each tenant's load, tokens and hit ratio, from the running pods."""

import argparse
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from kvseal.core.errors import KvsealError
from kvseal_operator.api.names import Object
from kvseal_operator.api.status import Report
from kvseal_operator.kubectl.command import (
    Commands,
    Target,
    cluster_flags,
    command,
    duration,
    printable,
    show,
    table,
)
from kvseal_operator.kubectl.tenants import keyring_of, names_by_label
from kvseal_operator.plan.observed import name_of

TIMEOUT_SECONDS = 10
PARALLEL = 32
HEADINGS = ("IN FLIGHT", "REQUESTS", "THROTTLED", "PROMPT", "CACHED", "COMPLETION", "HIT RATIO")


class Account(Report):
    """What one tenant has used of one model, since the gate started."""

    tenant_label: str
    model: str
    requests: int
    throttled: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    first_tokens: int
    first_token_seconds: float
    """The sum of the waits for `first_tokens`."""


class PodUsage(Report):
    """A gate's /usage."""

    accounts: list[Account]
    in_flight: dict[str, int]


class Row(Report):
    tenant: str | None
    """None if no known name has this label."""
    label: str
    in_flight: int
    requests: int
    throttled: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    hit_ratio: float | None
    mean_first_token_seconds: float | None


def add_commands(commands: Commands) -> None:
    parser = command(commands, "top", "show each tenant's load, tokens and hit ratio", _top)
    add = parser.add_argument
    add("name", metavar="NAME", help="the SecureInferenceDeployment")
    add(
        "--for",
        dest="seconds",
        type=duration,
        metavar="DURATION",
        help="watch this long, and count only that (default: all since each pod started)",
    )
    add("--model", help="count only this model or adapter")
    add("--names", metavar="FILE", help="more tenants' names to try, one a line")
    cluster_flags(parser)


def _top(args: argparse.Namespace) -> None:
    target = Target(args)
    names = names_by_label(target.read(), keyring_of(target), args.names)
    before: dict[str, PodUsage] = {}
    if args.seconds:
        before = _ask_pods(target)
        time.sleep(args.seconds)
    now = _ask_pods(target)
    if args.seconds:  # a pod that was not heard at the start may have been counting for days
        now = {pod: usage for pod, usage in now.items() if pod in before}
    found = rows(now, before, names, args.model)
    show(args, lambda: [row.model_dump(by_alias=True) for row in found], text_of(found))
    if any(row.tenant is None and row.label != "other" for row in found):
        print("note: (LABEL) is a tenant whose name is not known; try --names", file=sys.stderr)


def _ask_pods(target: Target) -> dict[str, PodUsage]:
    # The Kubernetes client takes a second to import, which the offline commands need not wait for.
    from kvseal_operator.cluster.gates import by_proxy
    from kvseal_operator.cluster.observe import running_pods_of

    def ask(pod: Object) -> PodUsage | None:
        try:
            return PodUsage.model_validate_json(by_proxy(target.api, pod, "usage", TIMEOUT_SECONDS))
        except (KvsealError, ValueError) as error:
            cause = error if isinstance(error, KvsealError) else "its answer cannot be read"
            print(printable(f"warning: pod {name_of(pod)} is left out: {cause}"), file=sys.stderr)
            return None

    if not (pods := running_pods_of(target.api, target.namespace, target.name)):
        raise KvsealError(f"{target.name} has no running pod; Prometheus has its past use")
    with ThreadPoolExecutor(PARALLEL) as pool:
        answers = dict(zip(map(name_of, pods), pool.map(ask, pods), strict=True))
    if not any(answers.values()):
        raise KvsealError(
            "no pod answered; this needs the right to get pods/proxy, and pods of this release"
        )
    return {pod: usage for pod, usage in answers.items() if usage}


def rows(
    now: Mapping[str, PodUsage],
    before: Mapping[str, PodUsage],
    names: Mapping[str, str],
    model: str | None = None,
) -> list[Row]:
    """A row for each tenant that has used any pod since `before`, the busiest first."""
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    for pod, usage in now.items():
        earlier = _accounts(before[pod]) if pod in before else {}
        for key, account in _accounts(usage).items():
            if model in (None, account.model):
                sums[account.tenant_label].update(_since(earlier.get(key), account))
        for label, count in usage.in_flight.items():
            sums[label]["in_flight"] += count
    found = [_row(label, names.get(label), own) for label, own in sums.items() if any(own.values())]
    return sorted(
        found, key=lambda r: (-r.in_flight, -r.prompt_tokens - r.completion_tokens, r.label)
    )


def text_of(found: list[Row]) -> str:
    return table([("TENANT", *HEADINGS, "FIRST TOKEN"), *map(_cells, found)])


def _accounts(usage: PodUsage) -> dict[tuple[str, str], Account]:
    return {(one.tenant_label, one.model): one for one in usage.accounts}


def _since(earlier: Account | None, later: Account) -> dict[str, int]:
    counts = {name: value for name, value in later if not isinstance(value, str)}
    if earlier is None or earlier.requests > later.requests:  # its gate has restarted
        return counts
    return {name: value - getattr(earlier, name) for name, value in counts.items()}


def _row(label: str, name: str | None, sums: Counter[str]) -> Row:
    prompt, firsts = sums["prompt_tokens"], sums["first_tokens"]
    return Row(
        tenant=name,
        label=label,
        in_flight=sums["in_flight"],
        requests=sums["requests"],
        throttled=sums["throttled"],
        prompt_tokens=prompt,
        cached_tokens=sums["cached_tokens"],
        completion_tokens=sums["completion_tokens"],
        hit_ratio=sums["cached_tokens"] / prompt if prompt else None,
        mean_first_token_seconds=sums["first_token_seconds"] / firsts if firsts else None,
    )


def _cells(row: Row) -> tuple[str, ...]:
    counts = row.in_flight, row.requests, row.throttled
    tokens = row.prompt_tokens, row.cached_tokens, row.completion_tokens
    ratio, wait = row.hit_ratio, row.mean_first_token_seconds
    return (
        row.tenant or f"({row.label})",
        *(f"{count:,}" for count in (*counts, *tokens)),
        "-" if ratio is None else f"{ratio:.0%}",
        "-" if wait is None else f"{wait:.2f}s",
    )
