"""The operator's own port. Its metrics tell of tenants' purges and switches, so take a token."""

import hmac

from aiohttp import web
from prometheus_client import generate_latest

from kvseal_operator.manifests.admin_token import ENV

REFUSAL = f"give the operator's {ENV} as ?token=; under the chart, that is its pod's uid\n"


def application(token: str | None) -> web.Application:
    """With no token, only this machine may read the metrics."""

    async def alive(_request: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def scrape(request: web.Request) -> web.Response:
        if token:
            given = request.query.get("token", "").encode(errors="replace")
            allowed = hmac.compare_digest(given, token.encode())
        else:
            allowed = request.remote in ("127.0.0.1", "::1")
        if not allowed:
            return web.Response(status=403, text=REFUSAL)
        return web.Response(body=generate_latest(), content_type="text/plain")

    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/metrics", scrape)])
    return app
