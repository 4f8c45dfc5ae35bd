"""The serving pod: the makers' engine with the runtime copied in, behind the gate."""

import json

from kvseal.engines.launch import last_scrub
from kvseal_operator.api import names
from kvseal_operator.api.engine import Env
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.api.schema import seconds
from kvseal_operator.api.status import Revision
from kvseal_operator.manifests import admin_token, common, containers, models, mounted, placement
from kvseal_operator.manifests.common import Installation
from kvseal_operator.manifests.containers import POLICY, container, env, mount, volume
from kvseal_operator.manifests.jobs import REPORT

HTTP_PORT = 8000
ADMIN_PORT = 8001
REPLICA_PORT = 8002
ADAPTER_TENANTS = "--adapter-tenants"
# Raised when the policy gains an entry, since a pod stops serving at one that it does not know.
POLICY_VERSION = "2"
RUNTIME = "/kvseal/runtime"
SOCKET = "/kvseal/socket/engine.sock"
# A Service goes on sending to a pod for a moment after the pod is told to stop.
UNROUTE_SECONDS = 3


def by_digest(image: str, digest: str) -> str:
    return f"{image.partition('@')[0]}@{digest}"


def siblings_name(parent: str) -> str:
    """The headless Service by which gates find one another."""
    return names.child_name(parent, "replicas")


def restricts_adapters(pod: Object) -> bool:
    """Whether the gate of a pod, or of a template, follows who may use each adapter."""
    return any(ADAPTER_TENANTS in c.get("command", ()) for c in pod["spec"].get("containers", ()))


def reads_whole_policy(pod: Object) -> bool:
    """Whether a pod, or a template, knows every entry that this operator may write."""
    return bool(pod["metadata"].get("annotations", {}).get(names.POLICY_VERSION) == POLICY_VERSION)


def pod_template(
    sid: SecureInferenceDeployment,
    revision: Revision,
    installation: Installation,
    token: str | None = None,
) -> Object:
    """The serving pod. With no admin token, as in a preview, it shows its counters to nobody."""
    name, parts = sid.metadata.name, models.measured_parts(sid.spec.model, revision)
    inject = container(
        "inject",
        installation.runtime_image,
        ["kvseal", "inject", RUNTIME],
        volumeMounts=[mount("runtime", writable=True)],
    )
    secrets = {"keys": mounted.keys_name(name)} | _gate_secrets(sid)
    spec = {
        "initContainers": [inject, *(p.fetcher(installation) for p in parts if not p.source.claim)],
        "containers": [
            _engine(sid, revision, parts, installation),
            _gate(sid, revision, installation, token),
        ],
        "volumes": [
            *map(volume, ("runtime", "socket", "tmp")),
            # A runtime's own /dev/shm is 64 MiB, too small for an engine's workers.
            volume("shm", emptyDir={"medium": "Memory"}),
            *models.volumes(parts).values(),
            *(volume(role, secret={"secretName": secret}) for role, secret in secrets.items()),
        ],
        "terminationGracePeriodSeconds": seconds(sid.spec.rollout.drain_timeout) + 30,
    }
    labels = {names.NAME: name, names.REVISION: revision.id}
    template = placement.template(
        sid, installation, spec, serving_labels=labels, node_region=revision.node_region
    )
    _share_claims(template["spec"], parts)
    template["metadata"]["annotations"][names.POLICY_VERSION] = POLICY_VERSION
    if token:
        template["metadata"]["annotations"][names.ADMIN_TOKEN] = token
    return template


def _share_claims(pod: Object, parts: list[models.Part]) -> None:
    """Let the engine read a model's claim through our volume, where the user's names it too.

    A kubelet never starts a pod that mounts one claim as two volumes.
    """
    ours = {part.claim: one["name"] for part in parts for one in models.volumes([part]).values()}
    for theirs in list(pod["volumes"]):
        source = theirs.get("persistentVolumeClaim") or {}
        name = ours.get(str(source.get("claimName")), theirs["name"])
        mounts = [m for m in pod["containers"][0]["volumeMounts"] if m["name"] == theirs["name"]]
        only_read = source.get("readOnly") or all(one.get("readOnly") for one in mounts)
        if name != theirs["name"] and only_read:
            pod["volumes"].remove(theirs)
            for one in mounts:
                one.update(name=name, readOnly=True)


def _gate_secrets(sid: SecureInferenceDeployment) -> dict[str, str]:
    wanted = {"identity": sid.spec.identity.secret_name, "tls": sid.spec.gate.tls_secret_name}
    return {role: secret for role, secret in wanted.items() if secret}


def _stamps(sid: SecureInferenceDeployment, revision: Revision) -> list[Object]:
    return env(
        {
            "KVSEAL_MODEL": revision.model,
            "KVSEAL_WEIGHTS_SHA256": revision.weights_sha256,
            "KVSEAL_TOKENIZER_SHA256": revision.tokenizer_sha256,
            "KVSEAL_ADAPTERS": json.dumps(
                {one.name: one.weights_sha256 for one in revision.adapters}
            ),
            **({"KVSEAL_DRAFT": revision.draft.weights_sha256} if revision.draft else {}),
            "KVSEAL_IMAGE_DIGEST": revision.image_digest,
            "KVSEAL_REVISION": revision.id,
            "KVSEAL_REGION": revision.region,
            "KVSEAL_ZONE": revision.zone or "",
            "KVSEAL_MEASURED_AT": str(int(revision.measured_at.timestamp())),
            "KVSEAL_STORE_PREFIX": common.store_prefix(sid),
            "KVSEAL_KEYRING": f"/kvseal/keys/{mounted.KEYRING_FILE}",
            "KVSEAL_POLICY": f"{POLICY}/{mounted.POLICY_FILE}",
        }
    )


