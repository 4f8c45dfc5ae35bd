"""What every child has in common."""

from dataclasses import dataclass, field

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import SecureInferenceDeployment


@dataclass(frozen=True)
class Installation:
    """What the chart tells the operator."""

    runtime_image: str
    namespace: str = "kvseal-system"
    pull_secrets: tuple[str, ...] = ()
    ca_bundle: str | None = None
    proxy_env: dict[str, str] = field(default_factory=dict)
    assigned_user_ids: bool = False
    """The cluster gives each pod its user and group, as OpenShift does, and refuses any other."""


def labels(sid: SecureInferenceDeployment) -> dict[str, str]:
    # None of the resource's own labels: GitOps tools track by them, and would prune the children.
    return {names.MANAGED_BY: "kvseal", names.PART_OF: sid.metadata.name}


def child(sid: SecureInferenceDeployment, api_version: str, kind: str, name: str) -> Object:
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {
            "name": name,
            "namespace": sid.metadata.namespace,
            "labels": labels(sid),
            "ownerReferences": [sid.reference() | {"controller": True}],
        },
    }


def store_prefix(sid: SecureInferenceDeployment) -> str:
    return names.digest(sid.metadata.uid)
