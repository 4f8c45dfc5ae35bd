"""`rotate`, `promote` and `restart`. Each sets an annotation, and never touches the spec."""

import argparse
import sys

from kvseal.core.errors import KvsealError
from kvseal_operator.api import names
from kvseal_operator.api.resources import CachePurge, SecureInferenceDeployment
from kvseal_operator.kubectl.command import Commands, Target, change_flags, command
from kvseal_operator.kubectl.status import state_of
from kvseal_operator.plan.keys import REPLACED

UNSEEN = "waiting for the operator"


def add_commands(commands: Commands) -> None:
    rotate = command(commands, "rotate", "replace the sealing key, keeping caches warm", _rotate)
    rotate.add_argument(
        "--emergency", action="store_true", help="replace every key, and purge everything"
    )
    rotate.add_argument("-y", "--yes", action="store_true", help="do not ask first")
    change_flags(rotate)
    change_flags(command(commands, "promote", "roll a held canary out to every pod", _promote))
    summary = "measure the model and the image again, and roll out the present runtime"
    change_flags(command(commands, "restart", summary, _restart))


def confirm(args: argparse.Namespace, consequence: str) -> None:
    if args.yes:
        return
    if not sys.stdin.isatty():
        raise KvsealError(f"{consequence}; pass --yes to go ahead")
    print(f"{consequence}. Type {args.name} to go ahead: ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip() != args.name:
        raise KvsealError("nothing was changed")


def _rotate(args: argparse.Namespace) -> None:
    from kvseal_operator.cluster.observe import purges_of

    def key_purges() -> dict[str, CachePurge]:
        found = purges_of(target.api, target.namespace, target.name)
        return {purge.metadata.name: purge for purge in found if purge.spec.reason == REPLACED}

    target = Target(args)
    before = target.read().status
    if args.emergency:
        confirm(args, f"every tenant of {args.name} will lose its cache")
    earlier = key_purges() if args.emergency and args.wait else {}
    target.request(names.EMERGENCY if args.emergency else names.ROTATE)

    def progress() -> str | None:
        status = target.read().status
        if not args.emergency:
            return (
                "waiting for the pods to have the new key"
                if status.key_id == before.key_id
                else None
            )
        if status.keyring_id == before.keyring_id:
            return UNSEEN
        owed = [purge for name, purge in key_purges().items() if name not in earlier]
        if not (owed and all(purge.status.outcome for purge in owed)):
            return "the keys are replaced; purging"
        if owed[0].status.outcome == "Unverified":
            name = owed[0].metadata.name
            raise KvsealError(f"the keys are replaced, but the CachePurge {name} is Unverified")
        return None

    target.wait(progress)
    target.conclude(f"now sealing with key {target.read().status.key_id}", "rotation requested")


def _promote(args: argparse.Namespace) -> None:
    target = Target(args)
    status = target.read().status
    if not (status.stable and status.revision):
        raise KvsealError(f"{args.name} holds no canary")
    target.annotate({names.PROMOTED: f"{status.revision.id} {args.reason or ''}".strip()})
    target.wait(lambda: UNSEEN if (sid := target.read()).status.stable else _rollout(sid))
    target.conclude(f"every pod serves revision {status.revision.id}", "promotion requested")


def _restart(args: argparse.Namespace) -> None:
    target = Target(args)
    before = target.read()
    if missing := before.spec.model.missing_tenants():
        raise KvsealError(f"no new revision can be made yet: {'; '.join(missing)}")
    stall = state_of(before)
    request = target.request(names.RESTART)

    def progress() -> str | None:
        sid = target.read()
        if sid.status.revision and sid.status.revision.restart == request:
            return _rollout(sid)
        # The stall that it is meant to mend is not its failure.
        state = state_of(sid)
        return UNSEEN if state[0] == "Ready" or state == stall else _rollout(sid)

    target.wait(progress)
    target.conclude("restarted", "restart requested")


def _rollout(sid: SecureInferenceDeployment) -> str | None:
    state, message = state_of(sid)
    if state == "Stalled":
        raise KvsealError(f"{sid.metadata.name} is stalled: {message}")
    held = any(found.reason == "CanaryHeld" for found in sid.status.conditions)
    return None if state == "Ready" or held else message