def _shared_mounts() -> list[Object]:
    return [mount("socket", writable=True), mount("keys"), mount("policy")]


def _user_env(entry: Env) -> Object:
    return entry.dump() if entry.value_from else env({entry.name: entry.value or ""})[0]


def _engine(
    sid: SecureInferenceDeployment,
    revision: Revision,
    parts: list[models.Part],
    installation: Installation,
) -> Object:
    engine = sid.spec.engine
    launcher = ["python3", "-m", engine.kind.launcher, "--socket", SOCKET]
    extras = [
        f"--adapter={one.name}={p.folder}"
        for one, p in zip(revision.adapters, parts[1:], strict=False)
    ]
    extras += [f"--draft={parts[-1].folder}"] if revision.draft else []
    # The makers' images expect root. Torch looks a user's name up unless USER gives it.
    defaults = {"HOME": containers.HOME, "USER": "kvseal", "PYTHONPATH": RUNTIME}
    defaults |= containers.outbound_env(installation)
    if compiled := models.compiled_mounts(parts):
        defaults["KVSEAL_COMPILED"] = models.COMPILED
    chosen = {entry.name: _user_env(entry) for entry in engine.env}
    theirs = {one.mount_path.rstrip("/"): one.dump() for one in engine.volume_mounts}
    scratch = {"/tmp": "tmp", "/dev/shm": "shm"}  # noqa: S108
    return container(
        "engine",
        by_digest(revision.image, revision.image_digest),
        [*launcher, "--model-dir", parts[0].folder, *extras, "--", *engine.args],
        env=[
            *env({name: value for name, value in defaults.items() if name not in chosen}),
            *chosen.values(),
            *_stamps(sid, revision),
            *containers.store_env(revision.store),
            *env({last_scrub.REPORT: REPORT}),
        ],
        **({"resources": engine.resources.dump()} if engine.resources else {}),
        securityContext=containers.confinement(engine.capabilities),
        volumeMounts=[
            *_shared_mounts(),
            *map(mount, ("runtime", *models.volumes(parts))),
            *compiled,
            mount("home", writable=True),
            *(
                mount(name, path, writable=True)
                for path, name in scratch.items()
                if path not in theirs
            ),
            *theirs.values(),
        ],
        # The engine must outlast the requests that the gate is still relaying.
        lifecycle={"preStop": {"httpGet": {"path": "/drained", "port": ADMIN_PORT}}},
    )


def _gate(
    sid: SecureInferenceDeployment,
    revision: Revision,
    installation: Installation,
    token: str | None,
) -> Object:
    gate, kind = sid.spec.gate, sid.spec.engine.kind
    command = [
        *("kvseal", "gate", "--engine", kind.package, "--engine-socket", SOCKET),
        *("--identity-file", f"{POLICY}/{mounted.identity_file(sid.spec.identity)}"),
        *("--host", "::", "--port", str(HTTP_PORT), "--admin-port", str(ADMIN_PORT)),
        *("--drain-timeout", str(seconds(sid.spec.rollout.drain_timeout))),
        *(["--tls", "/kvseal/tls"] if gate.tls_secret_name else []),
        *(f"--media-host={host}" for host in gate.media_hosts),
        *(f"--allowed-origin={origin}" for origin in gate.allowed_origins),
        *(f"--pass-field={name}" for name in gate.pass_fields),
        *(f"--model-alias={alias}" for alias in sid.spec.model.aliases),
    ]
    if gate.routing == "Affinity":
        command.append(f"--siblings={siblings_name(sid.metadata.name)}")
    if revision.adapters:
        command += [ADAPTER_TENANTS, f"{POLICY}/{mounted.adapters_file(revision.id)}"]
    address = {"name": "KVSEAL_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    settings = containers.outbound_env(installation) | ({admin_token.ENV: token} if token else {})
    return container(
        "gate",
        installation.runtime_image,
        command,
        env=[*_stamps(sid, revision), *env(settings), address],
        **({"resources": gate.resources.dump()} if gate.resources else {}),
        ports=[
            {"name": "http", "containerPort": HTTP_PORT},
            {"name": "admin", "containerPort": ADMIN_PORT},
            {"name": "replicas", "containerPort": REPLICA_PORT},
        ],
        volumeMounts=[*_shared_mounts(), *map(mount, _gate_secrets(sid))],
        # The gate asks the engine afresh each time, so one failure is no glitch.
        readinessProbe=_probe("/readyz", period=1, failures=1),
        livenessProbe=_probe("/healthz", period=10, failures=6),
        lifecycle={"preStop": {"sleep": {"seconds": UNROUTE_SECONDS}}},
    )


def _probe(path: str, *, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": "admin"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }
