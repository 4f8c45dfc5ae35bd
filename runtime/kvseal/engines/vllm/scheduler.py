"""The anchor: vLLM does not start without the scheduler that it is told to use.

Every request passes through here, from any front end. Nothing that a request does may raise here,
because that would stop the engine for every tenant.
"""

import logging
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.request import Request, RequestStatus

from kvseal.core.errors import KvsealError
from kvseal.core.pod import Pod
from kvseal.engines.grammars.cache import Holder
from kvseal.engines.launch import fatal, logs
from kvseal.engines.patches import require
from kvseal.engines.vllm import control, endings, grammars, resolved, side_caches
from kvseal.engines.vllm.batching import Batching
from kvseal.engines.vllm.settings import VLLM
from kvseal.engines.vllm.tracker import PoolTracker
from kvseal.state import metrics
from kvseal.state.acks import Board, Shape
from kvseal.state.ledger import Ticket
from kvseal.state.plan import Finding
from kvseal.state.report import Report, Status, Violation
from kvseal.state.salts import SaltVerifier
from kvseal.state.snapshot import RESERVED_LABEL, Cause, PolicySnapshot

log = logging.getLogger(__name__)

CUT_SHORT = (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)
# A method that vLLM had renamed would never be called, and nothing else would say so.
HOOKS = ("add_request", "finish_requests", "has_requests", "schedule", "update_from_output")
# Nor would anything say that it no longer reads one of these, which kvseal sets.
REQUEST_FIELDS = ("kv_transfer_params", "ec_transfer_params", "next_decode_eligible_step")


def build(vllm_config: VllmConfig, **kwargs: Any) -> Scheduler:
    """Stands in for a class, since vLLM decides on asynchronous scheduling after flags are read."""
    asynchronous = vllm_config.scheduler_config.async_scheduling
    with fatal.recording(), VLLM.hooking("scheduler"):
        logs.configure()
        control.install()
        return (SealedAsyncScheduler if asynchronous else SealedScheduler)(vllm_config, **kwargs)


class SealedScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, vllm_config: VllmConfig, **kwargs: Any) -> None:
        self._pod = Pod.from_env()
        resolved.check(vllm_config, self._pod)
        require(Scheduler, *HOOKS)
        require(Request, *REQUEST_FIELDS)
        super().__init__(vllm_config, **kwargs)
        side_caches.check_hooks(self.encoder_cache_manager)
        self._salts = SaltVerifier(self._pod.provenance.revision)
        self._tracker = PoolTracker(self.kv_cache_manager, self._read_snapshot())
        self.ledger = self._tracker.ledger
        self._tickets: dict[str, Ticket] = {}
        self._admitted: dict[str, Request] = {}
        self._batching = Batching(self, self._tickets)
        self._ended_in_error: list[Request] = []
        self._stopped_by_text: set[str] = set()
        self._violations: deque[list[Violation]] = deque()  # for each step in flight

        tables = len(self.kv_cache_config.kv_cache_groups)
        steps, rows = vllm_config.max_concurrent_batches + 2, self.scheduler_config.max_num_seqs
        self.board = Board.create(Shape(self.parallel_config.world_size, steps, tables * rows))
        self.report = Report(self.ledger, self.board)
        if self.connector is not None:
            self.connector.bind_ledger(self.ledger, self.board)

        self._may_hit = self.kv_cache_manager.prefix_cache_lookup_enabled
        self.kv_cache_manager.prefix_cache_lookup_enabled = self._may_hit_if_allowed
        self.grammars = grammars.Grammars(self.structured_output_manager, vllm_config)

    def tick(self) -> Status:
        """Apply the policy and the clock, and say how far that has got. Called between steps."""
        self.ledger.follow(self._read_snapshot())
        self.ledger.expire()
        self.grammars.cache.follow(self.ledger.snapshot)
        running = ((one, self._tickets[one.request_id]) for one in self.running)
        if slow := grammars.too_slow((one, its.owner.salt.tenant_label) for one, its in running):
            self._end_in_error(slow)
        if self.connector is not None:
            self.connector.retire_saves()
        return self.report.status()

    def _read_snapshot(self) -> PolicySnapshot:
        snapshot = PolicySnapshot.read(self._pod, time.time())
        self._salts.follow(snapshot.ring)
        return snapshot

    # Requests

    def add_request(self, request: Request) -> None:
        # Admission drops these too. Here a string in their place would stop the engine.
        request.kv_transfer_params = request.ec_transfer_params = None
        self._dismiss_finished()
        if request.request_id in self.requests:
            log.warning("dropped a request whose id is in use, which would join another's state")
            return
        ticket = self._admit(request)
        super().add_request(request)
        if ticket is None:
            log.warning("refused a request that reached the scheduler with no valid salt")
            # Finished before it is ever scheduled. That also makes the engine take a step.
            self._end_in_error([request.request_id])
        elif self.connector is not None:
            self.connector.begin(request, ticket)

    def finish_requests(self, request_ids: str | Iterable[str] | None, finished_status: Any) -> Any:
        if request_ids is not None and not isinstance(request_ids, str):
            request_ids = list(request_ids)
            self._stopped_by_text |= endings.stopped_by_text(request_ids) & self._tickets.keys()
        return super().finish_requests(request_ids, finished_status)

    def _admit(self, request: Request) -> Ticket | None:
        self.ledger.follow(self._read_snapshot())
        if (verified := self._salts.verify(request.cache_salt)) is None:
            return None
        side_caches.scope_media(request)
        self.grammars.cache.follow(self.ledger.snapshot)
        self.grammars.begin(request, Holder(*verified))
        ticket = self.ledger.admit(request.request_id, *verified)
        self._tickets[request.request_id], self._admitted[request.request_id] = ticket, request
        return ticket

    def _dismiss_finished(self) -> None:
        for request_id in self.finished_req_ids:
            if (request := self._admitted.get(request_id)) and request.is_finished():
                ticket = self._tickets.pop(request_id)
                if request.status in CUT_SHORT and request_id not in self._stopped_by_text:
                    self.ledger.abandon(ticket, Cause.ABORTED)
                self.ledger.dismiss(ticket)
                self._stopped_by_text.discard(request_id)
                del self._admitted[request_id]

    def _may_hit_if_allowed(self, request: Request) -> bool:
        return not self._tickets[request.request_id].owner.bar and self._may_hit(request)

    def _end_in_error(self, request_ids: Iterable[str]) -> None:
        self._ended_in_error += self.finish_requests(request_ids, RequestStatus.FINISHED_ERROR)

    # Steps

    def has_requests(self) -> bool:
        return bool(super().has_requests() or self.ledger.has_work)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._dismiss_finished()
        side_caches.drop_unused_media(self.encoder_cache_manager)
        violations: list[Violation] = []
        if self.ledger.snapshot.policy.batching == "PerBoundary":
            with self._batching.one_boundary() as turn:
                output = super().schedule(*args, **kwargs)
            violations += self._out_of_turn(output, turn)
        else:
            output = super().schedule(*args, **kwargs)

        violations += self._tracker.check(output, self._tickets)
        for load in getattr(output.kv_connector_metadata, "loads", ()):
            violations += self._tracker.claim(self._tickets[load.request_id], load.blocks)
        for request_id in output.preempted_req_ids or ():
            if ticket := self._tickets.get(request_id):
                self.ledger.abandon(ticket, Cause.PREEMPTED)
                ticket.preempted_in = self.ledger.step
        for new in output.scheduled_new_reqs:
            self._count_prompt(self._admitted[new.req_id])
        if output.num_scheduled_tokens and log.isEnabledFor(logging.DEBUG):
            digests = {self._boundary(request_id) for request_id in output.num_scheduled_tokens}
            log.debug("batch %d: %s", self.ledger.step, " ".join(sorted(digests)))
        self._violations.append(violations)
        output.kvseal_plan = self.ledger.close_step()
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> dict[int, EngineCoreOutputs]:
        try:
            findings = self.board.collect(scheduler_output.kvseal_plan.step)
        except KvsealError as error:
            fatal.record(error)
            raise
        self.ledger.confirm_step()
        violations = self._violations.popleft()
        if findings:
            violations += self._judge(findings, scheduler_output)
        if violations:
            # First, for vLLM then throws away what the step made for these requests.
            self._stop(violations, scheduler_output.kvseal_plan.step)

        update = super().update_from_output
        outputs: dict[int, EngineCoreOutputs] = update(scheduler_output, *args, **kwargs)
        # vLLM tells no client of a request that is finished from outside, and it would hang.
        for request in self._ended_in_error:
            client = outputs.setdefault(request.client_index, EngineCoreOutputs())
            client.outputs.append(endings.error_output(request))
        self._ended_in_error.clear()
        return outputs

    def _boundary(self, request_id: str) -> str:
        return self._tickets[request_id].owner.salt.boundary_digest

    def _out_of_turn(self, output: SchedulerOutput, turn: str | None) -> list[Violation]:
        """Should a later vLLM go round the hooks of `Batching`, requests fail and do not mix."""
        strays = [one for one in output.num_scheduled_tokens if self._boundary(one) != turn]
        return [Violation("scheduler", self._tickets[one], None, None) for one in strays]

    def _count_prompt(self, request: Request) -> None:
        label = self._tickets[request.request_id].owner.salt.tenant_label
        stats = request.prefill_stats
        if stats and not request.num_preemptions and label != RESERVED_LABEL:
            metrics.count_prompt(
                label,
                tokens=request.num_prompt_tokens,
                in_engine=stats.num_local_cached_tokens,
                in_store=stats.num_external_cached_tokens,
                block=self.block_size,
            )

    def _judge(self, findings: list[Finding], output: SchedulerOutput) -> Iterable[Violation]:
        cached, step = output.scheduled_cached_reqs, output.kvseal_plan.step
        # One that sat this step out, and has since begun again, never uses the row that was found.
        computed = {
            one.request_id: one.num_computed_tokens
            for one in self.running
            if self._tickets[one.request_id].preempted_in <= step
        }
        computed |= {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
        computed |= zip(cached.req_ids, cached.num_computed_tokens, strict=True)
        for finding in findings:
            ticket = self.ledger.ticket_numbered(finding.ticket)
            if ticket is None or ticket.request_id not in computed:
                continue
            if not self._tracker.is_litter(finding, computed[ticket.request_id]):
                owner = self.ledger.owner_numbered(finding.owner)
                yield Violation("worker", ticket, finding.block, owner)

    def _stop(self, violations: list[Violation], batch: int) -> None:
        stopping: set[str] = set()
        for violation in violations:
            ticket = violation.ticket
            self.report.violation(violation, batch)
            # Or it has ended meanwhile, and nothing of this step reaches its client.
            if self._tickets.get(ticket.request_id) is ticket:
                stopping |= self._spoiled_with(ticket)
        self.ledger.wipe_null_block()
        self._end_in_error(stopping)

    def _spoiled_with(self, ticket: Ticket) -> set[str]:
        """Blocks are indexed before they are computed, so others may have hit this step's."""
        request = self._admitted[ticket.request_id]
        sound = max(request.num_computed_tokens - request.num_in_flight_tokens, 0)
        spoiled = self._tracker.blocks_from(ticket.request_id, sound)
        spoiled = {block for block in spoiled if self.ledger.owner_of(block) is ticket.owner}
        self.ledger.condemn(spoiled, Cause.VIOLATION)
        self.ledger.abandon(ticket, Cause.VIOLATION)
        peers = (one.request_id for one in self._tickets.values() if one.owner is ticket.owner)
        sharers = {one for one in peers if spoiled & self._tracker.blocks_from(one, 0)}
        return sharers | {ticket.request_id}


class SealedAsyncScheduler(SealedScheduler, AsyncScheduler):  # type: ignore[misc]
    pass
