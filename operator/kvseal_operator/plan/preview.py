"""What the operator would do with a manifest, worked out by its own code, with no cluster."""

from datetime import UTC, datetime

from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.api.status import Report, Status
from kvseal_operator.manifests.common import Installation
from kvseal_operator.plan.digest import DIGEST
from kvseal_operator.plan.measure import Hashes, measurement, still_holds
from kvseal_operator.plan.observed import Observed
from kvseal_operator.plan.plan import Plan
from kvseal_operator.plan.policy import plan_policy
from kvseal_operator.plan.revision import adopt
from kvseal_operator.plan.rollout import plan_rollout

UNMEASURED = "0" * 64


class Effect(Report):
    new_revision: bool
    restarts_pods: bool
    cache_goes_cold: bool
    summary: str


def children(sid: SecureInferenceDeployment, installation: Installation) -> list[Object]:
    return _plan(sid, Status(), installation).children


def effect(
    old: SecureInferenceDeployment | None,
    new: SecureInferenceDeployment,
    installation: Installation,
) -> Effect:
    before = _plan(old, Status(), installation).status if old else Status()
    after = _plan(new, before, installation).status
    revised, restarted = (
        after.revision != before.revision,
        after.pod_template != before.pod_template,
    )
    cold = revised or after.generation != before.generation or not after.cache.enabled
    if not old:
        summary = "a new resource"
    elif revised:
        summary = "a new revision: pods restart, caches start cold, and the old revision is purged"
    elif restarted:
        summary = "pods restart, in the same revision"
    else:
        summary = "no pod restarts" if new.spec != old.spec else "the spec is unchanged"
    summary += "; caches go cold" if cold and not revised else ""
    return Effect(
        new_revision=revised, restarts_pods=restarted, cache_goes_cold=cold, summary=summary
    )


def _plan(sid: SecureInferenceDeployment, status: Status, installation: Installation) -> Plan:
    plan = Plan(Observed(sid), installation, datetime.fromtimestamp(0, UTC), status)
    model, digest = sid.spec.model, DIGEST.search(sid.spec.engine.image)
    # A pin that the old manifest lacked is taken to agree with what is running.
    known = status.revision
    if known and known.weights_sha256 == UNMEASURED:
        known = known.but(weights_sha256=model.weights_sha256 or UNMEASURED)
    if known and known.tokenizer_sha256 == UNMEASURED:
        known = known.but(tokenizer_sha256=model.tokenizer_sha256 or UNMEASURED)
    if known and status.revision and still_holds(plan, known):
        adopt(plan, status.revision)
    else:
        tokenizer = model.tokenizer_sha256 or UNMEASURED
        hashes = [Hashes(weights=pin or UNMEASURED, tokenizer=tokenizer) for pin in model.pins]
        adopt(
            plan, measurement(plan, hashes, digest[1] if digest else f"sha256:{UNMEASURED}", None)
        )
    plan_policy(plan, None)
    plan_rollout(plan)
    return plan
