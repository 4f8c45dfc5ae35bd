"""The revision and the pod template that a spec asks for, before either is adopted."""

from collections.abc import Iterator, Set

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.spec import Spec
from kvseal_operator.api.status import NO_REGION, Measurement, Revision, Snapshot
from kvseal_operator.manifests import replica
from kvseal_operator.manifests.config_maps import mount_copies
from kvseal_operator.manifests.disk import ask_for_room
from kvseal_operator.manifests.pod import pod_template
from kvseal_operator.plan.config_maps import config_maps_digest
from kvseal_operator.plan.plan import Plan
from kvseal_operator.plan.references import store_now


def draft_revision(plan: Plan, measured: Measurement) -> Revision:
    """It has no id yet."""
    spec, store = plan.sid.spec, plan.sid.spec.cache.store
    return Revision(
        **{field: getattr(measured, field) for field in Measurement.model_fields},
        id="",
        model=spec.model.served_name,
        engine=spec.engine.type,
        region=spec.region or measured.node_region or NO_REGION,
        zone=spec.zone,
        settings=_settings(spec),
        config_maps=config_maps_digest(plan),
        store=store_now(plan.observed, store.url, store.secret_name) if store else None,
    )


def is_same(draft: Revision, known: Revision) -> bool:
    return draft.but(id=known.id, measured_at=known.measured_at) == known


def draft_template(plan: Plan, revision: Revision, token: str | None = None) -> Object:
    template = pod_template(plan.sid, revision, plan.installation, token)
    mount_copies(plan.sid, template["spec"], plan.observed.named)
    ask_for_room(template["spec"], plan.sid.spec.model, revision)
    if (count := plan.sid.spec.engine.nodes) > 1:
        replica.spread(template, count, template_digest(plan.sid.spec, revision))
    return template


def template_digest(spec: Spec, revision: Revision) -> str:
    """Of what a template is made from. A new operator or key does not change it."""
    return names.digest(
        revision.id,
        [part.chosen() for part in (spec.engine, spec.gate, spec.pod_template)],
        [spec.model.credentials_secret_name, spec.model.cache_claim_name, *spec.model.aliases],
        [spec.region, spec.rollout.drain_timeout],
    )


def has_template(spec: Spec, known: Snapshot) -> bool:
    """Whether its template is the one that the spec asks of its revision."""
    return known.pod_template.inputs == template_digest(spec, known.revision)


def _settings(spec: Spec) -> str:
    engine, kind = spec.engine, spec.engine.kind
    args = list(_weighty(engine.args, kind.harmless_flags))
    env = {one.name: one.chosen() for one in engine.env if one.name not in kind.harmless_env}
    mounts = [mount.chosen() for mount in engine.volume_mounts]
    mounted = {mount.name for mount in engine.volume_mounts}
    # An image volume is named by its digest, so its contents are known.
    images = [
        v.chosen() for v in spec.pod_template.spec.volumes or () if v.image and v.name in mounted
    ]
    nodes = [engine.nodes] if engine.nodes > 1 else []
    # Under another Secret, the same name may be another tenant, while old pods still serve.
    return names.digest(engine.type, args, env, mounts, spec.identity.secret_name, *images, *nodes)


def _weighty(args: list[str], harmless: Set[str]) -> Iterator[str]:
    words = iter(args)
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag not in harmless:
            yield word
        elif not equals:
            next(words, None)
