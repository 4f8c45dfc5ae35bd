"""What a pod mounts, and follows without a restart: the keyring, the policy and its files."""

import base64
import json
from collections.abc import Iterable

from kvseal.core.keyring import Keyring
from kvseal.core.policy import Policy
from kvseal_operator.api import names
from kvseal_operator.api.identity import Identity
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.api.status import AdapterAccess
from kvseal_operator.manifests.common import Installation, child

KEYRING_FILE = "keyring.json"
POLICY_FILE = "policy.json"
CA_FILE = "ca.crt"
IDENTITY_SECRET = "/kvseal/identity"  # noqa: S105


def keys_name(parent: str) -> str:
    return names.child_name(parent, "keyring")


def policy_name(parent: str) -> str:
    return names.child_name(parent, "policy")


def key_secret(sid: SecureInferenceDeployment, ring: Keyring, rotation: str) -> Object:
    secret = child(sid, "v1", "Secret", keys_name(sid.metadata.name))
    secret["metadata"]["annotations"] = {names.ROTATION_STATE: rotation}
    return secret | {"data": {KEYRING_FILE: base64.b64encode(ring.dumps()).decode()}}


def policy_map(
    sid: SecureInferenceDeployment,
    policy: Policy,
    files: dict[str, str],
    installation: Installation,
) -> Object:
    """The policy and its files, in one object, so that they reach a pod together."""
    data = {POLICY_FILE: policy.dumps().decode(), **files}
    if installation.ca_bundle:
        data[CA_FILE] = installation.ca_bundle
    return child(sid, "v1", "ConfigMap", policy_name(sid.metadata.name)) | {"data": data}


def adapters_file(revision: str) -> str:
    """A revision's file of adapters' tenants. In the next, a name may mean another adapter."""
    return f"adapters-{revision}.json"


def adapter_tenants(adapters: Iterable[AdapterAccess]) -> str:
    return json.dumps({adapter.name: adapter.tenants for adapter in adapters}, sort_keys=True)


def identity_file(identity: Identity) -> str:
    """The file of identity flags. It is named after its Secret, which a pod cannot swap."""
    return f"identity-{names.digest(identity.secret_name)}.json"


def identity_flags(identity: Identity) -> str:
    flags: list[tuple[str, str | None]] = [("api-keys", IDENTITY_SECRET)]
    if jwt := identity.jwt:
        flags = [
            ("jwt-issuer", jwt.issuer),
            ("jwt-audience", jwt.audience),
            ("audience-claim", jwt.audience_claim),
            ("jwks-url", jwt.jwks_url),
            ("jwks-file", jwt.jwks_secret_name and f"{IDENTITY_SECRET}/jwks.json"),
            *(("jwt-algorithm", algorithm) for algorithm in jwt.algorithms),
            ("tenant-claim", jwt.tenant_claim),
            ("user-claim", jwt.user_claim),
            ("agent-claim", jwt.agent_claim),
        ]
    elif header := identity.header:
        flags = [
            ("tenant-header", header.tenant_header),
            ("user-header", header.user_header),
            ("agent-header", header.agent_header),
            ("gateway-keys", f"{IDENTITY_SECRET}/keys"),
        ]
    return json.dumps([f"--{name}={value}" for name, value in flags if value])
