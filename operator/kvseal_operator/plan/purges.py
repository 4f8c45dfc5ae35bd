"""A resource's purges: which to create, which to advance and which to prune."""

from kvseal.core.keyring import Keyring
from kvseal_operator.api import names
from kvseal_operator.api.resources import CachePurge
from kvseal_operator.api.status import LastPurge
from kvseal_operator.manifests.purge import owed_purge, revision_purge
from kvseal_operator.plan.observed import name_of
from kvseal_operator.plan.plan import Plan
from kvseal_operator.plan.purge import Purging
from kvseal_operator.plan.rollout import may_run

HISTORY = 10
# Only a CachePurge ties a tenant's name to its label of that time, so the last of each stays.
TENANTS_KEPT = 200


def advance_purges(plan: Plan, ring: Keyring | None) -> None:
    open_ = [purge for purge in plan.observed.purges if not purge.status.outcome]
    open_.sort(key=lambda purge: (purge.metadata.creation_timestamp, purge.metadata.name))
    plan.purge_updates += [Purging(plan, purge, ring).advance() for purge in open_]


def create_purges(plan: Plan) -> None:
    existing = {purge.metadata.name: purge for purge in plan.observed.purges}
    unpurged = []
    for revision in plan.status.retired:
        wanted = revision_purge(plan.sid, revision.id)
        purge = existing.get(name_of(wanted))
        if not (purge and purge.status.outcome):
            unpurged.append(revision)
        if not purge and not may_run(plan.observed, revision.id):
            plan.children.append(wanted)
    owed = [purge for purge in plan.status.owed_purges if purge.name not in existing]
    plan.children += [owed_purge(plan.sid, purge) for purge in owed]
    plan.report(retired=unpurged, owed_purges=owed)


def keep_history(plan: Plan) -> None:
    ended = [purge for purge in plan.observed.purges if purge.status.outcome]
    ended.sort(key=lambda purge: (purge.status.completed_at, purge.metadata.name))
    ours = [purge for purge in ended if purge.metadata.labels.get(names.MANAGED_BY) == "kvseal"]
    last_of: dict[str, str] = {}
    for purge in reversed(ours):
        if purge.spec.tenant:
            last_of.setdefault(purge.spec.tenant, purge.metadata.name)
    proofs = list(last_of.values())[:TENANTS_KEPT]
    plan.deletions += [p.dump() for p in ours[:-HISTORY] if p.metadata.name not in proofs]
    if ended and _is_since_creation(plan, last := ended[-1]):
        plan.report(
            last_purge=LastPurge.model_validate(last.status.dump() | {"name": last.metadata.name})
        )


def _is_since_creation(plan: Plan, purge: CachePurge) -> bool:
    """An earlier resource of the same name may have left its records."""
    born, ended = plan.sid.metadata.creation_timestamp, purge.status.completed_at
    return bool(born and ended and ended > born)
