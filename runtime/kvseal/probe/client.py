"""One timed request to an OpenAI-compatible server.

Nothing that the server says reaches a message, because servers repeat keys in their errors.
`http.client` follows no redirect, uses no proxy and retries nothing.
"""

import contextlib
import http.client
import json
import re
import ssl
import time
from dataclasses import dataclass
from typing import Any

from kvseal.core.errors import KvsealError
from kvseal.probe.plan import Api
from kvseal.probe.prompts import Prompt
from kvseal.probe.samples import LONGEST, MOST_TOKENS, SHORTEST, Sample, Tenant
from kvseal.probe.target import Target

MOST_REPLY_BYTES = 1 << 20
LONGEST_WAIT = 60
# Other servers ignore these. Both are sent, since a tenant's own headers may replace either.
NARROWING = ("x-kvseal-agent", "x-kvseal-session")
# What a refusal's text shows, for the servers that we know.
HINTS = {
    b"chat template": "the model has no chat template, so use --api completions",
    b"context": "the prompt seems too long for the model, so lower --words",
    b"too long": "the prompt seems too long for the model, so lower --words",
}


class Unusable(KvsealError):
    """The endpoint cannot be probed. This is never a verdict."""


class Passing(Unusable):
    """A fault that may be gone after `wait` seconds."""

    def __init__(self, message: str, wait: float = 1) -> None:
        super().__init__(message)
        self.wait = wait


@dataclass
class Client:
    target: Target
    api: Api
    tls: ssl.SSLContext | None
    timeout: float
    pause: float
    model: str = ""
    requests: int = 0
    replicas: int = 1
    """The most that the server has said that it routes among."""

    def only_model(self) -> str:
        try:
            _, listing = self._exchange("a", "models", None, {})
        except Passing:
            raise
        except Unusable as error:
            raise Unusable(f"{error}. If it lists no models, name one with --model") from None
        match listing:
            case {"data": [{"id": str(name)}]} if name and not self.target.is_echoed_in(name):
                return name
        raise Unusable("the server does not list exactly one model; name one with --model")

    def ask(self, tenant: Tenant, prompt: Prompt) -> Sample:
        """With one token to make, the time of the reply is the time to read the prompt."""
        body: dict[str, Any] = {"model": self.model, "max_tokens": 1}
        if self.api == "chat":
            # The prefix is a turn of its own, since some caches and routers go by whole messages.
            turns = [("user", prompt.prefix), ("assistant", "OK"), ("user", prompt.ending)]
            body["messages"] = [{"role": role, "content": text} for role, text in turns]
        else:
            body["prompt"] = f"{prompt.prefix} {prompt.ending}"
        route = "chat/completions" if self.api == "chat" else "completions"
        narrowing = dict.fromkeys(NARROWING, f"probe-{prompt.detour}") if prompt.detour else {}
        seconds, reply = self._exchange(tenant, route, json.dumps(body).encode(), narrowing)
        if not isinstance(reply, dict) or not reply.get("choices"):
            raise Passing(f"the reply from /{route} is not a completion")
        return Sample(
            seconds=min(max(round(seconds, 6), SHORTEST), LONGEST),
            prompt_tokens=_count(reply, "usage", "prompt_tokens"),
            cached_tokens=_count(reply, "usage", "prompt_tokens_details", "cached_tokens"),
        )

    def _exchange(
        self, tenant: Tenant, route: str, body: bytes | None, more: dict[str, str]
    ) -> tuple[float, Any]:
        time.sleep(self.pause)
        self.requests += 1
        method, path = "POST" if body else "GET", self.target.address.route(route)
        headers = {"content-type": "application/json", "user-agent": "kvseal-probe", **more}
        try:
            with contextlib.closing(self._connection()) as connection:
                connection.connect()
                started = time.perf_counter()
                connection.request(method, path, body, headers | self.target.tenants[tenant])
                with connection.getresponse() as response:
                    data = _read(response, deadline=started + self.timeout)
                    seconds = time.perf_counter() - started
        except TimeoutError:
            raise Passing(f"no reply in {self.timeout:g} s; see --timeout") from None
        except ssl.SSLCertVerificationError as error:
            raise Unusable(
                f"its certificate fails: {error.verify_message}; see --ca-file"
            ) from None
        except ssl.SSLError as error:
            raise Passing(f"TLS failed ({error.reason}); does it serve plain http?") from None
        except OSError as error:
            cause = error.strerror or "closed with no reply"
            raise Passing(f"the connection failed: {cause}") from None
        except (http.client.HTTPException, ValueError):
            raise Passing("its reply is cut short, or is not HTTP") from None
        if response.status != 200:
            raise _refusal(response, data, f"/{route} answers tenant {tenant.upper()} with")
        if re.fullmatch("[0-9]{1,6}", told := response.getheader("x-kvseal-replicas", "")):
            self.replicas = max(self.replicas, int(told))
        try:
            return seconds, json.loads(data)
        except (ValueError, RecursionError):
            raise Passing(f"the reply from /{route} is not JSON; is this the API's URL?") from None

    def _connection(self) -> http.client.HTTPConnection:
        """New each time, or a Kubernetes Service would pin the whole probe to one replica."""
        host, port = self.target.address.host, self.target.address.port
        if self.target.address.secure:
            return http.client.HTTPSConnection(host, port, timeout=self.timeout, context=self.tls)
        return http.client.HTTPConnection(host, port, timeout=self.timeout)


def _read(response: http.client.HTTPResponse, deadline: float) -> bytes:
    data = bytearray()
    while piece := response.read1(1 << 16):
        data += piece
        if len(data) > MOST_REPLY_BYTES:
            raise Unusable(f"a reply is over {MOST_REPLY_BYTES >> 20} MiB, for one token")
        if time.perf_counter() > deadline:
            raise TimeoutError
    return bytes(data)


def _refusal(response: http.client.HTTPResponse, data: bytes, lead: str) -> Unusable:
    status = response.status
    if status in (408, 429) or status >= 500:
        after = response.getheader("retry-after", "")
        wait = min(float(after), LONGEST_WAIT) if after.isdecimal() else 1
        return Passing(f"{lead} {status}" + ("; see --pause" if status == 429 else ""), wait)
    if 300 <= status < 400:
        hint = "keys are never sent on to another address, so give the final URL"
    elif status in (401, 403):
        hint = "check that tenant's key or headers"
    elif status in (404, 405):
        hint = "check the URL, which most often ends in /v1, and --model and --api"
    else:
        known = (hint for sign, hint in HINTS.items() if sign in data.lower())
        hint = next(known, "the server's log should say why")
    return Unusable(f"{lead} {status}: {hint}")


def _count(value: Any, *path: str) -> int | None:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if type(value) is int and 0 <= value <= MOST_TOKENS else None
