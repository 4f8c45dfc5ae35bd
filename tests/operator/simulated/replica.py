"""A serving pod's gate and engine. They follow the files that the operator has them mount."""

import base64
import hashlib
from collections import Counter
from typing import NamedTuple

from kvseal import Keyring
from kvseal.core.boundary import tenant_label
from kvseal.core.policy import Policy


class Entry(NamedTuple):
    """A prompt's state, in an engine or a store."""

    revision: str
    label: str
    generation: int
    key: str
    prompt: str


class Replica:
    def __init__(self, name, revision, model, store, adapters_file):
        self.name, self.revision, self.model, self.store = name, revision, model, store
        self._adapters_file = adapters_file
        self.cached, self.in_flight = set(), []
        self.purged, self.seen = Counter(), set()
        self.usage = Counter(promptTokens=0, cachedTokens=0)
        self.scrubbing = True
        self.deaf = False
        """Its engine takes no new policy."""
        self.stuck = False
        """Its kubelet refreshes no mount."""
        self.changed_files = []

    def mount(self, keys, files):
        self.ring = Keyring.loads(base64.b64decode(keys["keyring.json"]))
        self.policy, self.files = Policy.loads(files["policy.json"].encode()), files
        self.adapters = files.get(self._adapters_file)
        if not self.deaf:
            self.engine_policy = self.policy

    def entry(self, tenant, prompt):
        generation = self.policy.for_tenant(tenant).generation
        label = tenant_label(self.ring, tenant)
        return Entry(self.revision, label, generation, self.ring.current.id, prompt)

    def ask(self, tenant, prompt):
        self.seen.add(tenant)
        entry, hit = self.entry(tenant, prompt), False
        if self.policy.for_tenant(tenant).cache:
            known = self.cached | self.store
            hit = any(entry._replace(key=key) in known for key in self.ring.keys)
            if not hit:
                self.cached.add(entry)
                self.store.add(entry)
        self.usage.update(promptTokens=len(prompt), cachedTokens=hit * len(prompt))
        return {"hit": hit, "model": self.model, "pod": self.name}

    def scrub(self):
        if self.scrubbing:
            stale = self._stale(self.cached)
            self.cached.difference_update(stale)
            self.purged.update(entry.label for entry in stale)

    def status(self):
        held = Counter(entry.label for entry in self._stale(self.in_flight))
        named = self.seen & self.policy.tenants.keys()
        return {
            "currentKey": self.ring.current.id,
            "keys": list(self.ring.keys),
            "policy": self.policy.digest,
            "adapters": self.adapters and hashlib.sha256(self.adapters.encode()).hexdigest()[:16],
            "staleRequests": held.total(),
            "staleRequestsByTenant": held,
            "usage": self.usage,
            "tenantsSeen": len(self.seen),
            "policyTenantsSeen": [tenant_label(self.ring, tenant) for tenant in named],
            "engine": {
                "policy": self.engine_policy.digest,
                "staleCached": len(self._stale(self.cached)),
                "staleHeld": held.total(),
                "staleHeldByTenant": held,
                "blocksPurged": self.purged.total(),
                "blocksPurgedByTenant": self.purged,
                "changedFiles": self.changed_files,
            },
        }

    def as_worker(self):
        mounts = {key: self.status()[key] for key in ("policy", "currentKey", "keys")}
        return {"name": self.name, "changedFiles": self.changed_files, **mounts}

    def _stale(self, entries):
        def is_stale(entry):
            own = self.engine_policy.for_label(self.ring, entry.label)
            revoked = entry.key not in self.ring.keys
            return revoked or entry.generation < own.generation or not own.cache

        return [entry for entry in entries if is_stale(entry)]
