"""Gathering a report. Whatever cannot be had becomes a gap, and stops nothing else."""

import contextlib
from collections.abc import Iterator

from kvseal.core.errors import KvsealError
from kvseal.core.policy import Policy
from kvseal_operator.api.resources import CachePurge, SecureInferenceDeployment
from kvseal_operator.cluster.api import Api, path_of
from kvseal_operator.cluster.observe import purges_of
from kvseal_operator.cluster.switch import mounted
from kvseal_operator.evidence.audit_log import AuditLog
from kvseal_operator.evidence.document import Evidence, Section
from kvseal_operator.evidence.erasure import erasure
from kvseal_operator.evidence.findings import findings
from kvseal_operator.evidence.history import add_history
from kvseal_operator.evidence.pods import add_pods
from kvseal_operator.evidence.settings import add_settings
from kvseal_operator.evidence.store import add_scan

LIVE: tuple[Section, ...] = ("provenance", "keys", "lifetimes", "pods", "rejects", "store")
OPERATORS = "app.kubernetes.io/name=kvseal-operator"


@contextlib.contextmanager
def _or_missing(evidence: Evidence, *sections: Section) -> Iterator[None]:
    try:
        yield
    except KvsealError as error:
        for section in sections:
            evidence.lacks(section, str(error))


def read_operators(evidence: Evidence, api: Api, log: AuditLog) -> None:
    """As much of the log as the operator's present pods still have."""
    with _or_missing(evidence, "history"):
        for pod in api.list("Pod", None, labelSelector=OPERATORS):
            with _or_missing(evidence, "history"):
                log.read(api.text(f"{path_of(pod)}/log", {"container": "operator"}).split("\n"))


def gather(
    evidence: Evidence,
    api: Api,
    sid: SecureInferenceDeployment | None,
    log: AuditLog,
    *,
    tenant: str | None,
    scan_seconds: int | None,
) -> None:
    purges: list[CachePurge] | None = None
    with _or_missing(evidence, "history"):
        purges = purges_of(api, evidence.namespace, evidence.name)
    label = evidence.tenant_label
    labelled = [(purge, label if purge.spec.tenant == tenant else None) for purge in purges or ()]
    ended = add_history(evidence, log, sid, labelled)
    if sid:
        _gather_live(evidence, api, sid, tenant, scan_seconds)
    else:
        for section in LIVE:
            evidence.lacks(section, "the resource no longer exists", plain=True)
    if sid and tenant:
        evidence.erasure = erasure(evidence, sid, tenant, ended, purges)
    if evidence.erasure and not evidence.probe:
        evidence.not_needed["probe"] = "this tenant has left"
    elif not evidence.probe:
        evidence.lacks(
            "probe", "none was given; save `kvseal probe --json`, and pass --probe", plain=True
        )
    evidence.findings = list(findings(evidence))


def _gather_live(
    evidence: Evidence,
    api: Api,
    sid: SecureInferenceDeployment,
    tenant: str | None,
    scan_seconds: int | None,
) -> None:
    policy: Policy | None = None
    with _or_missing(evidence, "lifetimes"):
        _, policy = mounted(api, evidence.namespace, evidence.name)
    add_settings(evidence, sid, policy, tenant)
    with _or_missing(evidence, "pods", "rejects"):
        add_pods(evidence, api)
    status = sid.status
    if status.revision and not status.revision.store:
        stable = status.stable and status.stable.revision.store
        if stable or any(revision.store for revision in status.retired):
            why = "the store that this resource is leaving is not scanned; wait for its purge"
            evidence.lacks("store", why, plain=True)
        else:
            evidence.not_needed["store"] = "this resource keeps state in engine memory alone"
        return
    with _or_missing(evidence, "store"):
        if not scan_seconds:
            raise KvsealError("the scan was turned off with --no-scan")
        add_scan(evidence, api, sid, scan_seconds)
