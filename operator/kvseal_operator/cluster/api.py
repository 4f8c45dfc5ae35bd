"""Plain JSON calls to the API server, each with a timeout."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote

import urllib3
from kubernetes import client, config

from kvseal.core.errors import ConfigError, KvsealError
from kvseal_operator.api.names import API_VERSION, Object
from kvseal_operator.manifests.admin_token import redacted

TIMEOUT = 15
GROUPS = {
    "Deployment": "apps/v1",
    "ReplicaSet": "apps/v1",
    "StatefulSet": "apps/v1",
    "Job": "batch/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "PodDisruptionBudget": "policy/v1",
    "SecureInferenceDeployment": API_VERSION,
    "CachePurge": API_VERSION,
}


class ApiError(KvsealError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(redacted(message))
        self.status = status


def plural(kind: str) -> str:
    return f"{kind[:-1]}ies".lower() if kind.endswith("y") else f"{kind}s".lower()


def path(kind: str, namespace: str | None, name: str = "") -> str:
    root = f"/apis/{GROUPS[kind]}" if kind in GROUPS else "/api/v1"
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    return f"{root}{scope}/{plural(kind)}/{quote(name, safe='')}".rstrip("/")


def path_of(thing: Object) -> str:
    return path(thing["kind"], thing["metadata"]["namespace"], thing["metadata"]["name"])


def _parsed(data: bytes) -> Object:
    try:
        answer = json.loads(data)
    except ValueError:
        return {}
    return answer if isinstance(answer, dict) else {}


class _Client(client.ApiClient):  # type: ignore[misc]
    def call_api(self, *request: Any, _request_timeout: float | None = None, **more: Any) -> Any:
        # The library has no default timeout, and its leader election passes none.
        return super().call_api(*request, _request_timeout=_request_timeout or TIMEOUT, **more)


@dataclass(frozen=True)
class Api:
    client: Any
    namespace: str
    """The one that the kubeconfig's context names."""
    in_cluster: bool

    @classmethod
    def connect(
        cls, kubeconfig: str | None = None, context: str | None = None, user: str | None = None
    ) -> Self:
        """By the kubeconfig if there is one, and otherwise as the pod that this runs in."""
        settings, namespace, in_cluster = client.Configuration(), "default", False
        # The library would read a proxy from the env, which is meant for model hubs.
        settings.proxy = None
        try:
            config.load_kube_config(kubeconfig, context, settings)
            contexts, active = config.list_kube_config_contexts(kubeconfig)
            chosen = next((found for found in contexts if found["name"] == context), active)
            namespace = chosen["context"].get("namespace", namespace)
        except config.ConfigException as error:
            problem = ConfigError(f"no cluster to talk to; check KUBECONFIG: {error}")
            if kubeconfig or context:
                raise problem from None
            try:
                config.load_incluster_config(settings)
            except config.ConfigException:
                raise problem from None
            in_cluster = True
        settings.connection_pool_maxsize = 32
        settings.retries = 1
        connection = _Client(settings)
        # It names our field manager. Flux undoes the edits of any whose name starts with kubectl.
        connection.user_agent = "kvseal"
        if user:
            connection.set_default_header("Impersonate-User", user)
        return cls(connection, namespace, in_cluster)

    def call(
        self,
        method: str,
        url: str,
        body: Object | None = None,
        query: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Object:
        if not (answer := _parsed(self._send(method, url, body, query, timeout))):
            raise ApiError(0, f"{method} {url}: the answer is not JSON")
        return answer

    def text(
        self, url: str, query: Mapping[str, str] | None = None, timeout: float | None = None
    ) -> str:
        return self._send("GET", url, None, query, timeout).decode(errors="replace")

    def _send(
        self,
        method: str,
        url: str,
        body: Object | None,
        query: Mapping[str, str] | None,
        timeout: float | None,
    ) -> bytes:
        form = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = self.client.param_serialize(
            method,
            url,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": form},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            reply = self.client.call_api(*request, _request_timeout=timeout)
            data: bytes = reply.read()
        except (urllib3.exceptions.HTTPError, client.ApiException) as error:
            raise ApiError(0, f"the API server did not answer: {error}") from None
        if reply.status >= 300:
            said = _parsed(data).get("message") or f"{method} {url}: status {reply.status}"
            raise ApiError(reply.status, str(said))
        return data

    def unless_gone(self, method: str, url: str, body: Object | None = None) -> Object | None:
        try:
            return self.call(method, url, body)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def get(self, kind: str, namespace: str | None, name: str) -> Object | None:
        return self.unless_gone("GET", path(kind, namespace, name))

    def list(self, kind: str, namespace: str | None, **query: str) -> list[Object]:
        found = self.call("GET", path(kind, namespace), query=query)
        return [item | {"kind": kind} for item in found["items"]]

    def create(self, thing: Object) -> Object:
        return self.call("POST", path(thing["kind"], thing["metadata"]["namespace"]), thing)

    def patch(self, kind: str, namespace: str, name: str, change: Object) -> Object:
        return self.call("PATCH", path(kind, namespace, name), change)
