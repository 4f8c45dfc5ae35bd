"""The stages that a request passes, once each and in the order of this file.

The first to return a reply, or to raise a Refusal, ends it. The lists are at the bottom.
"""

import contextlib
import time

from aiohttp import web

from kvseal.core.binder import Binder
from kvseal.core.boundary import tenant_label
from kvseal.core.errors import KvsealError
from kvseal.gate import body, callers, metrics, origins, room
from kvseal.gate.exchange import HEALTH, Exchange
from kvseal.gate.handler import Stage
from kvseal.gate.parts import Gate
from kvseal.gate.ports.pool import Group
from kvseal.gate.redaction import EventRedactor, Filter, Redactor
from kvseal.gate.refusal import Refusal, unavailable
from kvseal.gate.relay import EVENTS, empty, in_pieces, relay, whole
from kvseal.gate.replicas import LAST_EVENT, TENANT
from kvseal.gate.resume import resumption
from kvseal.gate.routing import hop
from kvseal.gate.routing.offer import FLEET, HEARTBEAT, LOAD, OFFER, Claim, Offer
from kvseal.gate.salting import Caller, Generation, SignedSalt, salt_of
from kvseal.gate.screening.routes import MODELS, RESPONSES
from kvseal.gate.stored.recorder import ResponseRecorder

Reply = web.StreamResponse
# Tells a caller among how many replicas its request was placed, which a probe must know.
REPLICAS = "X-Kvseal-Replicas"


async def allow_origin(gate: Gate, exchange: Exchange) -> Reply | None:
    """Let an allowed web page read the reply, and answer its preflight, which has no key."""
    request, allowed = exchange.request, gate.settings.allowed_origins
    exchange.access.reply_headers |= origins.reply_headers(request, allowed)
    if not origins.is_preflight(request):
        return None
    exchange.access.reply_headers |= origins.preflight_headers(request, allowed)
    return empty(204, exchange.access)


async def answer_health(gate: Gate, exchange: Exchange) -> Reply | None:
    """Tell anyone whether the gate is ready, and nothing more."""
    if exchange.path != HEALTH or exchange.request.method not in ("GET", "HEAD"):
        return None
    try:
        gate.require_ready()
    except KvsealError:
        return empty(503, exchange.access)
    return empty(200, exchange.access)


async def refuse_if_draining(gate: Gate, exchange: Exchange) -> None:
    """A stopping gate takes no new work. It still lets a client come back for its stream."""
    if not _is_resume(exchange):
        gate.drain.require_admitting()


async def identify(gate: Gate, exchange: Exchange) -> None:
    """Find the caller. From here on its connection is kept, and a revoked key ends the request."""
    exchange.access.model = gate.pod.provenance.model
    identity = await callers.authenticate(gate, exchange)
    exchange.caller = Caller.of(exchange.request, identity, gate.pod.provenance)
    await callers.keep_connected(gate, exchange)


async def find_route(gate: Gate, exchange: Exchange) -> None:
    if not exchange.stored_id:
        exchange.route = gate.routes.find(exchange.request.method, exchange.path)
        in_fleet = gate.engine.has_started and gate.siblings.any_ready()
        exchange.movable = in_fleet and exchange.route.method == "POST"


async def resume_stream(gate: Gate, exchange: Exchange) -> Reply | None:
    """Go on with a stream that was cut off. It already has a place among its tenant's requests."""
    if not _is_resume(exchange):
        return None
    request, access = exchange.request, exchange.access
    binder = gate.resumption.binder_of(request, access, exchange.caller.boundary)
    # We have no use for the body, but a client reads nothing until it has sent it.
    if request.can_read_body:
        with gate.tenants.holding_body(exchange.tenant) as reserve:
            await body.read(request, reserve)
        await callers.identify_again(gate, exchange)
    return await gate.resumption.for_client(binder, request, access)


async def admit(gate: Gate, exchange: Exchange) -> None:
    """Count the request, and then its body, against its tenant's limits."""
    if not exchange.movable:
        room.count(gate, exchange)
    room.hold_body(gate, exchange)


async def answer_stored(gate: Gate, exchange: Exchange) -> Reply | None:
    """Fetch or delete a stored response, which needs no engine."""
    if not exchange.stored_id:
        return None
    return await gate.responses.for_client(
        exchange.stored_id, exchange.caller, exchange.reserve, exchange.request, exchange.access
    )


async def require_engine(gate: Gate, exchange: Exchange) -> None:
    if not exchange.movable:
        gate.engine.require_healthy()


