"""A report that can be handed to one tenant.

It is built afresh from what is listed here, so nothing that is added elsewhere can get in. No
text that a person typed, or that another program said, is copied.
"""

from collections.abc import Iterator, Mapping

from kvseal.probe import Result
from kvseal_operator.api.model import EVERYONE
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.api.status import Revision, Status
from kvseal_operator.evidence.document import (
    Adapter,
    Counts,
    Draft,
    Event,
    Evidence,
    Gap,
    History,
    Keys,
    Lifetimes,
    Pod,
    Provenance,
)
from kvseal_operator.evidence.findings import findings
from kvseal_operator.plan.tenants import known_tenants

WITHHELD = "some of the evidence could not be gathered"
DOUBTED = "This tenant's name is not known: if it is misspelt, an empty section proves nothing."

STAMPS = ("id", "model", "commit", "weightsSha256", "tokenizerSha256", "engine", "imageDigest")
SETTINGS = ("ttl", "epoch", "enabled", "scope", "scrub", "batching")
OWN_SETTINGS = ("blocked", "cache", "scope")
PURGE = ("outcome", "all", "revision")
# Only of an event that is about this tenant alone. Any other's counts are everyone's.
OWN_DETAILS = ("tenant", "entriesDeleted", "blocksZeroed")
# Each event that a tenant may see: what to say of it, and which details to keep.
EVENTS: dict[str, tuple[str, tuple[str, ...]]] = {
    "RevisionCreated": ("a revision was made", (*STAMPS, "region", "zone", "replaces")),
    "Promoted": ("a revision went to every pod", ("revision",)),
    "CanaryAbandoned": ("a revision was abandoned", ("revision",)),
    "RolloutReverted": ("a rollout was reverted", ("revision",)),
    "KeyRotated": ("the sealing key was rotated", ("keyId", "previousKeyId")),
    "KeysReplaced": ("every key was replaced", ("keyId", "previousKeyId")),
    "KeyUnconfirmed": ("a pod had not confirmed a new key", ()),
    "PurgeVerified": ("cached state was deleted, and nothing older was left", PURGE),
    "PurgeNothingMatched": ("there was no cached state to delete", PURGE),
    "PurgeUnverified": ("some cached state may have been left to expire", PURGE),
    "CacheOff": ("caching was turned off", ()),
    "CacheOffConfirmed": ("every pod stopped caching and zeroed its blocks", ()),
    "CacheOn": ("caching was turned on again", ()),
    "PolicyChanged": ("the policy changed", SETTINGS),
    "IdentityChanged": ("the identity settings changed", ()),
    "IsolationFault": ("a pod failed a check of isolation, and left service", ()),
}


def for_tenant(whole: Evidence, sid: SecureInferenceDeployment, tenant: str) -> Evidence:
    """What the tenant may see of `whole`, whose counts and scan were gathered for its label."""
    pods = {pod.name: str(number) for number, pod in enumerate(whole.pods or (), start=1)}
    revisions = [
        _provenance(revision, sid.status, tenant)
        for revision in whole.provenance or ()
        if isinstance(revision, Revision)
    ]
    gaps = (Gap(section=g.section, why=g.why if g.plain else WITHHELD) for g in whole.missing)
    shown = Evidence(
        namespace=whole.namespace,
        name=whole.name,
        made_at=whole.made_at,
        period=whole.period,
        tenant_label=whole.tenant_label,
        erasure=whole.erasure,
        missing=list(dict.fromkeys(gaps)),
        not_needed=whole.not_needed,
        provenance=revisions or None,
        keys=whole.keys and _keys(whole.keys, sid),
        lifetimes=whole.lifetimes and _lifetimes(whole.lifetimes),
        pods=whole.pods and [_pod(pod, pods) for pod in whole.pods],
        history=whole.history and _history(whole.history, whole),
        rejects=whole.rejects and [_counts(counts, pods) for counts in whole.rejects],
        store=whole.store,
        probe=whole.probe and _probe(whole.probe, revisions),
    )
    shown.findings = list(findings(shown))
    proven = whole.erasure or (whole.store and whole.store.entries)
    if not (proven or tenant in known_tenants(sid.status)):
        shown.findings.append(DOUBTED)
    return shown


