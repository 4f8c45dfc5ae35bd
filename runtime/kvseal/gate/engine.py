"""The engine, at the other end of a Unix socket."""

import asyncio
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import aiohttp
from aiohttp.connector import Connection

from kvseal.gate import metrics
from kvseal.gate.access import Access
from kvseal.gate.refusal import Refusal, unavailable

# Generous, because a busy engine is not a broken one. A dead one refuses at once.
PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)
USAGE_TIMEOUT = aiohttp.ClientTimeout(total=30)
METRICS_TIMEOUT = aiohttp.ClientTimeout(total=5)
SCHEMA_TIMEOUT = aiohttp.ClientTimeout(total=60)  # vLLM takes seconds to build it
STATUS_TIMEOUT = aiohttp.ClientTimeout(total=2)
# vLLM closes a connection that is idle for 5 seconds. A request that crossed that would fail.
IDLE_SECONDS = 1
BRIEF_SECONDS = 0.5
PROBE_PAUSE_SECONDS = 0.05

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    """What the engine has done for one request. engines/api/usage.py has the other end."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    first_token_at: float | None
    final: bool


class _Reply(aiohttp.ClientResponse):
    """A reply whose connection is not used again after an error: vLLM may hang up unannounced."""

    async def start(self, connection: Connection) -> Self:
        protocol = connection.protocol
        await super().start(connection)
        if protocol is not None and self.status != 200:
            self.content.on_eof(protocol.close)
        return self


class Engine:
    def __init__(
        self,
        socket: Path,
        model: str,
        learn: Callable[[bytes | None], None],
        when_healthy: Callable[[], None],
    ) -> None:
        """Each time that it turns healthy, `learn` is given its OpenAPI schema, if it has one."""
        self.may_have_adapters = True
        """False only once the engine has listed the model and nothing else."""
        self.has_started = False
        """Whether it has ever been healthy, and so has told the gate which fields it knows."""
        self.fault: str | None = None
        """Why it has taken itself out of service, if it has."""
        self._model, self._learn, self._when_healthy = model, learn, when_healthy
        self._healthy = False
        self._probing: asyncio.Task[None] | None = None
        self._session = aiohttp.ClientSession(
            "http://engine",
            connector=aiohttp.UnixConnector(str(socket), keepalive_timeout=IDLE_SECONDS, limit=0),
            response_class=_Reply,
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity"},
        )

    async def close(self) -> None:
        if self._probing:
            self._probing.cancel()
        await self._session.close()

    async def probe(self) -> None:
        await asyncio.shield(self._one_probe())

    async def probe_briefly(self) -> None:
        """Wait a moment for a probe: a dead engine is seen at once, and a slow one passes."""
        await asyncio.wait([self._one_probe()], timeout=BRIEF_SECONDS)

    def require_healthy(self) -> None:
        if not self._healthy:
            raise _not_healthy()

    async def scrape(self) -> bytes:
        return await self._get("/metrics", METRICS_TIMEOUT) or b""

    async def status(self) -> dict[str, object] | None:
        """The engine's own status. One that is not healthy is asked too, since it says why."""
        try:
            status = json.loads(await self._get("/kvseal/status", STATUS_TIMEOUT) or "null")
        except ValueError:
            return None
        return status if isinstance(status, dict) else None

    async def usage(self, ids: Sequence[str]) -> dict[str, Reading] | None:
        """The readings of those requests that the engine knows. None if it may yet answer."""
        path = "/kvseal/usage?id=" + "&id=".join(ids)
        try:
            async with self._session.get(
                path, timeout=USAGE_TIMEOUT, allow_redirects=False
            ) as reply:
                readings = json.loads(await reply.read())
            return {id_: Reading(**reading) for id_, reading in readings.items()}
        except (aiohttp.ClientError, TimeoutError):
            return None if self._healthy else {}
        except (ValueError, TypeError, AttributeError):
            return {}

    async def send(
        self, method: str, path: str, body: bytes, access: Access
    ) -> aiohttp.ClientResponse:
        """Send a request with no client's header but `traceparent`: engines take ids in others."""
        headers = {"Content-Type": "application/json", "X-Request-Id": access.own_id}
        if access.traceparent:
            headers["traceparent"] = access.traceparent
        access.reached_engine = True
        try:
            return await self._session.request(
                method,
                path,
                data=aiohttp.BytesPayload(body),
                headers=headers,
                allow_redirects=False,
            )
        except aiohttp.ClientConnectorError:
            raise _not_healthy() from None
        except aiohttp.ClientError:
            raise failed() from None

    def _one_probe(self) -> asyncio.Task[None]:
        """The probe that is running, or a new one. Anyone can ask, so all who do share it."""
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe())
        return self._probing

    async def _probe(self) -> None:
        await asyncio.sleep(PROBE_PAUSE_SECONDS)
        healthy = await self._get("/health", PROBE_TIMEOUT) is not None
        if healthy != self._healthy:
            log.info("the engine is %s", "healthy" if healthy else "not healthy")
            if healthy:
                self.may_have_adapters = await self._models() != [self._model]
                self._learn(await self._get("/openapi.json", SCHEMA_TIMEOUT))
                self.has_started = True
                self._when_healthy()
        self._healthy = healthy
        metrics.ENGINE_UP.set(healthy)
        self._note_fault(None if healthy else (await self.status() or {}).get("fault"))

    def _note_fault(self, cause: object) -> None:
        fault = f"the engine is out of service until it is restarted ({cause})" if cause else None
        if fault and fault != self.fault:
            log.error("%s; every request gets a 503, and the engine's log has more", fault)
        self.fault = fault

    async def _models(self) -> list[object] | None:
        try:
            listing = json.loads(await self._get("/v1/models", PROBE_TIMEOUT) or "null")
            return [model["id"] for model in listing["data"]]
        except (ValueError, KeyError, TypeError):
            return None

    async def _get(self, path: str, limit: aiohttp.ClientTimeout) -> bytes | None:
        try:
            async with self._session.get(path, timeout=limit, allow_redirects=False) as reply:
                return await reply.read() if reply.status == 200 else None
        except (aiohttp.ClientError, TimeoutError):
            return None


def failed() -> Refusal:
    return Refusal(502, "engine_failed", "the engine stopped before it had answered; try again")


def _not_healthy() -> Refusal:
    return unavailable("engine_unavailable", "the engine is not healthy")
