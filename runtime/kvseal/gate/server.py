"""The gate's process: its ports, its watches and its end."""

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path

from kvseal.core.errors import ConfigError
from kvseal.core.mounted import Mounted
from kvseal.core.pod import Pod
from kvseal.core.policy import Policy
from kvseal.gate import limits, metrics, pipeline
from kvseal.gate.adapters import AdapterTenants
from kvseal.gate.admin import Admin
from kvseal.gate.drain import Drain
from kvseal.gate.engine import Engine
from kvseal.gate.handler import Handler
from kvseal.gate.identity import Authenticator
from kvseal.gate.parts import Gate
from kvseal.gate.ports.listener import listening
from kvseal.gate.ports.pool import Pool, client_capacity
from kvseal.gate.replica_tls import ReplicaTls
from kvseal.gate.replicas import Replicas
from kvseal.gate.resume.resumption import Resumption
from kvseal.gate.resume.streams import Streams
from kvseal.gate.revocation import Revocation
from kvseal.gate.routing.channels import Address, Channels
from kvseal.gate.routing.hop import Hop
from kvseal.gate.routing.offer import fleet_of
from kvseal.gate.routing.router import Router
from kvseal.gate.routing.siblings import Siblings
from kvseal.gate.screening.engines import ROUTES
from kvseal.gate.screening.workers import Workers
from kvseal.gate.settings import Settings
from kvseal.gate.stored.responses import StoredResponses
from kvseal.gate.stored.store import ResponseStore
from kvseal.gate.tenants import Tenants
from kvseal.gate.tls import Tls
from kvseal.gate.usage.log import UsageLog
from kvseal.gate.usage.totals import Totals

WATCH_SECONDS = 1.0

log = logging.getLogger(__name__)


async def serve(
    settings: Settings,
    pod: Pod,
    authenticator: Authenticator,
    when_healthy: Callable[[], None] = lambda: None,
) -> None:
    """Serve until SIGTERM, then drain."""
    for name in ("aiohttp.server", "kvseal.gate.handler"):
        logging.getLogger(name).addFilter(_without_exception_text)
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    tls = Tls(settings.tls) if settings.tls else None
    replica_tls = ReplicaTls(pod.ring, settings.pod_ip)

    async with contextlib.AsyncExitStack() as stack:
        gate = _assemble(settings, pod, authenticator, when_healthy, replica_tls, stack)
        # The admin port has a pool apart, so that no flood of clients can fail a probe.
        clients, admins = gate.connections, Pool(limits.ADMIN_CONNECTIONS)
        admin = Admin(gate, admins, settings.admin_host, settings.admin_token)
        host, listen = settings.host, stack.enter_async_context
        handle = Handler(gate, pipeline.FOR_CLIENTS).handle
        await listen(listening(host, settings.port, handle, clients, tls.context if tls else None))
        if settings.pod_ip:
            handle = Handler(gate, pipeline.FOR_REPLICAS).handle
            await listen(
                listening(host, settings.replica_port, handle, clients, replica_tls.server)
            )
        await listen(listening(settings.admin_host, settings.admin_port, admin.handle, admins))
        log.info(
            "serving up to %d connections on port %d, with admin on port %d",
            *(clients.capacity, settings.port, settings.admin_port),
        )
        # A full collection holds up every stream, and most of what it would walk was imported.
        gc.freeze()
        steps: list[Callable[[], Awaitable[None]]] = [
            gate.engine.probe,
            _file_watch(authenticator, gate),
            gate.usage_log.run,
            gate.sweep,
            functools.partial(_follow_caps, gate),
            clients.sweep,
            admins.sweep,
            *([tls.refresh] if tls else []),
        ]
        if settings.siblings:
            steps += [gate.siblings.discover, gate.siblings.ask, gate.hop.channels.sweep]
        # A watch that fails ends the process: a gate that cannot see a revoked key must not serve.
        async with asyncio.TaskGroup() as group:
            watches = [group.create_task(_repeat(step)) for step in steps]
            await terminated.wait()
            await gate.drain.run(
                settings.drain_timeout,
                clients.close_idle,
                gate.resumption.streams.settle,
                clients.flush,
                gate.usage_log.settle,
            )
            for watch in watches:
                watch.cancel()


