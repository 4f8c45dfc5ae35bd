"""Finding out what a spec's model, adapters, draft and image really are."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import Field, ValidationError

from kvseal.provenance.source import Source
from kvseal_operator.api import names
from kvseal_operator.api.schema import Sha256, span
from kvseal_operator.api.spec import Spec
from kvseal_operator.api.status import (
    NO_REGION,
    MeasuredAdapter,
    MeasuredDraft,
    Measurement,
    Report,
    Revision,
)
from kvseal_operator.manifests.jobs import measure_job
from kvseal_operator.manifests.models import Part, part_names
from kvseal_operator.manifests.pod import by_digest
from kvseal_operator.plan.digest import DIGEST, digest_of
from kvseal_operator.plan.jobs import Failed, Reported, Running, earlier_failure, placed, run_job
from kvseal_operator.plan.observed import name_of
from kvseal_operator.plan.plan import Plan
from kvseal_operator.plan.references import claim_advice

RETRY = timedelta(minutes=2)
FAILED = "MeasureFailed"
COMMIT = "^[0-9a-f]{40}$"


class Hashes(Report):
    weights: Sha256
    tokenizer: Sha256 | None = None
    commit: Annotated[str, Field(pattern=COMMIT)] | None = None
    size: Annotated[int, Field(ge=0, lt=2**63)] | None = None


def measure(plan: Plan) -> Measurement | None:
    """The measurement that the spec may run on, or None while there is none."""
    spec, known = plan.sid.spec, plan.status.revision
    if known and still_holds(plan, known):
        return known
    if known and _restart(plan) != known.restart:
        known = None

    # A branch or a tag may have moved. What the spec did not change stays where it was measured.
    commits: dict[str, str | None] = {}
    image = spec.engine.image
    if known and not _broken_pin(spec, known):
        commits = {known.uri: known.commit} | {one.uri: one.commit for one in known.extras}
    if known and known.image == image:
        image = by_digest(image, known.image_digest)
    uris = [spec.model.uri, *(one.uri for one in spec.model.extras)]
    parts = [
        Part(name, Source.parse(uri).at(commits.get(uri)), spec.model)
        for name, uri in zip(part_names(spec.model), uris, strict=True)
    ]

    # A Job finds out what the spec leaves open, which may be no more than its node's region.
    pinned = _from_pins(spec, parts)
    unknown = [part for part in parts if part.name not in pinned]
    if not unknown and spec.region and (digest := DIGEST.search(image)):
        return measurement(plan, list(pinned.values()), digest[1], None)
    job = placed(plan, measure_job(plan.sid, unknown, image, plan.installation))
    state = run_job(plan, job, limit=span(spec.rollout.startup_timeout), retry=RETRY)

    if isinstance(state, Reported):
        return _accept(plan, state, image, parts, pinned)
    if isinstance(state, Failed):
        plan.stall(
            FAILED, f"cannot measure {spec.model.uri}: {state.cause}{claim_advice(plan.observed)}"
        )
    else:
        note = f"{state.note}{claim_advice(plan.observed)}".strip()
        doing = f"Job {name_of(job)} is measuring {spec.model.uri}."
        _wait(plan, f"{doing} {note}".strip(), state.reason)
    return None


def _wait(plan: Plan, message: str, reason: str | None = None) -> None:
    if failure := earlier_failure(plan, FAILED):
        plan.stall(FAILED, failure)
    else:
        plan.wait(reason or "Measuring", message)


def _restart(plan: Plan) -> str | None:
    """Taking the annotation away, as a GitOps tool might, asks for nothing."""
    known = plan.status.revision
    return plan.sid.metadata.annotations.get(names.RESTART, known.restart if known else None)


def still_holds(plan: Plan, known: Revision) -> bool:
    spec = plan.sid.spec
    # While the spec named the region, no node need have been asked for its own.
    region_known = bool(spec.region or known.node_region) or known.region == NO_REGION
    asked = (spec.model.uri, spec.engine.image, _restart(plan))
    return (
        asked == (known.uri, known.image, known.restart)
        and [(a.name, a.uri) for a in spec.model.adapters]
        == [(a.name, a.uri) for a in known.adapters]
        and (spec.model.draft and spec.model.draft.uri) == (known.draft and known.draft.uri)
        and not _broken_pin(spec, known)
        and region_known
    )


def _from_pins(spec: Spec, parts: list[Part]) -> dict[str, Hashes]:
    """The parts that need no measuring, if the spec pins everything. Each pod verifies them.

    A hub's branch or tag is still measured: only so is a commit known to hold the pinned files.
    """
    model, pins = spec.model, spec.model.pins
    if not (DIGEST.search(spec.engine.image) and model.tokenizer_sha256 and all(pins)):
        return {}
    return {
        part.name: Hashes(
            weights=pin, tokenizer=model.tokenizer_sha256, commit=part.source.revision
        )
        for part, pin in zip(parts, pins, strict=True)
        if part.source.scheme != "hf" or re.match(COMMIT, part.source.revision or "")
    }


def _accept(
    plan: Plan, state: Reported, image: str, parts: list[Part], pinned: dict[str, Hashes]
) -> Measurement | None:
    digest = digest_of(plan, image, state.pod, retry=RETRY)
    if isinstance(digest, Failed):
        plan.stall(FAILED, digest.cause)
        return None
    if isinstance(digest, Running):
        _wait(plan, digest.note)
        return None
    try:
        hashes = [
            pinned.get(part.name) or Hashes.model_validate(state.reports.get(part.name))
            for part in parts
        ]
        region = plan.observed.regions.get(state.pod["spec"]["nodeName"])
        # A dry run may follow, and the Job's report is kept meanwhile.
        measured = measurement(plan, hashes, digest, region).but(measured_at=state.at)
    except ValidationError:
        plan.stall(FAILED, "the measure Job's report is malformed; delete the Job to try again")
        return None
    if mismatch := _broken_pin(plan.sid.spec, measured):
        plan.stall("PinMismatch", mismatch)
        return None
    return measured


def measurement(plan: Plan, hashes: list[Hashes], digest: str, region: str | None) -> Measurement:
    """`hashes` are the model's, then each adapter's, then the draft's."""
    spec, last = plan.sid.spec, hashes[-1]
    draft = spec.model.draft and MeasuredDraft(
        uri=spec.model.draft.uri,
        commit=last.commit,
        weights_sha256=last.weights,
        size_bytes=last.size,
    )
    return Measurement(
        uri=spec.model.uri,
        commit=hashes[0].commit,
        weights_sha256=hashes[0].weights,
        tokenizer_sha256=hashes[0].tokenizer,
        size_bytes=hashes[0].size,
        adapters=[
            MeasuredAdapter(
                name=one.name,
                uri=one.uri,
                commit=its.commit,
                weights_sha256=its.weights,
                size_bytes=its.size,
            )
            for one, its in zip(spec.model.adapters, hashes[1:], strict=False)
        ],
        draft=draft,
        image=spec.engine.image,
        image_digest=digest,
        node_region=region,
        restart=_restart(plan),
        measured_at=plan.now.replace(microsecond=0),
    )


def _broken_pin(spec: Spec, measured: Measurement) -> str | None:
    adapters = {one.uri: one.weights_sha256 for one in measured.adapters}
    pins = [
        ("weightsSha256", spec.model.weights_sha256, measured.weights_sha256),
        ("tokenizerSha256", spec.model.tokenizer_sha256, measured.tokenizer_sha256),
        *(
            (f"adapters[{i}].sha256", a.sha256, adapters.get(a.uri))
            for i, a in enumerate(spec.model.adapters)
        ),
    ]
    if (draft := spec.model.draft) and measured.draft and measured.draft.uri == draft.uri:
        pins.append(("draft.sha256", draft.sha256, measured.draft.weights_sha256))
    for field, pin, found in pins:
        if pin and found and pin != found:
            return f"spec.model.{field} is {pin}, but the files measure {found}"
    return None