async def screen(gate: Gate, exchange: Exchange) -> None:
    """Receive the body, and keep of it what the engine may see."""
    exchange.resumable = resumption.is_asked_for(exchange.request)
    if exchange.route.method == "POST":
        with room.arriving(gate, exchange):
            data = await body.read(exchange.request, exchange.reserve)
            exchange.access.elsewhere = False  # a sibling's request is ours once it has come whole
            exchange.screened = await gate.workers.screen(exchange.route, data, exchange.tenant)
        exchange.received = data if exchange.movable else b""


async def place(gate: Gate, exchange: Exchange) -> Reply | None:
    """Pass the request to the first replica in its ranking that has room, unless that is ours."""
    if not exchange.movable:
        return None
    exchange.access.reply_headers[REPLICAS] = str(1 + len(gate.siblings.ready()))
    previous = exchange.screened.previous
    holder = gate.responses.holder_of(previous) if previous else None
    key = room.conversation(gate, exchange)
    for sibling, claim in gate.router.candidates(key, holder):
        if not sibling:
            with contextlib.suppress(Refusal):
                room.take(gate, exchange, claim)
                return None
        # A kubelet tells a stopping pod of no revoked key, so that pod vouches for nobody.
        elif not gate.drain.begun:
            await callers.require_fresh(gate, exchange)
            if (reply := await gate.hop.pass_on(exchange, sibling, claim)) is not None:
                return reply
    room.take(gate, exchange, Claim(key))  # so that the client hears this replica's own reason
    return None


async def settle_here(_: Gate, exchange: Exchange) -> None:
    """The request moves no more. Let the client's bytes go, and count what screening left out."""
    exchange.received = b""
    if dropped := exchange.screened.dropped:
        exchange.access.dropped_fields = dropped
        metrics.DROPPED_FIELDS.labels(exchange.route.path).inc(dropped)


async def continue_conversation(gate: Gate, exchange: Exchange) -> None:
    """Put the stored conversation before the input of a request for a response."""
    if exchange.route.path == RESPONSES:
        exchange.screened, exchange.keep = await gate.responses.begin(
            exchange.screened, exchange.caller, exchange.reserve
        )


async def make_salt(gate: Gate, exchange: Exchange) -> None:
    """Sign the salt, for the caller and under the keyring and the policy of this moment.

    A slow upload must not carry a key past its revocation, or an old generation past a purge. So
    the caller is checked again, and nothing is awaited from there to the signing.
    """
    await callers.identify_again(gate, exchange)
    tenant, screened, access = exchange.tenant, exchange.screened, exchange.access
    if gate.engine.may_have_adapters and (asked := screened.adapters(gate.pod.provenance.model)):
        gate.adapters().require(tenant, asked)
        access.model = min(asked)
    ring, policy = gate.pod.ring(), gate.pod.policy()
    boundary = exchange.caller.scoped(policy.for_tenant(tenant), screened.narrowing)
    salt = salt_of(boundary, screened.opening, ring, policy, time.time())
    access.tenant_label, access.boundary_digest = salt.tenant_label, salt.boundary_digest
    generation = Generation(tenant, ring.identity, salt.generation)
    exchange.salt = SignedSalt(salt.sign(ring, boundary.revision), ring, generation)


async def send(gate: Gate, exchange: Exchange) -> None:
    """Send the salted body to the engine, and wait for the head of its reply."""
    accepted = await _send_once(gate, exchange)
    # An emergency rotation can fall between our signing and the engine's checking.
    if not accepted and gate.pod.ring().identity != exchange.salt.ring.identity:
        await make_salt(gate, exchange)
        accepted = await _send_once(gate, exchange)
    if not accepted:
        raise unavailable("salt_refused", "the engine and the gate hold different keys")


async def release_body(_: Gate, exchange: Exchange) -> None:
    """Let the body's memory go, since a stream may last for minutes."""
    exchange.release_body()


async def list_models(gate: Gate, exchange: Exchange) -> Reply | None:
    """Answer with the models that this tenant may see."""
    if exchange.route.path != MODELS or exchange.reply.status != 200:
        return None
    everyones = await whole(exchange.reply)
    model, aliases = gate.pod.provenance.model, gate.settings.model_aliases
    own = gate.adapters().listing(exchange.tenant, model, aliases, everyones)
    return await in_pieces(exchange.request, "application/json", exchange.access, own)


