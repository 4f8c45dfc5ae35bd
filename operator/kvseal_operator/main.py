"""The `kvseal-operator` command."""

import argparse
import asyncio
import json
import logging
import os
import signal
import sys
from datetime import UTC, datetime
from pathlib import Path

from aiohttp import web

from kvseal.core.errors import KvsealError
from kvseal_operator.cluster.api import Api, ApiError
from kvseal_operator.cluster.election import Election
from kvseal_operator.cluster.rights import require_rights
from kvseal_operator.cluster.watch import watch
from kvseal_operator.manifests import admin_token
from kvseal_operator.manifests.common import Installation
from kvseal_operator.reconcile import health, metrics
from kvseal_operator.reconcile.once import Reconciler
from kvseal_operator.reconcile.queue import Queue

log = logging.getLogger("kvseal_operator")


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "facts", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return admin_token.redacted(json.dumps(line))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="kvseal-operator",
        description="Run the operator, in a cluster or against a kubeconfig.",
    )
    add = parser.add_argument
    add(
        "--runtime-image", required=True, metavar="IMAGE", help="kvseal's image, for gates and Jobs"
    )
    add("--namespace", action="append", default=[], help="act only here; may be repeated")
    add("--kubeconfig", metavar="FILE", help="by default, as kubectl finds it")
    add("--context", help="the kubeconfig's context to use")
    add("--lease", metavar="NAMESPACE/NAME", help="act only while holding this Lease")
    add("--port", type=int, help=f"serve /healthz here, and /metrics for ${admin_token.ENV}")
    add = parser.add_argument_group("for every pod and Job that it makes").add_argument
    add("--pull-secret", action="append", default=[], metavar="NAME", help="may be repeated")
    add("--ca-bundle", type=Path, metavar="FILE", help="the certificates to trust, as PEM")
    add("--https-proxy", metavar="URL")
    add("--no-proxy", metavar="HOSTS")
    add("--assigned-user-ids", action="store_true", help="name no user, as OpenShift requires")
    return parser.parse_args()


def _installation(args: argparse.Namespace, api: Api) -> Installation:
    proxy = {
        "HTTPS_PROXY": args.https_proxy,
        "HTTP_PROXY": args.https_proxy,
        "NO_PROXY": args.no_proxy,
    }
    return Installation(
        runtime_image=args.runtime_image,
        namespace=args.lease.partition("/")[0] if args.lease else api.namespace,
        pull_secrets=tuple(args.pull_secret),
        ca_bundle=args.ca_bundle.read_text() if args.ca_bundle else None,
        proxy_env={name: value for name, value in proxy.items() if value},
        assigned_user_ids=args.assigned_user_ids,
    )


def _require_crds(api: Api, namespaces: list[str]) -> None:
    try:
        api.list("SecureInferenceDeployment", next(iter(namespaces), None), limit="1")
    except ApiError as error:
        if error.status != 404:
            raise
        raise KvsealError(
            "the CRDs are missing; run `kubectl kvseal crds | kubectl apply -f -`"
        ) from None


async def _serve_health(port: int) -> None:
    runner = web.AppRunner(health.application(os.environ.get(admin_token.ENV)), access_log=None)
    await runner.setup()
    await web.TCPSite(runner, port=port).start()


async def _operate(api: Api, installation: Installation, args: argparse.Namespace) -> None:
    loop, won = asyncio.get_running_loop(), asyncio.Event()
    # Kopf takes this signal over once it runs. Until then, PID 1 would ignore it.
    loop.add_signal_handler(signal.SIGTERM, sys.exit)
    if args.port:
        await _serve_health(args.port)
    election = Election(api, *args.lease.split("/", 1)) if args.lease else None
    if election:
        election.stand(lambda: loop.call_soon_threadsafe(won.set))
        await won.wait()
    metrics.LEADER.set(1)
    log.info("acting on %s", ", ".join(args.namespace) or "every namespace")
    try:
        reconciler = Reconciler(api, installation)
        await watch(api, args.namespace, Queue(reconciler).add, reconciler.saw_pod)
    finally:
        if election:
            election.resign()


def main() -> int:
    args = _arguments()
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for ours in ("kvseal", "kvseal_operator"):
        logging.getLogger(ours).setLevel(logging.INFO)
    try:
        if args.lease and "/" not in args.lease:
            raise KvsealError("--lease must be NAMESPACE/NAME")
        api = Api.connect(args.kubeconfig, args.context)
        _require_crds(api, args.namespace)
        require_rights(api, next(iter(args.namespace), None))
        asyncio.run(_operate(api, _installation(args, api), args))
    except (KvsealError, OSError) as error:
        print(f"kvseal-operator: {error}", file=sys.stderr)
        return 1
    return 0
