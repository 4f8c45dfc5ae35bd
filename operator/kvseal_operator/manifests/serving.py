"""The Deployments, and the objects that select their pods."""

import json

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.api.schema import seconds
from kvseal_operator.api.status import Frozen
from kvseal_operator.manifests import replica
from kvseal_operator.manifests.common import Installation, child
from kvseal_operator.manifests.pod import ADMIN_PORT, HTTP_PORT, REPLICA_PORT, siblings_name


def deployment_name(parent: str, *, canary: bool = False) -> str:
    return names.child_name(parent, "canary") if canary else parent


def deployment(
    sid: SecureInferenceDeployment, frozen: Frozen, replicas: int, *, canary: bool = False
) -> Object:
    rollout, template = sid.spec.rollout, json.loads(frozen.text)
    selector = {names.NAME: sid.metadata.name, names.TRACK: "canary" if canary else "main"}
    template["metadata"]["labels"] |= selector
    if replica.count_of(template) > 1:
        replica.as_leader(template)
    pace = {"maxSurge": rollout.max_surge, "maxUnavailable": rollout.max_unavailable}
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": selector},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": pace},
        "progressDeadlineSeconds": seconds(rollout.startup_timeout),
        # `kubectl rollout undo` would bring back a purged revision. Revert the spec instead.
        "revisionHistoryLimit": 0,
        "template": template,
    }
    name = deployment_name(sid.metadata.name, canary=canary)
    return child(sid, "apps/v1", "Deployment", name) | {"spec": spec}


def service(sid: SecureInferenceDeployment) -> Object:
    port = {"name": "http", "port": HTTP_PORT, "targetPort": "http", "appProtocol": _scheme(sid)}
    spec = {"selector": {names.NAME: sid.metadata.name}, "ports": [port]}
    return child(sid, "v1", "Service", sid.metadata.name) | {"spec": spec}


def endpoint(sid: SecureInferenceDeployment) -> str:
    return f"{_scheme(sid)}://{sid.metadata.name}.{sid.metadata.namespace}.svc:{HTTP_PORT}/v1"


def optional_children(
    sid: SecureInferenceDeployment, installation: Installation, workers: int = 0
) -> list[Object]:
    name, wanted = sid.metadata.name, []
    pods = {"matchLabels": {names.NAME: name}}
    if sid.spec.gate.routing == "Affinity":
        wanted.append(_siblings(sid))
    if policy := sid.spec.network_policy:
        operator = {
            "namespaceSelector": {
                "matchLabels": {"kubernetes.io/metadata.name": installation.namespace}
            },
            "podSelector": {"matchLabels": {"app.kubernetes.io/name": "kvseal-operator"}},
        }
        ingress = [
            # Outdated pods still reach one another on the clients' port.
            {"ports": [{"port": HTTP_PORT}], "from": [*policy.clients, {"podSelector": pods}]},
            {"ports": [{"port": ADMIN_PORT}], "from": [*policy.monitors, operator]},
            {"ports": [{"port": REPLICA_PORT}], "from": [{"podSelector": pods}]},
        ]
        spec = {"podSelector": pods, "policyTypes": ["Ingress"], "ingress": ingress}
        wanted.append(child(sid, "networking.k8s.io/v1", "NetworkPolicy", name) | {"spec": spec})
    if budget := sid.spec.disruption_budget:
        spec = {"selector": pods, **budget.dump()}
        spec = replica.disruption_budget(sid, budget, workers) if workers else spec
        spec["unhealthyPodEvictionPolicy"] = "AlwaysAllow"
        wanted.append(child(sid, "policy/v1", "PodDisruptionBudget", name) | {"spec": spec})
    return wanted


def _siblings(sid: SecureInferenceDeployment) -> Object:
    """Its name resolves to every ready pod, so gates need neither a token nor the operator."""
    spec = {
        "clusterIP": "None",
        "selector": {names.NAME: sid.metadata.name},
        # A gate looks for addresses of its pod's first family, which may not be the Services'.
        "ipFamilyPolicy": "PreferDualStack",
        # A mesh's proxy must pass the gates' own TLS on as it is.
        "ports": [{"name": "replicas", "port": REPLICA_PORT, "appProtocol": "tcp"}],
    }
    return child(sid, "v1", "Service", siblings_name(sid.metadata.name)) | {"spec": spec}


def _scheme(sid: SecureInferenceDeployment) -> str:
    return "https" if sid.spec.gate.tls_secret_name else "http"