def _assemble(
    settings: Settings,
    pod: Pod,
    authenticator: Authenticator,
    when_healthy: Callable[[], None],
    replica_tls: ReplicaTls,
    stack: contextlib.AsyncExitStack,
) -> Gate:
    model = pod.provenance.model
    aliases = dict.fromkeys(settings.model_aliases, model)
    workers = Workers(settings.engine, settings.media_hosts, settings.pass_fields, aliases)
    engine = Engine(settings.engine_socket, model, workers.learn, when_healthy)
    stack.push_async_callback(engine.close)
    replicas = Replicas(settings.pod_ip, settings.replica_port, replica_tls)
    totals = Totals(pod.provenance.model)
    metrics.REGISTRY.register(totals)
    usage_log = UsageLog(engine, totals)
    for part in (workers, replicas, usage_log):
        stack.push_async_callback(part.close)
    connections = Pool(client_capacity(_largest_cap(settings, pod.policy())))
    metrics.CONNECTIONS.set_function(connections.__len__)
    hop, siblings = _fleet(settings, pod, replica_tls, connections)
    stack.callback(hop.channels.close)
    stack.callback(siblings.close)
    drain, tenants = Drain(), Tenants()
    revocation = Revocation(pod, authenticator)
    streams = Streams(pod, drain, revocation, settings.resume_grace)
    return Gate(
        settings=settings,
        pod=pod,
        authenticator=authenticator,
        revocation=revocation,
        adapters=_adapters(settings.adapter_tenants),
        engine=engine,
        routes=ROUTES[settings.engine],
        workers=workers,
        tenants=tenants,
        replicas=replicas,
        siblings=siblings,
        router=Router(replicas.own, siblings),
        hop=hop,
        resumption=Resumption(pod, streams, replicas, drain),
        responses=StoredResponses(pod, ResponseStore(pod), replicas),
        connections=connections,
        drain=drain,
        usage_log=usage_log,
        totals=totals,
    )


def _fleet(settings: Settings, pod: Pod, tls: ReplicaTls, pool: Pool) -> tuple[Hop, Siblings]:
    # Idle channels take descriptors that no request accounts for.
    hop = Hop(fleet_of(pod.provenance), Channels(tls.client, lambda: pool.capacity // 8))
    own = Address(settings.pod_ip, settings.replica_port) if settings.pod_ip else None
    names = [Address(*name) for name in settings.siblings]
    return hop, Siblings(names, own, hop.fleet, hop.channels)


def _largest_cap(settings: Settings, policy: Policy) -> int:
    own = (tenant.max_requests or 0 for tenant in policy.tenants.values())
    return max(policy.max_tenant_requests or settings.max_tenant_requests, max(own, default=0))


async def _follow_caps(gate: Gate) -> None:
    """Keep enough connections for the policy's caps on requests, which may have been raised."""
    with contextlib.suppress(ConfigError):
        gate.connections.capacity = client_capacity(_largest_cap(gate.settings, gate.pod.policy()))


def _adapters(file: Path | None) -> Callable[[], AdapterTenants]:
    return Mounted(file, AdapterTenants.loads) if file else AdapterTenants


async def _repeat(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        await step()
        await asyncio.sleep(WATCH_SECONDS)


def _file_watch(authenticator: Authenticator, gate: Gate) -> Callable[[], Awaitable[None]]:
    logged = None

    async def step() -> None:
        nonlocal logged
        await authenticator.refresh()
        try:
            gate.require_files()
            fault = None
        except ConfigError as error:
            fault = str(error)
        if fault != logged:
            log.warning(
                "%s", f"refusing all requests: {fault}" if fault else "the files load again"
            )
        logged = fault

    return step


def _without_exception_text(record: logging.LogRecord) -> bool:
    """Keep an exception's type and place. Its text may quote a request: aiohttp's parser does."""
    if record.exc_info and (error := record.exc_info[1]):
        places = traceback.extract_tb(error.__traceback__)
        place = f" at {places[-1].filename}:{places[-1].lineno}" if places else ""
        record.msg = f"{record.getMessage()}: {type(error).__name__}{place}"
        record.args = record.exc_info = None
    return True
