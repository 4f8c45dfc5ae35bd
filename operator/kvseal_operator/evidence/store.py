"""A live scan of the store's TTLs. A Job does it, so the store's login stays in the cluster."""

import json
import time

from pydantic import ValidationError

from kvseal.core.errors import KvsealError
from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.cluster.api import Api, path_of
from kvseal_operator.evidence.document import Evidence, StoreScan
from kvseal_operator.manifests.common import Installation
from kvseal_operator.manifests.jobs import SCANNER, scan_job
from kvseal_operator.plan.jobs import Failed, by_exits
from kvseal_operator.plan.observed import name_of
from kvseal_operator.plan.trouble import trouble

PROXY_SETTINGS = ("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY")


def add_scan(evidence: Evidence, api: Api, sid: SecureInferenceDeployment, patience: int) -> None:
    revision, template, policy = sid.status.revision, sid.status.pod_template, evidence.lifetimes
    if not (revision and revision.store and template and policy):
        raise KvsealError("there is no revision, or no policy to hold its entries against")
    installation = _installation(json.loads(template.text))
    wanted = scan_job(sid, revision.store, evidence.tenant_label, policy.ttl_seconds, installation)
    wanted["spec"]["activeDeadlineSeconds"] = patience
    job = api.create(wanted)
    try:
        evidence.store = StoreScan.model_validate(_outcome(api, job, patience))
    except ValidationError:
        raise KvsealError("the scan's report is malformed") from None
    finally:
        api.unless_gone("DELETE", path_of(job), {"propagationPolicy": "Background"})


def _installation(template: Object) -> Installation:
    """As the chart had it when the serving pods were made."""
    gate = next(one for one in template["spec"]["containers"] if one["name"] == "gate")
    env = {entry["name"]: entry.get("value", "").replace("$$", "$") for entry in gate["env"]}
    return Installation(
        runtime_image=template["metadata"]["annotations"][names.RUNTIME],
        pull_secrets=tuple(pull["name"] for pull in template["spec"]["imagePullSecrets"]),
        assigned_user_ids="runAsGroup" not in template["spec"]["securityContext"],
        ca_bundle=env.get("SSL_CERT_FILE"),  # a Job needs to know only that there is one
        proxy_env={name: env[name] for name in PROXY_SETTINGS if name in env},
    )


def _outcome(api: Api, job: Object, patience: int) -> Object:
    deadline, note = time.monotonic() + patience, "it has no pod"
    its_pods = f"batch.kubernetes.io/job-name={name_of(job)}"
    while time.monotonic() < deadline:
        for pod in api.list("Pod", job["metadata"]["namespace"], labelSelector=its_pods):
            if isinstance(state := by_exits(job, pod), Failed):
                raise KvsealError(state.cause)
            if state:
                return state.reports[SCANNER]
            obstacle = trouble(pod)
            note = obstacle.message if obstacle else "its pod has not ended"
        time.sleep(0.25)
    raise KvsealError(f"the scan's Job did not report within {patience} s: {note}")
