"""Where pods run, who may reach them, and how many may be evicted."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from kvseal_operator.api import refused_fields
from kvseal_operator.api.engine import VolumeName
from kvseal_operator.api.refused_fields import refusing
from kvseal_operator.api.schema import (
    Count,
    CountOrShare,
    Flag,
    Model,
    ObjectName,
    Passed,
    Rule,
    exactly_one,
    matching,
)

_NOT_OURS = Rule(
    "refused: keys that start with kvseal.io/ are the operator's",
    "self.all(key, !key.startsWith('kvseal.io/'))",
    lambda keys: not any(key.startswith("kvseal.io/") for key in keys),
)
Tags = Annotated[dict[str, str], Field(max_length=64), _NOT_OURS]
VOLUME_KINDS = (
    *("empty_dir", "config_map", "secret", "persistent_volume_claim", "projected", "csi"),
    *("ephemeral", "image"),
)
_NOT_ROOT = Rule("refused: nothing in the pod runs as root", "self != 0", bool)


class ImageVolume(Model):
    reference: Annotated[
        str,
        Field(max_length=512),
        matching(
            r"\S+@sha256:[0-9a-f]{64}",
            "must end in @sha256:DIGEST, since a tag could change under a revision",
        ),
    ]
    pull_policy: Literal["Always", "Never", "IfNotPresent"] | None = None


class Volume(Model):
    model_config = ConfigDict(json_schema_extra=refusing(refused_fields.VOLUME))

    name: VolumeName
    empty_dir: Passed | None = None
    config_map: Passed | None = None
    secret: Passed | None = None
    persistent_volume_claim: Passed | None = None
    projected: Passed | None = None
    csi: Passed | None = None
    ephemeral: Passed | None = None
    image: ImageVolume | None = None


class ResourceClaim(Model):
    name: ObjectName
    resource_claim_name: ObjectName | None = None
    resource_claim_template_name: ObjectName | None = None


_ONE_CLAIM = exactly_one("resource_claim_name", "resource_claim_template_name")


class PodSecurity(Model):
    model_config = ConfigDict(json_schema_extra=refusing(refused_fields.POD_SECURITY))

    run_as_user: Annotated[Count, _NOT_ROOT] | None = None
    """By default 65532, or the id that the cluster assigns. The same holds for the group."""
    run_as_group: Count | None = None
    fs_group: Count | None = None
    """By default the same, if the pod writes to a claim."""
    fs_group_change_policy: Literal["OnRootMismatch", "Always"] | None = None
    supplemental_groups: list[Count] | None = Field(default=None, max_length=64)
    """For files and devices that only a group may open."""
    supplemental_groups_policy: Literal["Merge", "Strict"] | None = None
    se_linux_change_policy: Literal["MountOption", "Recursive"] | None = None


class PullSecret(Model):
    name: ObjectName


class PodMetadata(Model):
    labels: Tags | None = None
    annotations: Tags | None = None


class PodSpec(Model):
    model_config = ConfigDict(json_schema_extra=refusing(refused_fields.POD))

    node_selector: dict[str, str] | None = None
    affinity: Passed | None = None
    """Jobs get its node affinity alone."""
    tolerations: list[Passed] | None = None
    topology_spread_constraints: list[Passed] | None = None
    """Not for Jobs."""
    priority_class_name: ObjectName | None = None
    runtime_class_name: ObjectName | None = None
    scheduler_name: ObjectName | None = None
    service_account_name: ObjectName | None = None
    """Its token is not mounted."""
    image_pull_secrets: list[PullSecret] | None = Field(default=None, max_length=16)
    volumes: list[Annotated[Volume, exactly_one(*VOLUME_KINDS)]] | None = Field(
        default=None, max_length=32
    )
    """For `engine.volumeMounts`. Not for Jobs."""
    resource_claims: list[Annotated[ResourceClaim, _ONE_CLAIM]] | None = Field(
        default=None, max_length=32
    )
    """Devices for `engine.resources.claims`. Not for Jobs."""
    security_context: PodSecurity | None = None
    """Who the pods run as."""
    host_users: Flag | None = None
    host_aliases: list[Passed] | None = None
    dns_policy: Literal["ClusterFirst", "Default", "None"] | None = None
    dns_config: Passed | None = None


class PodTemplate(Model):
    metadata: PodMetadata = Field(default_factory=PodMetadata)
    spec: PodSpec = Field(default_factory=PodSpec)


class NetworkPolicy(Model):
    clients: list[Passed] = Field(min_length=1)
    """The NetworkPolicy peers that may send requests."""
    monitors: list[Passed] = Field(default_factory=list)
    """The peers that may reach the admin port, besides the operator."""


class DisruptionBudget(Model):
    min_available: CountOrShare | None = None
    max_unavailable: CountOrShare | None = None
