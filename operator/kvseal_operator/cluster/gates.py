"""Asking each pod's gate what it has loaded, and having its kubelet refresh that."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import urllib3

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.cluster.api import Api, ApiError, path, path_of
from kvseal_operator.manifests import admin_token, replica
from kvseal_operator.manifests.pod import ADMIN_PORT
from kvseal_operator.plan.observed import PodReport, name_of

TIMEOUT = 2
PARALLEL = 32
# Room for counts by tenant, with as many tenants as a Secret can hold.
MAX_BYTES = 8 << 20


def ask_gates(api: Api, pods: list[Object]) -> dict[str, PodReport]:
    with ThreadPoolExecutor(PARALLEL) as pool:
        reports = zip(pods, pool.map(lambda pod: _ask(api, pod), pods), strict=True)
        return {name_of(pod): report for pod, report in reports if report}


def nudge(api: Api, namespace: str, pods: list[str], now: datetime) -> None:
    """These pods, and the workers of each."""
    patch = {"metadata": {"annotations": {names.NUDGED: now.isoformat()}}}

    def send(pod: str) -> Object | None:
        return api.unless_gone("PATCH", path("Pod", namespace, pod), patch)

    with ThreadPoolExecutor(PARALLEL) as pool:
        leaders = filter(None, pool.map(send, pods))
        list(pool.map(send, [name for pod in leaders for name in replica.worker_names(pod)]))


def by_proxy(api: Api, pod: Object, page: str, timeout: float | None = None) -> str:
    """A page of the pod's admin port. The API server would not pass an Authorization header on."""
    token = admin_token.of_pod(pod)
    url = f"{path_of(pod)}:{ADMIN_PORT}/proxy/{page}"
    return api.text(url, {"token": token} if token else None, timeout)


def _directly(pod: Object, page: str) -> bytes:
    token = admin_token.of_pod(pod)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    with urllib3.HTTPConnectionPool(pod["status"]["podIP"], ADMIN_PORT, timeout=TIMEOUT) as gate:
        reply = gate.request(
            "GET", f"/{page}", headers=headers, retries=False, preload_content=False
        )
        return reply.read(MAX_BYTES)


def _ask(api: Api, pod: Object) -> PodReport | None:
    try:
        said = _directly(pod, "status") if api.in_cluster else by_proxy(api, pod, "status", TIMEOUT)
        return PodReport.model_validate_json(said)
    except (ApiError, urllib3.exceptions.HTTPError, KeyError, ValueError):
        return None
