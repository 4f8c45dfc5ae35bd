"""Room on the node's disk for what a pod downloads. An emptyDir cannot ask for any."""

import math

from kvseal_operator.api.engine import amount
from kvseal_operator.api.model import ModelSpec
from kvseal_operator.api.names import Object
from kvseal_operator.api.status import Measurement

DISK = "ephemeral-storage"


def ask_for_room(pod: Object, model: ModelSpec, measured: Measurement) -> None:
    """Add the downloads to what a serving pod's containers request, and to their limit.

    A pod's figure is its containers' sum or its largest init container's, so a fetcher carries it.
    A kubelet evicts a pod whose emptyDirs pass its limit.
    """
    sizes = [measured.size_bytes, *(one.size_bytes for one in measured.extras)]
    downloads = sum(size or 0 for size in sizes)
    if model.cache_claim_name or not downloads:
        return
    requested = limit = 0.0
    for resources in (container["resources"] for container in pod["containers"]):
        own_limit = resources.get("limits", {}).get(DISK, 0)
        requested += amount(resources.get("requests", {}).get(DISK, own_limit))
        limit += amount(own_limit)
    fetcher = pod["initContainers"][-1]["resources"]
    fetcher["requests"][DISK] = _mebibytes(downloads + requested)
    if limit:
        fetcher["limits"] = {DISK: _mebibytes(downloads + max(limit, requested))}


def _mebibytes(size: float) -> str:
    return f"{math.ceil(size / 2**20)}Mi"
