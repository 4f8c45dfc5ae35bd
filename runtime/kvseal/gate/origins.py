"""Which web pages may call the gate from a browser (CORS)."""

import re
from collections.abc import Set

from aiohttp import web

from kvseal.gate.refusal import Refusal

ANY = "*"
# As a browser writes one: in lower case, with no path.
ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
HEADER_NAMES = re.compile(r"[\w., -]*", re.ASCII)
PREFLIGHT_SECONDS = 600


def reply_headers(request: web.BaseRequest, allowed: Set[str]) -> dict[str, str]:
    """What lets an allowed page read a reply. Cookies are never allowed: the gate reads none."""
    if not allowed:
        return {}
    if not (origin := _allowed_origin(request, allowed)):
        return {"Vary": "Origin"}
    return {
        "Access-Control-Allow-Origin": origin,
        "Access-Control-Expose-Headers": "X-Request-Id, Retry-After",
        "Vary": "Origin",
    }


def is_preflight(request: web.BaseRequest) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def preflight_headers(request: web.BaseRequest, allowed: Set[str]) -> dict[str, str]:
    """What lets an allowed page send its request. SDKs add many headers, so any name may come."""
    if not _allowed_origin(request, allowed):
        remedy = "the service's owner can add it to gate.allowedOrigins, or with --allowed-origin"
        raise Refusal(403, "origin_refused", f"this page's origin is not allowed; {remedy}")
    asked = request.headers.get("Access-Control-Request-Headers", "")
    return {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked if HEADER_NAMES.fullmatch(asked) else "",
        "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
    }


def _allowed_origin(request: web.BaseRequest, allowed: Set[str]) -> str | None:
    if ANY in allowed:
        return ANY
    return origin if (origin := request.headers.get("Origin")) in allowed else None
