"""`kubectl kvseal tenants`: from the label in an alert to a name, and back."""

import argparse
import base64
import re
import sys

from kvseal.core.boundary import tenant_label
from kvseal.core.errors import KvsealError
from kvseal.core.keyring import Keyring
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.kubectl.command import (
    Commands,
    Target,
    cluster_flags,
    command,
    printable,
    show,
    table,
)
from kvseal_operator.kubectl.files import read_text
from kvseal_operator.manifests.mounted import KEYRING_FILE, keys_name
from kvseal_operator.plan.tenants import known_tenants, named_tenants, why_unknown


def add_commands(commands: Commands) -> None:
    parser = command(commands, "tenants", "match tenants' names with their labels", _tenants)
    parser.add_argument("name", metavar="NAME", help="the SecureInferenceDeployment")
    parser.add_argument("wanted", metavar="TENANT_OR_LABEL", nargs="*", help="by default, all")
    parser.add_argument("--names", metavar="FILE", help="more names to try, one a line")
    cluster_flags(parser)


def doubt_about(sid: SecureInferenceDeployment, tenant: str) -> str | None:
    """Why the name may be misspelt, in words that are safe for a terminal."""
    if tenant in known_tenants(sid.status):
        return None
    return printable(why_unknown(sid, sid.status, tenant))


def warn_if_unknown(sid: SecureInferenceDeployment, tenant: str) -> None:
    """Warn of a name that may be misspelt, and go on: a removed tenant may still have state."""
    if doubt := doubt_about(sid, tenant):
        print(f"warning: {doubt}", file=sys.stderr)


def keyring_of(target: Target) -> Keyring:
    if not (secret := target.api.get("Secret", target.namespace, keys_name(target.name))):
        raise KvsealError(f"{target.name} has no keyring yet")
    return Keyring.loads(base64.b64decode(secret.get("data", {}).get(KEYRING_FILE, "")))


def names_by_label(
    sid: SecureInferenceDeployment, ring: Keyring, names_file: str | None
) -> dict[str, str]:
    """Every tenant that the resource knows of, and those in the file."""
    listed = map(str.strip, read_text(names_file).splitlines()) if names_file else ()
    known = {
        *known_tenants(sid.status),
        *named_tenants(sid),
        *sid.status.cache.disabled_tenants,
        *listed,
    } - {""}
    return {tenant_label(ring, name): name for name in known}


def _tenants(args: argparse.Namespace) -> None:
    target = Target(args)
    sid = target.read()
    ring = keyring_of(target)
    by_label = names_by_label(sid, ring, args.names)
    known = set(by_label.values())

    rows = []
    for wanted in args.wanted or sorted(known):
        if wanted not in by_label and wanted not in known and re.fullmatch("[0-9a-f]{16}", wanted):
            raise KvsealError(
                f"no known tenant has the label {wanted}; pass more names with --names. "
                "Labels from before an emergency rotation cannot be traced"
            )
        name = by_label.get(wanted, wanted)
        if args.wanted and sid.spec.identity.api_keys:
            warn_if_unknown(sid, name)
        rows.append((name, tenant_label(ring, name)))
    data = [{"tenant": name, "label": label} for name, label in rows]
    show(args, lambda: data, table([("TENANT", "LABEL"), *rows]))
