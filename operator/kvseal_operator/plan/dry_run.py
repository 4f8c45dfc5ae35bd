"""Having the engine judge a new pod template, so that a mistake in it costs no serving pod."""

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.schema import span
from kvseal_operator.api.status import Revision
from kvseal_operator.manifests.dry_run import ENGINE, dry_run_job
from kvseal_operator.manifests.placement import first_jobs_devices
from kvseal_operator.plan.draft import draft_template, template_digest
from kvseal_operator.plan.jobs import Failed, Reported, earlier_failure, placed, run_job
from kvseal_operator.plan.measure import RETRY
from kvseal_operator.plan.observed import name_of
from kvseal_operator.plan.plan import Plan
from kvseal_operator.plan.references import claim_advice, held_claims

FAILED = "DryRunFailed"
INCOMPLETE = "DryRunIncomplete"


def passes_dry_run(plan: Plan, draft: Revision) -> bool:
    spec = plan.sid.spec
    if not spec.rollout.dry_run:
        return True
    for claim, mode in held_claims(plan.observed).items():
        if mode == "ReadWriteOncePod":
            plan.warn(INCOMPLETE, f"no dry run can mount the claim {claim}, which is {mode}")
            return True
    job = placed(plan, _job(plan, draft))
    limit = span(spec.rollout.startup_timeout)
    # The runtime ends with status 0 and no report when it is told to stop.
    state = run_job(plan, job, limit=limit, retry=RETRY, must_report=ENGINE)
    if isinstance(state, Reported):
        if doubt := state.reports[ENGINE].get("unjudged"):
            plan.warn(INCOMPLETE, f"the dry run left some settings for a pod to judge: {doubt}")
        return True
    if isinstance(state, Failed):
        way_out = "If the spec is sound, set rollout.dryRun to false."
        plan.stall(FAILED, f"Job {name_of(job)}: {state.cause.rstrip('.')}. {way_out}")
    elif name_of(job) in (failure := earlier_failure(plan, FAILED) or ""):
        plan.stall(FAILED, failure)
    else:
        note = f"{state.note}{claim_advice(plan.observed)}".strip()
        doing = f"Job {name_of(job)} is trying the settings on {draft.engine}."
        plan.wait(state.reason or "DryRun", f"{doing} {note}".strip())
    return False


def _job(plan: Plan, draft: Revision) -> Object:
    known = plan.status.revision
    # Whatever could change the answer names another Job.
    digest = names.digest(
        draft.dump() | {"measuredAt": None},
        template_digest(plan.sid.spec, draft),
        known.id if known else first_jobs_devices(plan.sid),
        plan.installation.runtime_image,
    )
    revision = draft.but(id=digest)
    serving = draft_template(plan, revision)["spec"]
    return dry_run_job(plan.sid, revision, serving, f"dry-run-{digest[:8]}", plan.installation)
