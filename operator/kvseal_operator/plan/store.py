"""The store, as the pods find it, and the files that a Job needs to reach it as they do."""

import json

from kvseal.store.connect import named_files
from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.status import Frozen, Revision, StoreFiles, StoreRef, StoreStatus
from kvseal_operator.manifests import volumes
from kvseal_operator.plan.observed import StoreReport, label, name_of
from kvseal_operator.plan.plan import Plan
from kvseal_operator.plan.references import store_now

NEVER_ANSWERED = "StoreNeverAnswered"


def report_store(plan: Plan) -> None:
    """A store that fails is a warning and no obstacle, since it fails no inference."""
    revision, before = plan.status.revision, plan.sid.status
    if not (revision and revision.store):
        plan.report(store=None)
        return
    known = before.store if before.revision and before.revision.store == revision.store else None
    store = _state(_reports(plan, revision), known or StoreStatus(state="Unknown"))
    plan.report(store=store)
    if store.state == "NeverAnswered":
        advice = "check its address, its login and any network policy"
        message = f"the store has never answered ({store.error}); {advice}"
        plan.notice(NEVER_ANSWERED, message)
        if not (known and known.state == store.state):
            plan.warn(NEVER_ANSWERED, message)
    elif store.state == "Failing":
        plan.notice("StoreFailing", f"the store fails ({store.error}); pods recompute meanwhile")
    elif store.state == "Unused":
        plan.notice("StoreUnused", f"the store is left unused: {store.error}")


def _reports(plan: Plan, revision: Revision) -> list[StoreReport]:
    pods = [p for p in plan.observed.running_pods if label(p, names.REVISION) == revision.id]
    reports = map(plan.observed.reports.get, sorted(map(name_of, pods)))
    return [report.store for report in reports if report and report.store]


def _state(reports: list[StoreReport], known: StoreStatus) -> StoreStatus:
    """A new pod does not know that the store answered the pods before it, but status does."""
    if unused := next((report.unused for report in reports if report.unused), None):
        return StoreStatus(state="Unused", error=unused[:300])
    error = next((report.error for report in reports if report.error), None)
    answered = any(report.answered for report in reports)
    if not error:
        return StoreStatus(state="Answering") if answered else known
    ever = answered or known.state in ("Answering", "Failing")
    return StoreStatus(state="Failing" if ever else "NeverAnswered", error=error[:300])


def note_store_files(plan: Plan) -> None:
    """Keep `status.storeFiles` up to date. A store is purged after the spec has left it."""
    status = plan.status
    in_use = {one.store for one in plan.live_revisions} | {one.store for one in status.retired}
    files = {one.store: one for one in status.store_files if one.store in in_use}
    for live in filter(None, (status.stable, status.newest)):
        if (store := live.revision.store) and (url := _url(plan, store)):
            files[store] = _files(store, url, live.pod_template)
    plan.report(store_files=[one for one in files.values() if one.mounts])


def _url(plan: Plan, store: StoreRef) -> str | None:
    if not store.secret_name or store_now(plan.observed, None, store.secret_name) != store:
        return store.url
    return (plan.observed.secret_entry(store.secret_name, "url") or b"").decode(errors="replace")


def _files(store: StoreRef, url: str, template: Frozen) -> StoreFiles:
    """Only the mounts that hold a file which an option of the URL names."""
    paths, pod = named_files(url), json.loads(template.text)["spec"]
    mounts: list[Object] = [
        mount | {"readOnly": True}
        for mount in volumes.engine_of(pod)["volumeMounts"]
        if not mount["name"].startswith("kvseal-")
        and any(path.is_relative_to(mount["mountPath"]) for path in paths)
    ]
    return StoreFiles(
        store=store, mounts=mounts, volumes=volumes.mounted_by(mounts, pod["volumes"])
    )
