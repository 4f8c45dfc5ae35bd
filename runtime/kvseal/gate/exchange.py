"""One request and its reply: what each stage leaves for those after it."""

import contextlib

import aiohttp
from aiohttp import web

from kvseal.gate.access import Access
from kvseal.gate.salting import Caller, SignedSalt
from kvseal.gate.screening.routes import STORED, Route, Routes
from kvseal.gate.screening.screened import Screened
from kvseal.gate.stored.recorder import Keep
from kvseal.gate.tenants import Reserve

HEALTH = "/health"
NO_BODY = Screened()


class Exchange:
    # Each is set by a stage, in this order.
    from_sibling = False
    checked_at: float
    caller: Caller
    route: Route
    movable = False
    """Whether a sibling may be given it, and so it takes no room here until it is placed."""
    reserve: Reserve
    accepted = False
    """Whether a sibling's offer has been taken."""
    resumable: bool
    received: bytes | bytearray = b""
    """The body as the client sent it, for as long as it may move."""
    screened: Screened = NO_BODY
    keep: Keep | None = None
    salt: SignedSalt
    reply: aiohttp.ClientResponse

    def __init__(self, request: web.BaseRequest, routes: Routes) -> None:
        self.request, self.path = request, request.rel_url.raw_path
        self.access = Access.of(request)
        self.stored_id = routes.stored_id(self.path)
        if self.stored_id or self.path in routes.served or self.path == HEALTH:
            self.access.route = STORED if self.stored_id else self.path
        self.while_connected = contextlib.AsyncExitStack()
        """Closed when this client has been answered, or has left."""
        self.while_in_flight = contextlib.ExitStack()
        """Closed before that, unless a resumable stream takes it over."""
        self.while_body_held = contextlib.ExitStack()
        """Closed once the engine has the body."""

    @property
    def tenant(self) -> str:
        return self.caller.identity.tenant

    def release_body(self) -> None:
        self.received, self.screened = b"", NO_BODY
        if self.keep:  # it has the conversation until the response is whole
            self.while_in_flight.push(self.while_body_held.pop_all())
        self.while_body_held.close()
