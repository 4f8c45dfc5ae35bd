"""Revisions: whatever changes the KV that a pod computes, or where it goes, makes a new one."""

import json

from kvseal.core.keyring import Keyring
from kvseal_operator.api import names, review
from kvseal_operator.api.status import Frozen, Measurement, Revision, Snapshot
from kvseal_operator.manifests import admin_token
from kvseal_operator.plan import revert
from kvseal_operator.plan.config_maps import config_maps_digest, make_copies
from kvseal_operator.plan.draft import (
    draft_revision,
    draft_template,
    has_template,
    is_same,
    template_digest,
)
from kvseal_operator.plan.dry_run import passes_dry_run
from kvseal_operator.plan.measure import measure
from kvseal_operator.plan.plan import Plan
from kvseal_operator.plan.references import all_present


def plan_revision(plan: Plan, ring: Keyring | None) -> None:
    """Until a spec is known to be good, the revision before it stays, and keeps serving."""
    revert.forget_departed(plan)
    if refused := review.refusals(plan.sid.spec):
        plan.stall("SettingRefused", "; ".join(refused))
    elif missing := plan.sid.spec.model.missing_tenants():
        plan.stall("AdapterTenantsMissing", "; ".join(missing))
    elif all_present(plan):
        _note_config_maps(plan)
        revert.follow_revert(plan)
        measured, copied = measure(plan), make_copies(plan)
        if measured and copied and ring and _may_start(plan, draft_revision(plan, measured)):
            adopt(plan, measured, ring)


def _may_start(plan: Plan, draft: Revision) -> bool:
    """The template that pods are made from already needs no dry run."""
    newest = plan.status.newest
    known = newest and is_same(draft, newest.revision) and has_template(plan.sid.spec, newest)
    return known or passes_dry_run(plan, draft)


def adopt(plan: Plan, measured: Measurement, ring: Keyring | None = None) -> None:
    before, draft = plan.status.newest, draft_revision(plan, measured)
    if before and is_same(draft, before.revision):
        revision = before.revision
    else:
        revision = _succeed(plan, before, draft)
    _promote(plan, revision)
    inputs = template_digest(plan.sid.spec, revision)
    if not (before and before.pod_template.inputs == inputs):
        token = admin_token.derive(ring, revision.id) if ring else None
        text = json.dumps(draft_template(plan, revision, token), separators=(",", ":"))
        plan.report(pod_template=Frozen(inputs=inputs, text=text))
        if before:
            revert.remember(plan, before)


def _note_config_maps(plan: Plan) -> None:
    """A stored revision may have no digest of them. It gets today's, so that no pod restarts."""

    def noted(known: Snapshot) -> Snapshot:
        if known.revision.config_maps or not has_template(plan.sid.spec, known):
            return known
        return known.but(revision=known.revision.but(config_maps=config_maps_digest(plan)))

    if newest := plan.status.newest:
        stable = plan.status.stable
        plan.report(revision=noted(newest).revision, stable=stable and noted(stable))


def _succeed(plan: Plan, before: Snapshot | None, draft: Revision) -> Revision:
    meta, replaced = plan.sid.metadata, before and before.revision.id
    # No id comes twice: a rollback to a revision that has left is a new one, and starts cold.
    revision = draft.but(id=names.digest(meta.uid, meta.resource_version, replaced, draft.dump()))
    facts = revision.dump() | {"replaces": replaced}
    plan.record("RevisionCreated", f"revision {revision.id} serves {revision.model}", **facts)
    plan.report(revision=revision)
    if before and plan.sid.spec.rollout.canary and not plan.status.stable:
        plan.report(stable=before)
    elif before:
        plan.retire(before.revision)
    return revision


def _promote(plan: Plan, revision: Revision) -> None:
    promoted, _, reason = plan.sid.metadata.annotations.get(names.PROMOTED, "").partition(" ")
    if (stable := plan.status.stable) and (
        promoted == revision.id or not plan.sid.spec.rollout.canary
    ):
        plan.record(
            "Promoted",
            f"revision {revision.id} goes to every pod",
            revision=revision.id,
            why=reason,
        )
        plan.retire(stable.revision)
        plan.report(stable=None)
        revert.remember(plan, stable)
