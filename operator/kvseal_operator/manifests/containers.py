"""Containers that the `restricted` Pod Security level admits, and the pieces of them."""

from collections.abc import Sequence

from kvseal_operator.api.names import Object
from kvseal_operator.api.status import StoreRef
from kvseal_operator.manifests.common import Installation
from kvseal_operator.manifests.mounted import CA_FILE

HOME = "/kvseal/home"
POLICY = "/kvseal/policy"
CA_SETTINGS = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE")


def literal(text: str) -> str:
    """Text that a kubelet leaves as it is. It would expand `$(NAME)`, even to a Secret's value."""
    return text.replace("$", "$$")


def env(values: dict[str, str]) -> list[Object]:
    return [{"name": name, "value": literal(value)} for name, value in values.items()]


def outbound_env(installation: Installation) -> dict[str, str]:
    """The site's proxy and CA, for a container that mounts the policy."""
    trusted = CA_SETTINGS if installation.ca_bundle else ()
    return installation.proxy_env | dict.fromkeys(trusted, f"{POLICY}/{CA_FILE}")


def store_env(store: StoreRef | None) -> list[Object]:
    if store and store.secret_name:
        source = {"secretKeyRef": {"name": store.secret_name, "key": "url"}}
        return [{"name": "KVSEAL_STORE_URL", "valueFrom": source}]
    return env({"KVSEAL_STORE_URL": store.url}) if store and store.url else []


def container(name: str, image: str, command: list[str], **more: object) -> Object:
    return {
        "name": name,
        "image": image,
        "command": [literal(word) for word in command],
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": confinement(),
        **more,
    }


def confinement(capabilities: Sequence[str] = ()) -> Object:
    """A container's security context."""
    added = {"add": list(capabilities)} if capabilities else {}
    return {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"], **added},
    }


def volume(name: str, **source: object) -> Object:
    return {"name": f"kvseal-{name}", **(source or {"emptyDir": {}})}


def mount(name: str, path: str | None = None, *, writable: bool = False) -> Object:
    """Unless told otherwise, a volume appears under /kvseal by its own name."""
    return {
        "name": f"kvseal-{name}",
        "mountPath": path or f"/kvseal/{name}",
        "readOnly": not writable,
    }
