"""The labels, annotations and child names that the operator and its users share."""

import hashlib
import json
from typing import Any

Object = dict[str, Any]

GROUP = "kvseal.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

MANAGED_BY = "app.kubernetes.io/managed-by"
# On every child. NAME is what a Service selects by, so a Job's pod has PART_OF alone.
PART_OF = f"{GROUP}/part-of"
NAME = f"{GROUP}/name"
REVISION = f"{GROUP}/revision"
TRACK = f"{GROUP}/track"
# In a replica of several pods, all have REPLICA. Its workers have WORKER_OF, and lack NAME.
REPLICA = f"{GROUP}/replica"
WORKER_OF = f"{GROUP}/worker-of"
REGION = "topology.kubernetes.io/region"
ZONE = "topology.kubernetes.io/zone"

# Requests, as annotations of a resource. Any new value asks again, and goes into the audit log.
ROTATE = f"{GROUP}/rotate-keys"
EMERGENCY = f"{GROUP}/replace-keys"
RESTART = f"{GROUP}/restart"
# States, as annotations of a resource.
PROMOTED = f"{GROUP}/promoted"
CACHE_DISABLED = f"{GROUP}/cache-disabled"
TENANTS_DISABLED = f"{GROUP}/cache-disabled-tenants"
# The operator's own.
ROTATION_STATE = f"{GROUP}/rotation"
RUNTIME = f"{GROUP}/runtime"
POLICY_VERSION = f"{GROUP}/policy-version"
ADMIN_TOKEN = f"{GROUP}/admin-token"
NODES = f"{GROUP}/nodes"
TEMPLATE = f"{GROUP}/template"
NUDGED = f"{GROUP}/nudged-at"
FINALIZER = f"{GROUP}/purge"


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def child_name(parent: str, suffix: str) -> str:
    """A child's name, of at most 63 characters, because a Job's name becomes a label."""
    name = f"{parent}-{suffix}"
    if len(name) <= 63:
        return name
    return f"{parent[: 53 - len(suffix)]}-{digest(parent)[:8]}-{suffix}"
