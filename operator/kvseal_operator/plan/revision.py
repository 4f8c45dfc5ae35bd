"""Revisions: whatever changes the KV that a pod computes, or where it goes, makes a new one."""

import json
from collections.abc import Iterator, Set

from kvseal.core.keyring import Keyring
from kvseal_operator.api import names, review
from kvseal_operator.api.spec import Spec
from kvseal_operator.api.status import NO_REGION, Frozen, Measurement, Revision, Stable
from kvseal_operator.manifests import admin_token
from kvseal_operator.manifests.pod import pod_template
from kvseal_operator.plan.measure import measure
from kvseal_operator.plan.plan import Plan
from kvseal_operator.plan.references import all_present, store_now


def plan_revision(plan: Plan, ring: Keyring | None) -> None:
    """Until a spec is known to be good, the revision before it stays, and keeps serving."""
    if refused := review.refusals(plan.sid.spec):
        plan.stall("SettingRefused", "; ".join(refused))
    elif missing := plan.sid.spec.model.missing_tenants():
        plan.stall("AdapterTenantsMissing", "; ".join(missing))
    elif all_present(plan) and (measured := measure(plan)) and ring:
        adopt(plan, measured, ring)


def adopt(plan: Plan, measured: Measurement, ring: Keyring | None = None) -> None:
    present, stable = plan.status.revision, plan.status.stable
    draft = _draft(plan, measured)
    if present and stable and _same(draft, stable.revision):
        # The stable pods never stopped, so going back to them needs no new revision.
        plan.record(
            "CanaryAbandoned", f"back to revision {stable.revision.id}", revision=present.id
        )
        plan.retire(present)
        plan.report(revision=stable.revision, pod_template=stable.pod_template, stable=None)
    elif not (present and _same(draft, present)):
        _succeed(plan, draft)

    assert plan.status.revision  # noqa: S101
    _promote(plan, plan.status.revision)
    _freeze(plan, plan.status.revision, ring)


def _draft(plan: Plan, measured: Measurement) -> Revision:
    spec, store = plan.sid.spec, plan.sid.spec.cache.store
    return Revision(
        **{field: getattr(measured, field) for field in Measurement.model_fields},
        id="",
        model=spec.model.served_name,
        engine=spec.engine.type,
        region=spec.region or measured.node_region or NO_REGION,
        zone=spec.zone,
        settings=_settings(spec),
        store=store_now(plan.observed, store.url, store.secret_name) if store else None,
    )


def _same(draft: Revision, known: Revision) -> bool:
    return draft.but(id=known.id, measured_at=known.measured_at) == known


def _succeed(plan: Plan, draft: Revision) -> None:
    old, template = plan.status.revision, plan.status.pod_template
    # The id that it replaces is its nonce: a rollback is a new revision, and starts cold.
    revision = draft.but(id=names.digest(plan.sid.metadata.uid, old and old.id, draft.dump()))
    facts = revision.dump() | {"replaces": old and old.id}
    plan.record("RevisionCreated", f"revision {revision.id} serves {revision.model}", **facts)
    plan.report(revision=revision)
    if old and template and plan.sid.spec.rollout.canary and not plan.status.stable:
        plan.report(stable=Stable(revision=old, pod_template=template))
    elif old:
        plan.retire(old)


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


def _freeze(plan: Plan, revision: Revision, ring: Keyring | None) -> None:
    """The template is made anew only when the spec gives cause, never for a new operator or key."""
    spec = plan.sid.spec
    inputs = names.digest(
        revision.id,
        [part.chosen() for part in (spec.engine, spec.gate, spec.pod_template)],
        [spec.model.credentials_secret_name, spec.model.cache_claim_name],
        [spec.region, spec.rollout.drain_timeout],
    )
    if not plan.status.pod_template or plan.status.pod_template.inputs != inputs:
        token = admin_token.derive(ring, revision.id) if ring else None
        template = pod_template(plan.sid, revision, plan.installation, token)
        plan.report(
            pod_template=Frozen(inputs=inputs, text=json.dumps(template, separators=(",", ":")))
        )


def _settings(spec: Spec) -> str:
    engine, kind = spec.engine, spec.engine.kind
    args = list(_weighty(engine.args, kind.harmless_flags))
    env = {one.name: one.chosen() for one in engine.env if one.name not in kind.harmless_env}
    mounts = [mount.chosen() for mount in engine.volume_mounts]
    # Under another Secret, the same name may be another tenant, while old pods still serve.
    return names.digest(engine.type, args, env, mounts, spec.identity.secret_name)


def _weighty(args: list[str], harmless: Set[str]) -> Iterator[str]:
    words = iter(args)
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag not in harmless:
            yield word
        elif not equals:
            next(words, None)
