"""What the operator reports, and what it must remember from one reconcile to the next."""

from typing import Any, Literal, Self

from pydantic import AwareDatetime, ConfigDict, Field

from kvseal_operator.api.schema import Model, Passed

Outcome = Literal["Verified", "NothingMatched", "Unverified"]
NO_REGION = "none"


class Report(Model):
    # A later release may have written fields that this one lacks.
    model_config = ConfigDict(extra="ignore")

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Condition(Report):
    type: str
    status: Literal["True", "False"]
    reason: str
    message: str
    observed_generation: int
    last_transition_time: AwareDatetime


class StoreRef(Report):
    url: str | None = None
    secret_name: str | None = None
    location: str | None = None
    """A digest of the Secret's URL without its login."""


class StoreFiles(Report):
    """The engine's mounts that hold what a store's URL names, such as a CA or a password."""

    store: StoreRef
    mounts: list[Passed]
    volumes: list[Passed]


class StoreStatus(Report):
    state: Literal["Unknown", "Answering", "Failing", "NeverAnswered", "Unused"]
    """`Unknown` until a pod has tried it. `Failing` if it once answered, and now fails any pod.

    `Unused` if the model can have no hit from a store.
    """
    error: str | None = None
    """Why, in one pod's words."""


class MeasuredAdapter(Report):
    name: str
    uri: str
    commit: str | None = None
    weights_sha256: str
    size_bytes: int | None = None


class MeasuredDraft(Report):
    uri: str
    commit: str | None = None
    weights_sha256: str
    size_bytes: int | None = None


class Measurement(Report):
    uri: str
    """The model's uri, as the spec gave it."""
    commit: str | None = None
    """The hub commit that it stood for."""
    weights_sha256: str
    """As `kvseal fingerprint` prints it."""
    tokenizer_sha256: str
    """As `kvseal fingerprint` prints it."""
    size_bytes: int | None = None
    """The size of its files, if each pod downloads them and a Job has measured them."""
    adapters: list[MeasuredAdapter] = Field(default_factory=list)
    draft: MeasuredDraft | None = None
    image: str
    """The engine's image, as the spec gave it."""
    image_digest: str
    """What that stood for. Pods run the image by this digest."""
    node_region: str | None = None
    """The region label of the node that measured."""
    restart: str | None = None
    """The last request to restart."""
    measured_at: AwareDatetime

    @property
    def extras(self) -> list[MeasuredAdapter | MeasuredDraft]:
        """What was measured after the model itself, in order."""
        return [*self.adapters, *filter(None, [self.draft])]


class Revision(Measurement):
    id: str
    """On pods, as the label kvseal.io/revision, and in every store key."""
    model: str
    """The name that clients ask for."""
    engine: str = "vLLM"
    """The engine's type."""
    region: str
    """Cached state is never used outside it."""
    zone: str | None = None
    settings: str
    """A digest of the engine's settings, and of which Secret holds identities."""
    config_maps: str | None = None
    """A digest of what the engine can read from mounted ConfigMaps."""
    store: StoreRef | None = None


class Frozen(Report):
    inputs: str
    """A digest of the parts of the spec that it was made from."""
    text: str


class Snapshot(Report):
    """A revision, and the template that its pods were made from."""

    revision: Revision
    pod_template: Frozen


class Retired(Report):
    id: str
    store: StoreRef | None = None


class StoppedPod(Report):
    name: str
    revision: str
    blocks_zeroed: int | None = None


class Owed(Report):
    name: str
    reason: str
    tenant: str | None = None


class AdapterAccess(MeasuredAdapter):
    tenants: list[str]


class Notice(Report):
    reason: str
    message: str


class CacheStatus(Report):
    enabled: bool = True
    """Whether the kill switch leaves caching on."""
    disabled_tenants: list[str] = Field(default_factory=list)
    """The tenants for which it is off."""
    blocked_tenants: list[str] = Field(default_factory=list)
    tenant_generations: dict[str, int] = Field(default_factory=dict)
    identity: str | None = None
    """A digest of the identity settings."""
    policy: str | None = None
    """A digest of the policy that pods should follow."""
    changed_at: AwareDatetime | None = None
    confirmed: bool = False
    """Whether every pod follows that policy, and has zeroed what it no longer allows."""
    unconfirmed_pods: list[str] = Field(default_factory=list)
    """The pods that have not confirmed."""


class LastPurge(Report):
    name: str
    outcome: Outcome
    entries_deleted: int
    completed_at: AwareDatetime


class Status(Report):
    # kstatus would call a resource with no observedGeneration ready.
    observed_generation: int = -1
    conditions: list[Condition] = Field(default_factory=list)
    """Ready, Reconciling and Stalled, as kstatus reads them."""
    warnings: list[Notice] = Field(default_factory=list)
    """What does not stop the resource, but may not do what you meant: an unknown tenant, say."""
    replicas: int = 0
    ready_replicas: int = 0
    """How many pods take requests."""
    selector: str | None = None
    endpoint: str | None = None
    """The base URL for clients inside the cluster."""
    revision: Revision | None = None
    """The revision that is running, or is being rolled out."""
    pod_template: Frozen | None = None
    """That revision's pod template, kept so that a new operator restarts no pod."""
    stable: Snapshot | None = None
    """What the other pods run while a canary is held."""
    previous: list[Snapshot] = Field(default_factory=list)
    """What the pods that a rollout has yet to replace run. Reverting to it keeps them."""
    retired: list[Retired] = Field(default_factory=list)
    """Earlier revisions whose purge has not ended."""
    stopped_pods: list[StoppedPod] = Field(default_factory=list)
    """Pods that have stopped, and the blocks that each zeroed, until a purge has counted them."""
    outdated_pods: list[str] = Field(default_factory=list)
    """Pods whose runtime is not the operator's. `kubectl kvseal restart` replaces them."""
    key_id: str | None = None
    """The key that new entries are sealed with."""
    key_rotated_at: AwareDatetime | None = None
    """When that key was first used."""
    keyring_id: str | None = None
    """Changes only when the whole keyring is replaced."""
    generation: int = 0
    """Cached state of an earlier generation is never used."""
    cache: CacheStatus = Field(default_factory=CacheStatus)
    """The policy, and whether the pods follow it."""
    store: StoreStatus | None = None
    """The store, as the revision's pods find it."""
    store_files: list[StoreFiles] = Field(default_factory=list)
    tenants: list[str] = Field(default_factory=list)
    """The tenants that have API keys."""
    known_tenants: list[str] = Field(default_factory=list)
    """Of the tenants that settings name, those that have had a key or sent a request."""
    identity_version: str | None = None
    """The version of the identity's Secret that the pods were last told to read."""
    adapters: dict[str, list[AdapterAccess]] = Field(default_factory=dict)
    """Who may use each adapter, for each revision that may have pods."""
    tenants_seen: int = 0
    """The most tenants that any one pod has seen. Behind a gateway, 1 is a warning sign."""
    owed_purges: list[Owed] = Field(default_factory=list)
    """CachePurges that the operator is about to create."""
    last_purge: LastPurge | None = None
    """The name, outcome, count and time of the CachePurge that ended last."""

    @property
    def newest(self) -> Snapshot | None:
        if not (self.revision and self.pod_template):
            return None
        return Snapshot(revision=self.revision, pod_template=self.pod_template)
