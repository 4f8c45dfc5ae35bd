"""What a spec refers to. All of it is in the resource's own namespace."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import parse_qs

from kvseal_operator.api import names
from kvseal_operator.api.spec import Spec
from kvseal_operator.api.status import StoreRef
from kvseal_operator.manifests import volumes
from kvseal_operator.plan.observed import Observed
from kvseal_operator.plan.plan import Plan

# Users' Secrets, ConfigMaps and claims are not watched, so one that is missing is looked for again.
RECHECK = timedelta(seconds=5)


@dataclass(frozen=True)
class Reference:
    field: str
    kind: str
    name: str
    entries: tuple[str, ...] = ()
    may_be_empty: bool = False
    """Of its entries."""
    optional: bool = False


def references(spec: Spec) -> list[Reference]:
    identity, store = spec.identity, spec.cache.store
    proof = ("jwks.json",) if identity.jwt else ("keys",) if identity.header else ()
    secrets = [
        ("identity", identity.secret_name, proof),
        ("cache.store.secretName", store and store.secret_name, ("url",)),
        ("keys.secretName", spec.keys.secret_name, ("key",)),
        ("model.credentialsSecretName", spec.model.credentials_secret_name, ()),
        ("gate.tlsSecretName", spec.gate.tls_secret_name, ("tls.crt", "tls.key")),
    ]
    return [
        *(Reference(field, "Secret", name, entries) for field, name, entries in secrets if name),
        *(Reference("model", "PersistentVolumeClaim", name) for name in spec.model.claims),
        *_engine_references(spec),
    ]


def _engine_references(spec: Spec) -> Iterator[Reference]:
    for entry in spec.engine.env:
        if source := entry.value_from and entry.value_from.secret_key_ref:
            field = f"engine.env[{entry.name}]"
            optional = bool(source.optional)
            yield Reference(
                field, "Secret", source.name, (source.key,), may_be_empty=True, optional=optional
            )
    for one in volumes.sources_in(spec):
        yield Reference(
            f"podTemplate.spec.volumes[{one.volume}]",
            one.kind,
            one.selection.name,
            tuple(item.key for item in one.selection.items or ()),
            may_be_empty=True,
            optional=bool(one.selection.optional),
        )


def all_present(plan: Plan) -> bool:
    missing = [
        f"spec.{wanted.field} names the {wanted.kind} {wanted.name}, which {lack}"
        for wanted in references(plan.sid.spec)
        if not wanted.optional and (lack := _lack(plan.observed, wanted))
    ]
    if missing:
        plan.stall("NotFound", "; ".join(missing))
        plan.wake_at(plan.now + RECHECK)
    return not missing


def _lack(observed: Observed, wanted: Reference) -> str | None:
    if not (found := observed.named.get((wanted.kind, wanted.name))):
        return "does not exist; create it"
    entries = found.get("data", {}) | found.get("binaryData", {})
    for key in wanted.entries:
        if key not in entries or not (entries[key] or wanted.may_be_empty):
            return f"has no entry {key}; add it"
    return None


def store_now(observed: Observed, url: str | None, secret_name: str | None) -> StoreRef:
    """A new password is the same store. Another host or database is not."""
    secret_url = observed.secret_entry(secret_name, "url") if secret_name else None
    if not secret_url:
        return StoreRef(url=url, secret_name=secret_name)
    text = re.sub(r"(?<=//).*@", "", secret_url.decode(errors="replace").strip())
    place, _, options = text.partition("?")
    database = parse_qs(options).get("db", ())
    return StoreRef(secret_name=secret_name, location=names.digest(place, *database))


def held_claims(observed: Observed) -> dict[str, str]:
    """The spec's claims that a running pod keeps from other nodes or pods, each with its mode."""
    mounted = {
        volume.get("persistentVolumeClaim", {}).get("claimName")
        for pod in observed.running_pods
        for volume in pod["spec"].get("volumes", ())
    }
    held = {}
    for wanted in references(observed.sid.spec):
        if wanted.kind == "PersistentVolumeClaim" and wanted.name in mounted:
            claim = observed.named.get((wanted.kind, wanted.name), {})
            modes = claim.get("spec", {}).get("accessModes")
            if modes and all(mode.startswith("ReadWriteOnce") for mode in modes):
                held[wanted.name] = modes[0]
    return held


def claim_advice(observed: Observed) -> str:
    """Why a pod that needs the spec's claims might wait for them for ever."""
    for name, mode in held_claims(observed).items():
        return f" The claim {name} is {mode}, so a new pod cannot mount it on another node."
    return ""