async def stream_resumably(gate: Gate, exchange: Exchange) -> Reply | None:
    """Hand the reply to a stream that outlives this connection, if the client asked for one."""
    salt, caller, streams = exchange.salt, exchange.caller, gate.resumption.streams
    if not (exchange.resumable and _has_events(exchange) and salt.generation.may_keep(gate.pod)):
        return None
    binder = Binder.of(caller.boundary, salt.ring, gate.replicas.new_id(salt.ring))
    # While its client is away, it keeps its connection to the engine and goes on using tokens.
    in_flight = exchange.while_in_flight
    in_flight.enter_context(gate.usage_log.recording(exchange.access))
    in_flight.enter_context(gate.connections.counting(Group("tenant", exchange.tenant)))
    stream = streams.add(binder, exchange.route.path, salt.generation, _filter(exchange))
    streams.fill(stream, exchange.reply, caller.identity, in_flight.pop_all())
    return await streams.send(stream, exchange.request, exchange.access)


async def relay_reply(_: Gate, exchange: Exchange) -> Reply:
    return await relay(exchange.request, exchange.reply, _filter(exchange), exchange.access)


async def answer_replica(gate: Gate, exchange: Exchange) -> Reply | None:
    """Give another replica a stored response or a stream. It has checked the caller."""
    request, access = exchange.request, exchange.access
    if FLEET in request.headers:
        return None
    # Each request has its own handshake, so none gets by on a keyring that has been replaced.
    access.reply_headers["Connection"] = "close"
    with gate.connections.serving(request, Group("replicas", request.headers.get(TENANT, ""))):
        if exchange.stored_id:
            return await gate.responses.for_replica(exchange.stored_id, request, access)
        return await gate.resumption.for_replica(request, access)


async def greet_sibling(gate: Gate, exchange: Exchange) -> Reply | None:
    """Tell our load to a gate of our own fleet, if we are ready for its requests."""
    request, access = exchange.request, exchange.access
    exchange.from_sibling = access.elsewhere = True
    if not gate.replicas.tls.admitted(request.transport):
        access.reply_headers["Connection"] = "close"
        raise unavailable("keyring_replaced", "this connection is older than the keyring")
    if not gate.settings.siblings or request.headers[FLEET] != gate.hop.fleet:
        raise unavailable("another_fleet", "this replica is of another revision, or routes nothing")
    gate.require_ready()
    access.reply_headers[LOAD] = str(gate.router.load)
    return empty(200, access) if exchange.path == HEARTBEAT else None


async def accept_offer(gate: Gate, exchange: Exchange) -> None:
    """Take a sibling's word for the caller, and its request if there is room for it.

    Our own keys and policy judge that caller when its salt is made, as they do any other.
    """
    request = exchange.request
    offer = Offer.loads(request.headers.get(OFFER, ""), gate.pod.provenance)
    exchange.caller, exchange.access.model = offer.caller, gate.pod.provenance.model
    exchange.route = gate.routes.find(request.method, exchange.path)
    exchange.access.tenant_label = tenant_label(gate.pod.ring(), exchange.tenant)
    await callers.keep_connected(gate, exchange)
    room.take(gate, exchange, offer.claim)
    room.hold_body(gate, exchange)
    await hop.accept(exchange, gate.router.load)


SERVING: tuple[Stage, ...] = (
    settle_here,
    continue_conversation,
    make_salt,
    send,
    release_body,
    list_models,
    stream_resumably,
    relay_reply,
)
FOR_CLIENTS: tuple[Stage, ...] = (
    allow_origin,
    answer_health,
    refuse_if_draining,
    identify,
    find_route,
    resume_stream,
    admit,
    answer_stored,
    require_engine,
    screen,
    place,
    *SERVING,
)
FOR_REPLICAS: tuple[Stage, ...] = (answer_replica, greet_sibling, accept_offer, screen, *SERVING)


def _is_resume(exchange: Exchange) -> bool:
    return LAST_EVENT in exchange.request.headers and not exchange.stored_id


async def _send_once(gate: Gate, exchange: Exchange) -> bool:
    """Returns whether the engine took the salt."""
    route, salt = exchange.route, exchange.salt
    with contextlib.ExitStack() as attempt:
        attempt.enter_context(gate.tenants.during(salt.generation))
        exchange.reply = await gate.engine.send(
            route.method,
            route.path,
            exchange.screened.salted(salt.text),
            exchange.access,
        )
        # Closing an unfinished reply's connection aborts its request.
        attempt.callback(exchange.reply.close)
        if exchange.reply.headers.get("X-Kvseal-Salt") == "refused":
            return False
        exchange.while_in_flight.push(attempt.pop_all())
    return True


def _has_events(exchange: Exchange) -> bool:
    return exchange.reply.status == 200 and exchange.reply.content_type == EVENTS


def _filter(exchange: Exchange) -> Filter:
    """What the reply passes through: redaction, and then the recorder of a stored response."""
    salt, events = exchange.salt.text, _has_events(exchange)
    redactor = EventRedactor(salt) if events else Redactor(salt)
    return ResponseRecorder(redactor, exchange.keep, events=events) if exchange.keep else redactor
