"""`kubectl kvseal cache on|off`: the kill switch."""

import argparse
import json
import sys
import time

from kvseal.core.errors import KvsealError
from kvseal_operator.api import names
from kvseal_operator.api.spelling import suggestion
from kvseal_operator.kubectl.command import Commands, Target, change_flags, command, nonempty, table
from kvseal_operator.kubectl.requests import UNSEEN
from kvseal_operator.kubectl.tenants import doubt_about
from kvseal_operator.plan.switch import annotated_tenants, tenants_off, why_all_off

# How long the operator gets to vouch for a name. It may be down.
VOUCH_SECONDS = 10


def add_commands(commands: Commands) -> None:
    cache = commands.add_parser("cache", help="turn caching off or on, with no restart")
    switch = cache.add_subparsers(metavar="on|off", required=True)
    off = command(switch, "off", "stop all reuse; this works without the operator", _off)
    on = command(switch, "on", "resume caching, from cold", _on)
    for parser in (off, on):
        parser.add_argument("--tenant", type=nonempty, help="for this tenant alone")
        change_flags(parser, needs_reason=parser is off)


def _annotate(target: Target, tenant: str | None, reason: str | None) -> None:
    """With a reason, off. Without, on."""
    sid = target.read()
    if tenant is None:
        target.annotate({names.CACHE_DISABLED: reason})
        return
    if (off := annotated_tenants(sid.metadata.annotations)) is None:
        raise KvsealError(f"{why_all_off(sid)}, so caching is off for all; mend or remove it")
    off = {name: why for name, why in (off | {tenant: reason or ""}).items() if why}
    # Versioned, or two people switching two tenants at once could undo each other.
    target.annotate(
        {names.TENANTS_DISABLED: json.dumps(off) if off else None},
        resourceVersion=sid.metadata.resource_version,
    )


def _off(args: argparse.Namespace) -> None:
    from kvseal_operator.cluster import switch

    target = Target(args)
    switch.retrying(lambda: _annotate(target, args.tenant, args.reason))
    switch.turn_off(target.api, target.namespace, target.name, args.tenant)

    def progress() -> str | None:
        known = target.read().status.cache
        behind = switch.still_caching(target.api, target.namespace, target.name, known)
        return f"waiting for {', '.join(behind)}" if behind else None

    target.wait(progress)
    if args.tenant:
        _require_known(target, args.tenant)
    target.conclude(
        "every running pod has stopped caching and zeroed its blocks", "caching turned off"
    )


def _require_known(target: Target, tenant: str) -> None:
    """The switch is thrown first, whatever the name. Only then is a doubtful one an error."""
    deadline = time.monotonic() + VOUCH_SECONDS
    while doubt := doubt_about(sid := target.read(), tenant):
        checked = sid.status.cache.confirmed and tenant in sid.status.cache.disabled_tenants
        late = time.monotonic() > deadline
        if checked or (late and sid.spec.identity.api_keys):
            raise KvsealError(f"caching is off for that name, but {doubt}")
        if late:
            print("warning: the operator has not checked that name's spelling", file=sys.stderr)
            return
        time.sleep(0.2)


def _on(args: argparse.Namespace) -> None:
    from kvseal_operator.cluster import switch

    target = Target(args)
    sid = target.read()
    off = {*tenants_off(sid), *sid.status.cache.disabled_tenants}
    if args.tenant and args.tenant not in off and (doubt := doubt_about(sid, args.tenant)):
        near = table([[suggestion(args.tenant, off)]])
        raise KvsealError(f"caching is not off for that name{near or f', and {doubt}'}")
    switch.retrying(lambda: _annotate(target, args.tenant, None))
    sid = target.read()
    if why := why_all_off(sid) or tenants_off(sid).get(args.tenant):
        raise KvsealError(f"caching is still off: {why}")

    def progress() -> str | None:
        cache = target.read().status.cache
        if not cache.enabled or args.tenant in cache.disabled_tenants:
            return UNSEEN
        # `cache off` writes the policy itself, so status may never have shown it off.
        if switch.mounted(target.api, target.namespace, target.name)[1].digest != cache.policy:
            return UNSEEN
        return None if cache.confirmed else f"waiting for {', '.join(cache.unconfirmed_pods)}"

    target.wait(progress)
    target.conclude("caching is on, under a new generation", "asked the operator to resume caching")
