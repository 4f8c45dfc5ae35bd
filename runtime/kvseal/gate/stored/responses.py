"""Continuing, fetching and deleting a stored response, on whichever replica holds it."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
from aiohttp import web

from kvseal.core.boundary import tenant_label
from kvseal.core.pod import Pod
from kvseal.gate.access import Access
from kvseal.gate.refusal import Refusal, unavailable, wrong_method
from kvseal.gate.relay import in_pieces
from kvseal.gate.replicas import OWNER, TENANT, NoHolder, Replicas
from kvseal.gate.salting import Caller, Generation
from kvseal.gate.screening import templates
from kvseal.gate.screening.responses import BEFORE_ITEMS, ID_PREFIX
from kvseal.gate.screening.routes import RESPONSES
from kvseal.gate.screening.screened import Screened
from kvseal.gate.stored.recorder import Keep
from kvseal.gate.stored.store import Record, ResponseStore
from kvseal.gate.tenants import Reserve

TRANSFER_SECONDS = 30


@dataclass(frozen=True)
class StoredResponses:
    pod: Pod
    store: ResponseStore
    replicas: Replicas

    async def begin(
        self, screened: Screened, caller: Caller, reserve: Reserve
    ) -> tuple[Screened, Keep | None]:
        """The request with the conversation before it, and what will store its response."""
        ring, policy = self.pod.ring(), self.pod.policy()
        owner = caller.boundary.digest(ring)
        generation = Generation.present(caller.identity.tenant, ring, policy)
        items = screened.before_salt[len(BEFORE_ITEMS) : screened.items_end]
        opening = screened.opening
        if screened.previous is not None:
            before = await self._find("GET", screened.previous, caller, reserve)
            templates.require_room_in(before.conversation, screened.variable_bytes)
            items, opening = _joined(before.conversation, items), before.opening
        id_ = ID_PREFIX + self.replicas.new_id(ring)
        head = b'{"request_id":"%s",%s' % (id_.encode(), BEFORE_ITEMS[1:])
        data = b"".join((head, items, screened.before_salt[screened.items_end :]))

        def keep(response: Any) -> None:
            conversation = _joined(items, _dumps(response["output"])[1:-1])
            record = Record(generation.number, opening, conversation, _dumps(response))
            self.store.put(id_, record, owner, generation)

        whole_turn = replace(screened, before_salt=data, opening=opening)
        return whole_turn, keep if screened.store else None

    def holder_of(self, id_: str) -> str | None:
        """The replica that made a response, and so has its conversation's cache."""
        try:
            other = self.replicas.other_holder(id_.removeprefix(ID_PREFIX), self.pod.ring())
        except NoHolder:
            return None
        return other or self.replicas.own

    async def for_client(
        self, id_: str, caller: Caller, reserve: Reserve, request: web.BaseRequest, access: Access
    ) -> web.StreamResponse:
        if request.method not in ("GET", "DELETE"):
            raise wrong_method("GET, DELETE")
        access.boundary_digest = caller.boundary.digest(self.pod.ring())
        record = await self._find(request.method, id_, caller, reserve)
        deleted = _dumps({"id": id_, "object": "response", "deleted": True})
        answer = record.response if request.method == "GET" else deleted
        return await in_pieces(request, "application/json", access, answer)

    async def for_replica(
        self, id_: str, request: web.BaseRequest, access: Access
    ) -> web.StreamResponse:
        """Give a record to another replica, which has authenticated the owner that it names."""
        if not (record := self._here(request.method, id_, request.headers.get(OWNER, ""))):
            raise _not_found()
        head = f"{record.generation}\n{record.opening}\n".encode()
        parts = head, record.conversation, b"\n", record.response
        return await in_pieces(request, "text/plain", access, *parts)

    async def _find(self, method: str, id_: str, caller: Caller, reserve: Reserve) -> Record:
        ring = self.pod.ring()
        owner = caller.boundary.digest(ring)
        try:
            if holder := self.replicas.other_holder(id_.removeprefix(ID_PREFIX), ring):
                vouched = {OWNER: owner, TENANT: tenant_label(ring, caller.identity.tenant)}
                record = await self._there(holder, method, id_, vouched, reserve)
            elif (record := self._here(method, id_, owner)) and method == "GET":
                reserve(record.size)
        except (NoHolder, aiohttp.ClientError, TimeoutError):
            record = None
        # Another replica may not have heard of a purge, or of the switch, yet.
        tenant = caller.identity.tenant
        if record and Generation(tenant, ring.identity, record.generation).may_keep(self.pod):
            return record
        raise _not_found()

    def _here(self, method: str, id_: str, owner: str) -> Record | None:
        if (record := self.store.get(id_, owner)) and method == "DELETE":
            self.store.remove(id_)
        return record

    async def _there(
        self, holder: str, method: str, id_: str, vouched: Mapping[str, str], reserve: Reserve
    ) -> Record | None:
        path = f"{RESPONSES}/{id_}"
        asking = self.replicas.ask(holder, method, path, vouched)
        async with asyncio.timeout(TRANSFER_SECONDS), await asking as reply:
            if reply.status == 404:
                return None
            if reply.status != 200:
                raise unavailable("gate_full", "the replica that holds this response is busy")
            data = bytearray()
            async for chunk in reply.content.iter_any():
                reserve(len(chunk))
                data += chunk
        generation, opening, conversation, response = bytes(data).split(b"\n")
        return Record(int(generation), opening.decode(), conversation, response)


def _joined(*items: bytes) -> bytes:
    return b",".join(filter(None, items))


def _dumps(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _not_found() -> Refusal:
    """The one answer for another's response and for one that never was."""
    message = (
        "no such response is stored for this tenant, user, agent and session; it may have expired "
        "or been purged, so send the whole conversation as input"
    )
    return Refusal(404, "previous_response_not_found", message)
