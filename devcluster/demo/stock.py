"""The control: the example's engine and model, as they run without kvseal."""

from typing import Any

NAME = "stock"


def stock_engine(spec: dict[str, Any], runtime_image: str) -> list[dict[str, Any]]:
    """A pod and its Service. `spec` is a resource's, whose model is on a hub or a volume."""
    engine, uri = spec["engine"], spec["model"]["uri"]
    env = {"HOME": "/work", "USER": NAME, "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    both = {
        "env": [*engine["env"], *({"name": name, "value": value} for name, value in env.items())],
        "volumeMounts": [
            {"name": "work", "mountPath": "/work"},
            {"name": "models", "mountPath": "/models"},
            {"name": "shm", "mountPath": "/dev/shm"},  # noqa: S108
        ],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    if uri.startswith("pvc://"):
        claim, _, folder = uri.removeprefix("pvc://").partition("/")
        models, first = {"persistentVolumeClaim": {"claimName": claim}}, []
    else:
        # kvseal's image only downloads the model here.
        folder, fetch = "model", ["kvseal", "fetch", uri, "/models/model"]
        models = {"emptyDir": {}}
        first = [{"name": "fetch", "image": runtime_image, "command": fetch, **both}]
    serve = ["vllm", "serve", f"/models/{folder}", "--served-model-name=chat"]
    pod = {
        "initContainers": first,
        "containers": [
            {
                "name": "engine",
                "image": engine["image"],
                "command": [*serve, "--enable-prompt-tokens-details", *engine["args"]],
                "readinessProbe": {
                    "httpGet": {"path": "/health", "port": 8000},
                    "periodSeconds": 2,
                },
                **both,
            }
        ],
        "volumes": [
            {"name": "work", "emptyDir": {}},
            {"name": "models", **models},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ],
        "terminationGracePeriodSeconds": 0,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 65532,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    service = {"selector": {"app": NAME}, "ports": [{"port": 8000, "targetPort": 8000}]}
    named = {"apiVersion": "v1", "metadata": {"name": NAME, "labels": {"app": NAME}}}
    return [named | {"kind": "Pod", "spec": pod}, named | {"kind": "Service", "spec": service}]
