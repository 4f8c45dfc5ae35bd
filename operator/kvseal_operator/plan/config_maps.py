"""The ConfigMaps that the engine mounts are part of a revision. This keeps their copies."""

import json

from kvseal_operator.api import names
from kvseal_operator.manifests.config_maps import copies, is_copy
from kvseal_operator.plan.observed import name_of
from kvseal_operator.plan.plan import Plan


def config_maps_digest(plan: Plan) -> str | None:
    """Of the files that the engine would see now. A copy's name stands for its contents."""
    mounted = copies(plan.sid, plan.observed.named)
    files = [(copy.source.volume, copy.paths, copy.name) for copy in mounted]
    return names.digest(files) if files else None


def make_copies(plan: Plan) -> bool:
    """Return whether they all exist."""
    wanted = {copy.name: copy.manifest for copy in copies(plan.sid, plan.observed.named)}
    plan.children += wanted.values()
    if missing := [name for name in wanted if not plan.observed.ours("ConfigMap", name)]:
        plan.wait("Copying", f"waiting for {missing[0]}, the copy of a mounted ConfigMap")
    return not missing


def prune_copies(plan: Plan) -> None:
    """A copy stays for as long as a pod mounts it, or one that does may still be made."""
    observed = plan.observed
    if existing := list(filter(is_copy, observed.children("ConfigMap"))):
        users = [*plan.children, *observed.pods, *observed.children("Deployment")]
        in_use = json.dumps([plan.status.dump(), users])
        plan.deletions += [copy for copy in existing if name_of(copy) not in in_use]