def _provenance(revision: Revision, status: Status, tenant: str) -> Provenance:
    adapters = [
        Adapter(name=adapter.name, weights_sha256=adapter.weights_sha256)
        for adapter in status.adapters.get(revision.id, ())
        if {tenant, EVERYONE} & set(adapter.tenants)
    ]
    listed = {name: getattr(revision, name) for name in Provenance.model_fields}
    draft = revision.draft and Draft(weights_sha256=revision.draft.weights_sha256)
    return Provenance(**listed | {"adapters": adapters, "draft": draft})


def _keys(keys: Keys, sid: SecureInferenceDeployment) -> Keys:
    managed = sid.spec.keys.secret_name
    return Keys(
        key_id=keys.key_id,
        in_use_since=keys.in_use_since,
        keyring_id=keys.keyring_id,
        rotation="when a secret manager's key changes" if managed else keys.rotation,
        derivation=keys.derivation,
        validation=keys.validation,
    )


def _lifetimes(policy: Lifetimes) -> Lifetimes:
    """No generation, which counts all purges, nor digest, which would confirm a guessed name."""
    return Lifetimes(
        ttl_seconds=policy.ttl_seconds,
        epoch_seconds=policy.epoch_seconds,
        scope=policy.scope,
        scrub=policy.scrub,
        batching=policy.batching,
        caching=policy.caching,
        generation=None,
        policy=None,
    )


def _pod(pod: Pod, numbers: Mapping[str, str]) -> Pod:
    return Pod(
        name=numbers[pod.name],
        revision=pod.revision,
        runtime=None,
        started_at=pod.started_at,
        key_id=pod.key_id,
        follows_policy=pod.follows_policy,
        fault=pod.fault and "it failed a check of isolation",
        worker_of=numbers.get(pod.worker_of or ""),
    )


def _counts(counts: Counts, numbers: Mapping[str, str]) -> Counts:
    return Counts(
        pod=numbers[counts.pod],
        rejects=counts.rejects,
        violations=counts.violations,
        self_tests_passed=counts.self_tests_passed,
        self_tests_failed=counts.self_tests_failed,
    )


def _probe(result: Result, revisions: list[Provenance]) -> Result:
    usable = {name for r in revisions for name in (r.model, *(one.name for one in r.adapters))}
    model = result.model if result.model in usable else "a model"
    return result.model_copy(update={"url": "the endpoint", "model": model})


def _history(history: History, whole: Evidence) -> History:
    return History(**{kind: list(_events(events, whole)) for kind, events in history})


def _events(events: list[Event], whole: Evidence) -> Iterator[Event]:
    label, policy = whole.tenant_label or "", None
    for event in events:
        if event.event not in EVENTS or event.details.get("tenant", label) != label:
            continue
        message, kept = EVENTS[event.event]
        details = _only(event.details, kept + (OWN_DETAILS if "tenant" in event.details else ()))
        if event.event == "PolicyChanged":
            own = _only(event.details.get("tenants"), (label,)).get(label)
            details |= {"tenants": {label: its}} if (its := _only(own, OWN_SETTINGS)) else {}
            # A change that leaves this tenant's view as it was is another tenant's business.
            if details == policy:
                continue
            policy = details
        yield Event(
            time=event.time, event=event.event, name=whole.name, message=message, details=details
        )


def _only(found: object, keys: tuple[str, ...]) -> Object:
    """These keys of what a saved line holds, which may be anything."""
    return {key: found[key] for key in keys if key in found} if isinstance(found, dict) else {}
