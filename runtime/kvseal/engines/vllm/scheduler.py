"""vLLM's scheduler, with the supervisor round each step. vLLM does not start without it.

Every request passes through here, from any front end. Nothing that a request does may raise here,
because that would stop the engine for every tenant.
"""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request, RequestStatus

from kvseal.core.errors import KvsealError
from kvseal.core.pod import Pod
from kvseal.engines.contract import Call, PolicySnapshot, Ticket
from kvseal.engines.launch import fatal, logs
from kvseal.engines.vllm import control, finish_reasons, grammars, resolved, side_caches
from kvseal.engines.vllm.batching import Batching
from kvseal.engines.vllm.patches import SCHEDULER
from kvseal.engines.vllm.settings import VLLM
from kvseal.engines.vllm.tracker import PoolTracker

log = logging.getLogger(__name__)

CUT_SHORT = (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)


def build(vllm_config: VllmConfig, **kwargs: Any) -> Scheduler:
    """Make the scheduler. It is no class, since vLLM decides late whether to be asynchronous."""
    asynchronous = vllm_config.scheduler_config.async_scheduling
    with fatal.recording(), VLLM.hooking("scheduler"):
        logs.configure()
        SCHEDULER.subclass(SealedScheduler)
        SCHEDULER.replace(EngineCore, "kvseal_call", control.answer)
        return (SealedAsyncScheduler if asynchronous else SealedScheduler)(vllm_config, **kwargs)


class SealedScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, vllm_config: VllmConfig, **kwargs: Any) -> None:
        self._pod = Pod.from_env()
        resolved.check(vllm_config, self._pod)
        # The gate lets no request have a priority, and a heap could not be put in a fair order.
        vllm_config.scheduler_config.policy = "fcfs"
        super().__init__(vllm_config, **kwargs)
        self._tracker = PoolTracker(self, self._pod.provenance.revision)
        self.supervisor, self._tickets = self._tracker.supervisor, self._tracker.tickets
        self._batching = Batching(self, self.supervisor, self._tickets)
        self._stopped_by_text: set[str] = set()
        self.grammars = grammars.Grammars(self.structured_output_manager, vllm_config)
        self.supervisor.followers.append(self.grammars.cache.follow)
        SCHEDULER.wrap(self.kv_cache_manager, "prefix_cache_lookup_enabled", self._may_hit)
        if self.connector is not None:
            self.connector.bind_supervisor(self.supervisor)
        self._follow_policy()

    def answer(self, call: Call) -> Any:
        if call == "tick":
            self._follow_policy()
            if slow := grammars.too_slow(self._tickets[one.request_id] for one in self.running):
                self._tracker.end_in_error(slow)
        return self.supervisor.answer(call)

    def _follow_policy(self) -> None:
        self.supervisor.follow(PolicySnapshot.read(self._pod, time.time()))

    # Requests

    def add_request(self, request: Request) -> None:
        # Admission drops these too. Here a string in their place would stop the engine.
        request.kv_transfer_params = request.ec_transfer_params = None
        self._end_tickets()
        if request.request_id in self.requests:
            log.warning("dropped a request whose id is in use, which would join another's state")
            return
        self._follow_policy()
        if holder := self.supervisor.verify(request.cache_salt):
            request.kvseal_tenant = holder.tenant
            side_caches.scope_media(request)
            self.grammars.begin(request, holder)
            ticket = self.supervisor.admit(request.request_id, holder, request)
            self._tickets[request.request_id] = ticket
        super().add_request(request)
        if holder is None:
            log.warning("refused a request that reached the scheduler with no valid salt")
            # Finished before it is ever scheduled. That also makes the engine take a step.
            self._tracker.end_in_error([request.request_id])
        elif self.connector is not None:
            self.connector.begin(ticket)

    def finish_requests(self, request_ids: str | Iterable[str] | None, finished_status: Any) -> Any:
        if request_ids is not None and not isinstance(request_ids, str):
            request_ids = list(request_ids)
            stopped = finish_reasons.stopped_by_text(request_ids)
            self._stopped_by_text |= stopped & self._tickets.keys()
        return super().finish_requests(request_ids, finished_status)

    def _end_tickets(self) -> None:
        for name in self.finished_req_ids:
            if (ticket := self._tickets.get(name)) and ticket.request.is_finished():
                aborted = ticket.request.status in CUT_SHORT and name not in self._stopped_by_text
                self.supervisor.finish(self._tickets.pop(name), aborted=aborted)
                self._stopped_by_text.discard(name)

    def _may_hit(self, may_hit: Callable[[Request], bool], request: Request) -> bool:
        return not self._tickets[request.request_id].owner.bar and may_hit(request)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        return self._batching.may_start(request, super()._handle_blocked_waiting_request)

    # Steps

    def has_requests(self) -> bool:
        return bool(super().has_requests() or self.supervisor.ledger.has_work)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._end_tickets()
        side_caches.drop_unused_media(self.encoder_cache_manager)
        supervisor, tickets = self.supervisor, self._tickets
        output = self._batching.schedule(super().schedule, args, kwargs)
        self._tracker.check(output)
        for name in output.preempted_req_ids or ():
            if ticket := tickets.get(name):
                supervisor.preempt(ticket)
        for new in output.scheduled_new_reqs:
            request = tickets[new.req_id].request
            if (stats := request.prefill_stats) and not request.num_preemptions:
                hits = stats.num_local_cached_tokens, stats.num_external_cached_tokens
                supervisor.count_prompt(tickets[new.req_id], request.num_prompt_tokens, *hits)
        output.kvseal_plan = supervisor.plan_step(
            map(tickets.__getitem__, output.num_scheduled_tokens)
        )
        self._tracker.checkpoints.release()
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> dict[int, EngineCoreOutputs]:
        try:
            self.supervisor.confirm_step(lambda ticket: _computed_before(scheduler_output, ticket))
        except KvsealError as error:
            fatal.record(error)
            raise
        update = super().update_from_output
        outputs: dict[int, EngineCoreOutputs] = update(scheduler_output, *args, **kwargs)
        # vLLM tells no client of a request that is finished from outside, and it would hang.
        for request in self._tracker.ended_in_error:
            client = outputs.setdefault(request.client_index, EngineCoreOutputs())
            client.outputs.append(finish_reasons.error_output(request))
        self._tracker.ended_in_error.clear()
        return outputs


class SealedAsyncScheduler(SealedScheduler, AsyncScheduler):  # type: ignore[misc]
    pass


def _computed_before(output: SchedulerOutput, ticket: Ticket) -> int | None:
    cached, request = output.scheduled_cached_reqs, ticket.request
    computed = {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
    computed |= zip(cached.req_ids, cached.num_computed_tokens, strict=True)
    # One that sat this step out, and has since begun again, never uses the row that was found.
    is_running = request and request.status == RequestStatus.RUNNING
    if is_running and ticket.preempted_in <= output.kvseal_plan.step:
        computed.setdefault(ticket.request_id, request.num_computed_tokens)
    return computed.get(ticket.request_id)
