"""`kubectl kvseal status`."""

import argparse

from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.kubectl import command
from kvseal_operator.kubectl.command import KIND, Commands, Target, connect, parse, show, table
from kvseal_operator.plan.switch import why_all_off

STORE_STATES = {
    "Unknown": "no pod has said",
    "Answering": "answers",
    "Failing": "fails",
    "NeverAnswered": "has never answered",
    "Unused": "is left unused",
}


def add_commands(commands: Commands) -> None:
    parser = command.command(commands, "status", "show one resource in full, or list them", _status)
    parser.add_argument("name", metavar="NAME", nargs="?")
    parser.add_argument("-A", "--all-namespaces", action="store_true")
    command.cluster_flags(parser)


def state_of(sid: SecureInferenceDeployment) -> tuple[str, str]:
    """One of Ready, Reconciling and Stalled, and what the operator says of it."""
    true = [found for found in sid.status.conditions if found.status == "True"]
    if not true or sid.status.observed_generation != sid.metadata.generation:
        return "Reconciling", "the operator has not seen this spec yet"
    return true[0].type, true[0].message


def _status(args: argparse.Namespace) -> None:
    if args.name:
        target = Target(args)
        sid = target.read()
        hit_ratio = None if args.output else _hit_ratio(target)
        show(args, sid.dump, table(_details(sid, hit_ratio)))
        return
    api, namespace = connect(args)
    found = [parse(item) for item in api.list(KIND, None if args.all_namespaces else namespace)]
    rows = [
        (
            s.metadata.namespace,
            s.metadata.name,
            "on" if s.status.cache.enabled else "off",
            *state_of(s),
        )
        for s in found
    ]
    text = table([("NAMESPACE", "NAME", "CACHE", "STATE", "MESSAGE"), *rows])
    show(args, lambda: {"items": [sid.dump() for sid in found]}, text)


def _hit_ratio(target: Target) -> str | None:
    """From the pods themselves, since a figure in status would have it written all the time."""
    from kvseal_operator.cluster.api import ApiError
    from kvseal_operator.cluster.gates import ask_gates
    from kvseal_operator.cluster.observe import running_pods_of

    try:
        pods = running_pods_of(target.api, target.namespace, target.name)
    except ApiError as error:
        return f"unknown: {error}"
    usages = [report.usage for report in ask_gates(target.api, pods).values() if report.usage]
    if not usages:
        return (
            "unknown: no pod has said; asking takes the right to get pods/proxy" if pods else None
        )
    prompt = sum(usage.prompt_tokens for usage in usages)
    cached = sum(usage.cached_tokens for usage in usages)
    ratio = f"{cached / prompt:.0%} of {prompt:,} prompt tokens" if prompt else "no prompts"
    silent = f" ({count} did not say)" if (count := len(pods) - len(usages)) else ""
    return f"{ratio} since the pods started{silent}"


def _details(sid: SecureInferenceDeployment, hit_ratio: str | None) -> list[tuple[str, object]]:
    status, cache = sid.status, sid.status.cache
    rows: list[tuple[str, object]] = [
        ("State", ": ".join(state_of(sid))),
        ("Endpoint", status.endpoint),
    ]
    rows += [("Warning", warning.message) for warning in status.warnings]
    if revision := status.revision:
        rows += [
            ("Revision", revision.id),
            ("Stable revision", status.stable and status.stable.revision.id),
            ("Model", f"{revision.model}, from {revision.uri} {revision.commit or ''}"),
            ("Weights", revision.weights_sha256),
            ("Tokenizer", revision.tokenizer_sha256),
            ("Draft model", revision.draft and revision.draft.weights_sha256),
            ("Engine", revision.engine),
            ("Image", revision.image_digest),
            ("Region", revision.region),
        ]
        rows += [
            (f"Adapter {one.name}", f"for {', '.join(one.tenants) or 'nobody'}")
            for one in status.adapters.get(revision.id, ())
        ]
    why, purge = why_all_off(sid), status.last_purge
    rows += [
        ("Cache", f"off: {why}" if why else "on"),
        ("Hit ratio", hit_ratio),
        ("Store", status.store and STORE_STATES[status.store.state]),
        ("Blocked", ", ".join(cache.blocked_tenants)),
        ("Cache off for", ", ".join(cache.disabled_tenants)),
        ("Unconfirmed pods", ", ".join(cache.unconfirmed_pods)),
        ("Outdated pods", ", ".join(status.outdated_pods)),
        ("Generation", str(status.generation)),
        ("Key", status.key_id and f"{status.key_id}, since {status.key_rotated_at:%F %T} UTC"),
        ("Tenants seen", str(status.tenants_seen)),
        ("Last purge", purge and f"{purge.name}: {purge.outcome}, {purge.entries_deleted} entries"),
    ]
    return [(f"{name}:", value) for name, value in rows if value]
