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
        sid = Target(args).read()
        show(args, sid.dump, table(_details(sid)))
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


def _details(sid: SecureInferenceDeployment) -> list[tuple[str, object]]:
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
