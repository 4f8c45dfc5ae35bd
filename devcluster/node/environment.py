"""A container's env and command, resolved as a kubelet resolves them."""

import base64
import re

from devcluster.node.api import Api, NotYet, Object

REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
ENTRY = re.compile(r"(labels|annotations)\['(.+)'\]")
BAD_CONFIG = "CreateContainerConfigError"


def expand(text: str, env: dict[str, str]) -> str:
    """Replace `$(NAME)` if it is set, and `$$` with `$`."""
    return REFERENCE.sub(lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text)


def field(pod: Object, path: str) -> str:
    section, _, name = path.partition(".")
    if entry := ENTRY.fullmatch(name):
        return str(pod[section].get(entry[1], {}).get(entry[2], ""))
    if not isinstance(value := pod[section].get(name), str):
        raise NotYet(BAD_CONFIG, f"the dev node does not support the field {path}")
    return value


async def read_data(
    api: Api, pod: Object, kind: str, name: str, *, optional: bool
) -> dict[str, bytes]:
    """The entries of a `secret` or a `configmap` in the pod's namespace."""
    found = await api.call(
        "GET", f"/api/v1/namespaces/{pod['metadata']['namespace']}/{kind}s/{name}"
    )
    if found is None and not optional:
        raise NotYet(BAD_CONFIG, f'{kind} "{name}" not found')
    decode = base64.b64decode if kind == "secret" else str.encode
    return {key: decode(value) for key, value in (found or {}).get("data", {}).items()}


async def resolve_env(api: Api, pod: Object, container: Object) -> dict[str, str]:
    env: dict[str, str] = {}
    for source in container.get("envFrom", ()):
        kind = "secret" if "secretRef" in source else "configmap"
        ref = source.get("secretRef") or source["configMapRef"]
        data = await read_data(api, pod, kind, ref["name"], optional=ref.get("optional", False))
        env |= {source.get("prefix", "") + key: value.decode() for key, value in data.items()}
    for entry in container.get("env", ()):
        if "valueFrom" not in entry:
            env[entry["name"]] = expand(entry.get("value", ""), env)
        elif (value := await _value_from(api, pod, entry["valueFrom"])) is not None:
            env[entry["name"]] = value
    return env


async def _value_from(api: Api, pod: Object, source: Object) -> str | None:
    if "fieldRef" in source:
        return field(pod, source["fieldRef"]["fieldPath"])
    kind = "secret" if "secretKeyRef" in source else "configmap"
    if not (ref := source.get("secretKeyRef") or source.get("configMapKeyRef")):
        raise NotYet(BAD_CONFIG, f"the dev node does not support {', '.join(source)}")
    optional = ref.get("optional", False)
    data = await read_data(api, pod, kind, ref["name"], optional=optional)
    if ref["key"] not in data and not optional:
        raise NotYet(BAD_CONFIG, f"couldn't find key {ref['key']} in {kind} {ref['name']}")
    return data[ref["key"]].decode() if ref["key"] in data else None
