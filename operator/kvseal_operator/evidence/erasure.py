"""The verdict on a tenant that has left: whether its cached data is gone."""

from collections.abc import Sequence
from datetime import UTC
from itertools import takewhile

from kvseal_operator.api.resources import CachePurge, SecureInferenceDeployment
from kvseal_operator.evidence.document import Erasure, Event, Evidence
from kvseal_operator.plan.keys import REPLACED
from kvseal_operator.plan.tenants import known_tenants

UNVERIFIED = "PurgeUnverified"
# In the message of a purge whose tenant may be misspelt.
UNKNOWN_NAME = "no such tenant"


def erasure(
    evidence: Evidence,
    sid: SecureInferenceDeployment,
    tenant: str,
    ended: Sequence[Event],
    purges: Sequence[CachePurge] | None,
) -> Erasure | None:
    """None for a tenant that can still send requests, or whose name may be misspelt.

    `ended` are the purges that concern the tenant, oldest first, whatever the report's period.
    `purges` are the resource's CachePurges, or None if they could not be listed.
    """
    own = [event for event in ended if "tenant" in event.details]
    if not (_has_left(sid, tenant) and _is_real(sid, tenant, own)):
        return None
    # Leaving always brings a purge, of the tenant or of all, so the last of these is no earlier.
    covering = [event for event in ended if event in own or event.details.get("all")]
    if doubt := _doubt(evidence, sid, tenant, covering, purges):
        return Erasure(gone=False, verdict=f"This tenant's cached data may not be gone: {doubt}.")

    proof = own[-1] if own and own[-1].event != UNVERIFIED else covering[-1]
    sentences = [
        "This tenant's cached data is gone.",
        f"A purge that ended at {proof.time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC left none of it,"
        " and the tenant can send no more requests.",
    ]
    if evidence.store:
        sentences.append("A new scan of the store found none. The store's backups are not covered.")
    return Erasure(gone=True, verdict=" ".join(sentences), purged_at=proof.time)


def _has_left(sid: SecureInferenceDeployment, tenant: str) -> bool:
    keyless = bool(sid.spec.identity.api_keys) and tenant not in sid.status.tenants
    return keyless or tenant in sid.status.cache.blocked_tenants


def _is_real(sid: SecureInferenceDeployment, tenant: str, own: Sequence[Event]) -> bool:
    """Whether the name is a tenant's. Status forgets one that has left, and its purge does not."""
    return tenant in known_tenants(sid.status) or any(
        event.event != UNVERIFIED and UNKNOWN_NAME not in event.message for event in own
    )


def _doubt(
    evidence: Evidence,
    sid: SecureInferenceDeployment,
    tenant: str,
    covering: Sequence[Event],
    purges: Sequence[CachePurge] | None,
) -> str | None:
    if purges is None:
        return "the purges could not be listed"
    waiting = [owed.tenant for owed in sid.status.owed_purges]
    waiting += [p.spec.tenant for p in purges if not (p.status.outcome or p.spec.revision)]
    if {tenant, None} & set(waiting):
        return "a purge has not ended yet"
    if not covering:
        return "no purge of it is on record"
    if covering[-1].event == UNVERIFIED:
        return "the last purge of it could not be verified"
    # A purge by name misses what lies under the labels of an earlier keyring.
    of_all = [event for event in reversed(covering) if event.details.get("all")]
    unverified = takewhile(lambda event: event.event == UNVERIFIED, of_all)
    if any(event.details.get("reason") == REPLACED for event in unverified):
        return "no purge of everything has been verified since the keyring was replaced"
    if evidence.store and evidence.store.entries:
        return f"the store holds entries of its own: {evidence.store.entries}"
    return None
