"""Holders and policies, with no pod."""

from kvseal import Keyring
from kvseal.core.boundary import tenant_label
from kvseal.core.policy import Policy
from kvseal.core.salt import Salt
from kvseal.engines.grammars.cache import BoundaryCache
from kvseal.state.salts import Holder
from kvseal.state.snapshot import PolicySnapshot

RING = Keyring.generate()
EPOCH = 7
ROOMY = 1 << 20


def holder(tenant="acme", user="", generation=0, bucket=EPOCH, ring=RING):
    salt = Salt(tenant_label(ring, tenant), generation, bucket, f"{tenant}/{user}")
    return Holder(salt, ring.identity)


def snapshot(ring=RING, epoch_number=EPOCH, **policy):
    return PolicySnapshot(Policy(**policy), ring, epoch_number)


def cache_under(max_bytes=ROOMY, clock=lambda: 0, **policy):
    cache = BoundaryCache(max_bytes, clock)
    cache.follow(snapshot(**policy))
    return cache
