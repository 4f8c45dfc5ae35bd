"""Who may use each adapter. Pods follow it live, and each revision has its own list."""

import json

from kvseal.gate.adapters import digest_of
from kvseal_operator.api import names
from kvseal_operator.api.model import EVERYONE
from kvseal_operator.api.names import Object
from kvseal_operator.api.status import AdapterAccess, MeasuredAdapter
from kvseal_operator.manifests.mounted import adapter_tenants, adapters_file
from kvseal_operator.manifests.pod import restricts_adapters
from kvseal_operator.plan.observed import PodReport, label, name_of
from kvseal_operator.plan.plan import Plan

UNENFORCED = "AdapterTenantsUnenforced"


def follow_adapters(plan: Plan) -> dict[str, str]:
    """Bring `status.adapters` up to date, and return the files that say the same to pods."""
    status, before = plan.status, plan.status.adapters
    access = {old.id: before[old.id] for old in status.retired if old.id in before}
    for revision in plan.live_revisions:
        # An adapter is nobody's until a spec gives it to somebody.
        closed = [AdapterAccess(**dict(one), tenants=[]) for one in revision.adapters]
        access[revision.id] = before.get(revision.id, closed)
    access = {
        revision: [_updated(plan, adapter) for adapter in adapters]
        for revision, adapters in access.items()
        if adapters
    }
    plan.report(adapters=access)
    if any(access[revision] != before[revision] for revision in access.keys() & before.keys()):
        plan.report(cache=status.cache.but(changed_at=plan.now, confirmed=False))
        plan.record("AdapterTenantsChanged", "the tenants of an adapter changed")
    _report_unenforced(plan)
    return {adapters_file(revision): adapter_tenants(its) for revision, its in access.items()}


def has_adapters(plan: Plan, pod: Object, report: PodReport) -> bool:
    """Whether a pod has loaded its revision's list, if it follows one."""
    adapters = plan.status.adapters.get(label(pod, names.REVISION) or "")
    if not (adapters and restricts_adapters(pod)):
        return True
    return report.adapters == digest_of(adapter_tenants(adapters).encode())


def _updated(plan: Plan, adapter: AdapterAccess) -> AdapterAccess:
    """An adapter that the spec has replaced or dropped keeps the tenants that it had."""
    tenants = _tenants_in_spec(plan, adapter)
    return adapter if tenants is None else adapter.but(tenants=sorted(set(tenants)))


def _tenants_in_spec(plan: Plan, adapter: MeasuredAdapter) -> list[str] | None:
    for wanted in plan.sid.spec.model.adapters:
        same_source = (wanted.name, wanted.uri) == (adapter.name, adapter.uri)
        if same_source and wanted.sha256 in (None, adapter.weights_sha256):
            return wanted.tenants
    return None


def _report_unenforced(plan: Plan) -> None:
    """A new operator restarts no pod, and a pod from before the setting knows nothing of it."""
    status = plan.status
    restricted = {
        revision
        for revision, adapters in status.adapters.items()
        if any(EVERYONE not in adapter.tenants for adapter in adapters)
    }
    pods = [
        name_of(pod)
        for pod in plan.observed.serving_pods
        if label(pod, names.REVISION) in restricted and not restricts_adapters(pod)
    ]
    if pods:
        plan.notice(UNENFORCED, f"any tenant can use every adapter on {', '.join(pods[:10])}")
    template = status.pod_template if status.revision and status.revision.id in restricted else None
    if template and not restricts_adapters(json.loads(template.text)):
        restart = f"kubectl kvseal restart {plan.sid.metadata.name}"
        plan.stall(UNENFORCED, f"the pods ignore adapters' tenants until you run `{restart}`")
