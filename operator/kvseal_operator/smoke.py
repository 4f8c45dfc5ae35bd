"""What `helm test` runs: a resource with no replicas is made, rotated, deleted and purged."""

import secrets
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from kvseal.core.errors import KvsealError
from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.cluster.api import Api, ApiError, path, path_of
from kvseal_operator.cluster.observe import purges_of

KIND = "SecureInferenceDeployment"
PATIENCE_SECONDS = 60
# With every pin, a region, no dry run and no replica, nothing runs, and no address here is used.
SPEC = {
    "replicas": 0,
    "region": "smoke",
    "rollout": {"dryRun": False},
    "model": {"uri": "s3://smoke/test", "weightsSha256": "0" * 64, "tokenizerSha256": "0" * 64},
    "engine": {"image": f"smoke.invalid/engine@sha256:{'0' * 64}"},
    "identity": {
        "jwt": {"issuer": "smoke", "audience": "smoke", "jwksUrl": "https://smoke.invalid/keys"}
    },
}
T = TypeVar("T")


def _expect(claim: str, check: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := check()):
        if time.monotonic() > deadline:
            raise KvsealError(f"not within {PATIENCE_SECONDS} s: {claim}; see the operator's log")
        time.sleep(0.25)
    print(f"ok: {claim}", flush=True)
    return result


def _is_refused(api: Api, manifest: Object) -> bool:
    url = path(KIND, manifest["metadata"]["namespace"])
    try:
        api.call("POST", url, manifest, {"dryRun": "All"})
    except ApiError as error:
        return error.status == 422
    return False


def check(api: Api, namespace: str) -> None:
    name = f"kvseal-smoke-{secrets.token_hex(3)}"
    metadata = {"name": name, "namespace": namespace}
    manifest = {"apiVersion": names.API_VERSION, "kind": KIND, "metadata": metadata, "spec": SPEC}

    def key_if_ready() -> str | None:
        status = SecureInferenceDeployment.model_validate(api.get(KIND, namespace, name)).status
        ready = any((c.type, c.status) == ("Ready", "True") for c in status.conditions)
        return status.key_id if ready else None

    api.create(manifest)
    try:
        bad = {"metadata": metadata | {"name": f"{name}-bad"}, "spec": SPEC | {"identity": {}}}
        _expect("the API server refuses a bad manifest", lambda: _is_refused(api, manifest | bad))
        key = _expect("the operator makes a resource ready", key_if_ready)
        api.patch(KIND, namespace, name, {"metadata": {"annotations": {names.ROTATE: "helm test"}}})
        _expect("it rotates a key", lambda: key_if_ready() not in (None, key))
    finally:
        api.call("DELETE", path_of(manifest))
    _expect("it lets a deleted resource go", lambda: not api.get(KIND, namespace, name))
    _expect(
        "it has recorded the purge",
        lambda: [p.status.outcome for p in purges_of(api, namespace, name)] == ["NothingMatched"],
    )
    for purge in purges_of(api, namespace, name):
        api.call("DELETE", path("CachePurge", namespace, purge.metadata.name))


if __name__ == "__main__":
    try:
        check(Api.connect(), sys.argv[1])
    except KvsealError as error:
        sys.exit(f"failed: {error}")
