"""The digest that an image's tag stands for, from what a node says of it."""

import re
from datetime import timedelta

from kvseal_operator.api.names import Object
from kvseal_operator.api.schema import span
from kvseal_operator.manifests.jobs import IMAGE_PROBE, image_job
from kvseal_operator.manifests.pod import by_digest
from kvseal_operator.plan.jobs import Failed, Reported, Running, placed, run_job
from kvseal_operator.plan.observed import containers, name_of
from kvseal_operator.plan.plan import Plan

DIGEST = re.compile("@(sha256:[0-9a-f]{64})$")


def digest_of(plan: Plan, image: str, pod: Object, *, retry: timedelta) -> str | Failed | Running:
    """`pod` has run the image."""
    if given := DIGEST.search(image):
        return given[1]
    probe = containers(pod)[IMAGE_PROBE]
    image_id = probe.get("imageID", "")
    if not (found := DIGEST.search(image_id)):
        return Failed(f"the node knows no digest for {image}; pull it from a registry", plan.now)

    # A node that has the same image from two registries reports either one's digest. containerd
    # then gives that registry's name with it, but CRI-O pairs any name with any digest.
    by_containerd = probe.get("containerID", "").startswith("containerd://")
    if by_containerd and _repository(image_id) == _repository(image):
        return found[1]
    job = placed(plan, image_job(plan.sid, by_digest(image, found[1]), plan.installation))
    state = run_job(plan, job, limit=span(plan.sid.spec.rollout.startup_timeout), retry=retry)
    if isinstance(state, Reported):
        return found[1]
    if isinstance(state, Failed):
        doubt = f"the node knows {image} as {image_id}, which could not be run under your name"
        return Failed(f"{doubt}; name the image by its digest ({state.cause})", state.at)
    return Running(f"Job {name_of(job)} is checking the digest of {image}.")


def _repository(reference: str) -> str:
    """Without its tag or digest, or what Docker Hub's names may leave out."""
    name = re.sub(r":[^/]*$", "", reference.partition("@")[0])
    return name.removeprefix("docker.io/").removeprefix("library/")
