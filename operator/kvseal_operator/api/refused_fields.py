"""The fields of Kubernetes's pods that a resource does not take, each with the reason.

They are in the CRD, under a rule that always fails. Left out of it, they would be "unknown".
"""

from collections.abc import Callable, Mapping

from kvseal_operator.api.names import Object

RULE = "false"
_TYPES: dict[type, Object] = {
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    str: {"type": "string"},
    dict: {"type": "object", "additionalProperties": True},
    list: {"type": "array", "items": {"type": "object", "additionalProperties": True}},
    list[str]: {"type": "array", "items": {"type": "string"}},
}
Table = Mapping[str, Mapping[str, type]]

_HOST = "it would open the node, or the engine's own ports and memory, to others"
_OURS = "kvseal sets it, to keep the pod confined; leave it out"
_NO_USE = "a serving pod has no use for it; leave it out"
_UNMEASURED = "its value could change under a revision; write the value in spec.engine.env"
_IDS = "set it for the whole pod, in spec.podTemplate.spec.securityContext"

POD: Table = {
    _HOST: {"hostNetwork": bool, "hostPID": bool, "shareProcessNamespace": bool},
    "the node's other pods could read the engine's shared memory; /dev/shm is large without it": {
        "hostIPC": bool
    },
    "another container could read the keys or reach the engine; the engine's is spec.engine": {
        "containers": list,
        "initContainers": list,
        "ephemeralContainers": list,
    },
    _OURS: {"automountServiceAccountToken": bool, "enableServiceLinks": bool, "restartPolicy": str},
    "use spec.rollout.drainTimeout": {"terminationGracePeriodSeconds": int},
    "it would pass over the region and the zone; use nodeSelector": {"nodeName": str},
    "use priorityClassName": {"priority": int, "preemptionPolicy": str},
    "use runtimeClassName": {"overhead": dict},
    "use serviceAccountName": {"serviceAccount": str},
    "use spec.engine.resources and spec.gate.resources": {"resources": dict},
    "it would hold up the Jobs and the rollouts, which purges wait for": {
        "readinessGates": list,
        "schedulingGates": list,
        "schedulingGroup": dict,
        "evictionResponders": list,
    },
    _NO_USE: {
        "activeDeadlineSeconds": int,
        "hostname": str,
        "hostnameOverride": str,
        "subdomain": str,
        "setHostnameAsFQDN": bool,
        "os": dict,
    },
}

_PROFILES = {"seccompProfile": dict, "appArmorProfile": dict, "seLinuxOptions": dict}
POD_SECURITY: Table = {
    _OURS: {"runAsNonRoot": bool, **_PROFILES},
    _NO_USE: {"sysctls": list, "windowsOptions": dict},
}

_DRIVERS = """
    nfs iscsi fc rbd cephfs glusterfs cinder flexVolume flocker quobyte scaleIO storageos
    awsElasticBlockStore azureDisk azureFile gcePersistentDisk photonPersistentDisk portworxVolume
    vsphereVolume gitRepo
"""
VOLUME: Table = {
    "it would open the node's files to the engine; use a claim on a local PersistentVolume": {
        "hostPath": dict
    },
    "use a projected volume, with it as a source": {"downwardAPI": dict},
    "the restricted Pod Security level forbids it; use a persistentVolumeClaim": dict.fromkeys(
        _DRIVERS.split(), dict
    ),
}

ENGINE: Table = {
    "kvseal's launcher starts the engine; put its flags in args": {
        "command": list[str],
        "workingDir": str,
    },
    _UNMEASURED: {"envFrom": list},
    "the gate has the pod's ports, probes and hooks; see spec.rollout for their timeouts": {
        "ports": list,
        "startupProbe": dict,
        "readinessProbe": dict,
        "livenessProbe": dict,
        "lifecycle": dict,
    },
    "pods run the image by its digest; leave it out": {"imagePullPolicy": str},
}

ENGINE_SECURITY: Table = {
    _HOST: {"privileged": bool, "procMount": str},
    _OURS: {
        "allowPrivilegeEscalation": bool,
        "readOnlyRootFilesystem": bool,
        "runAsNonRoot": bool,
        **_PROFILES,
    },
    _IDS: {"runAsUser": int, "runAsGroup": int},
    _NO_USE: {"windowsOptions": dict},
}
CAPABILITIES: Table = {_OURS: {"drop": list[str]}}

VALUE_FROM: Table = {_UNMEASURED: {"configMapKeyRef": dict, "fileKeyRef": dict}}

VOLUME_MOUNT: Table = {
    "what the engine sees could change under a revision; use subPath": {"subPathExpr": str},
    _HOST: {"mountPropagation": str},
    _NO_USE: {"recursiveReadOnly": str, "bindMountOptions": list[str]},
}


def refusing(table: Table, rules: list[Object] | None = None) -> Callable[[Object], None]:
    """A model's `json_schema_extra`: the table's fields, and any rules of the model's own."""

    def add(schema: Object) -> None:
        for reason, fields in table.items():
            rule = {"rule": RULE, "message": f"refused: {reason}"}
            refusal = {"description": f"Refused: {reason}.", "x-kubernetes-validations": [rule]}
            schema["properties"] |= {name: _TYPES[kind] | refusal for name, kind in fields.items()}
        if rules:
            schema["x-kubernetes-validations"] = rules

    return add


def refusal_of(field: Object) -> str | None:
    """Why a field of the CRD is refused, if it is."""
    rules = field.get("x-kubernetes-validations", ())
    return next((rule["message"] for rule in rules if rule["rule"] == RULE), None)
