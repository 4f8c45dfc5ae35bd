"""Kopf's part: watching, and saying which resource each change concerns."""

from collections.abc import Callable, Sequence
from typing import Any

import kopf

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.cluster.api import GROUPS, Api, plural

Key = tuple[str, str]  # namespace, name
# Only what bears our label is watched, so no Secret but a keyring ever arrives this way.
CHILDREN = (
    *("Deployment", "ReplicaSet", "StatefulSet", "Job", "Pod"),
    *("Service", "Secret", "ConfigMap", "NetworkPolicy", "PodDisruptionBudget"),
)


def _resource(kind: str) -> tuple[str, str, str]:
    group, _, version = GROUPS.get(kind, "v1").rpartition("/")
    return group, version, plural(kind)


async def watch(
    api: Api,
    namespaces: Sequence[str],
    changed: Callable[[Key], None],
    saw_pod: Callable[[Key, Object], None] = lambda *_: None,
) -> None:
    """Until the process is told to stop. `saw_pod` is given each state of a pod, even its last."""
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.chunk_size = 100
    settings.networking.connect_timeout = 10
    settings.queueing.idle_timeout = 0.5

    def follow(kind: str, name_in: Callable[[kopf.Body], str | None]) -> None:
        async def enqueue(body: kopf.Body, namespace: str | None, **_: Any) -> None:
            if namespace and (name := name_in(body)):
                if kind == "Pod":
                    saw_pod((namespace, name), dict(body))
                changed((namespace, name))

        kopf.on.event(*_resource(kind), id=kind, registry=registry)(enqueue)

    follow("SecureInferenceDeployment", lambda body: body.meta.name)
    follow("CachePurge", lambda body: body.spec.get("target"))
    for kind in CHILDREN:
        settings.watching.label_selectors[_resource(kind)] = f"{names.MANAGED_BY}=kvseal"
        follow(kind, lambda body: body.meta.labels.get(names.PART_OF))

    @kopf.on.login(registry=registry)
    def login(**_: Any) -> kopf.ConnectionInfo:
        # The same cluster and credentials as every other call, whatever Kopf would have found.
        ours = api.client.configuration
        header = ours.get_api_key_with_prefix("BearerToken") or ""
        return kopf.ConnectionInfo(
            server=ours.host,
            ca_path=ours.ssl_ca_cert,
            insecure=not ours.verify_ssl,
            token=header.rpartition(" ")[2] or None,
            certificate_path=ours.cert_file,
            private_key_path=ours.key_file,
        )

    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        # Or Kopf looks up the name of a user whom the image need not know.
        identity="kvseal",  # type: ignore[arg-type]
        clusterwide=not namespaces,
        namespaces=namespaces,
    )
