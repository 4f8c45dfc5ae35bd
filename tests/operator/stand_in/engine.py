"""An engine that starts in a second, for tests that need many pods. It has no model and no KV.

It runs on the injected runtime, verifies salts and hashes with it, and seals real entries.
"""

import argparse
import asyncio
import json
import os
import sys
from collections import Counter
from pathlib import Path

from aiohttp import web
from nodes import meet
from prometheus_client import generate_latest

from kvseal.core.errors import InvalidSalt
from kvseal.core.pod import Pod
from kvseal.core.prompt import fingerprint as prompt_fingerprint
from kvseal.core.salt import Salt
from kvseal.provenance.fingerprint import fingerprint
from kvseal.store.entries import Address, Entries

parser = argparse.ArgumentParser()
parser.add_argument("--socket")
parser.add_argument("--model-dir", type=Path)
parser.add_argument("--adapter", action="append", default=[])
parser.add_argument("rest", nargs="*")
args = parser.parse_args()
pod = Pod.from_env()

adapters = dict(given.split("=") for given in args.adapter)
measured = {name: fingerprint(Path(folder)).weights for name, folder in adapters.items()}
if fingerprint(args.model_dir).weights != pod.provenance.weights:
    sys.exit("kvseal: this is not the model that was measured")
if measured != json.loads(os.environ["KVSEAL_ADAPTERS"]):
    sys.exit("kvseal: these are not the adapters that were measured")
flavour = (args.model_dir / "model.safetensors").read_text(errors="replace")[:20]
if flavour == "unloadable":
    sys.exit("kvseal: the model does not load")
meet()


def versions():
    return {path.name: path.stat().st_ctime_ns for path in args.model_dir.iterdir()}


loaded = versions()
# With the usual timeout, a busy machine would turn hits into misses.
store = pod.store_url and Entries.connect(
    f"{pod.store_url}?timeout=60", ring=pod.ring, policy=pod.policy, prefix=pod.store_prefix
)
cached, held, faults = set(), [], []
purged = Counter()  # by tenant label
labels = {}  # by signed salt
scrubbing = True
holds = []
routes = web.RouteTableDef()


def is_stale(signed):
    try:
        salt = Salt.verify(signed, pod.ring(), pod.provenance.revision)
    except InvalidSalt:
        return True
    own = pod.policy().for_label(pod.ring(), salt.tenant_label)
    return salt.generation < own.generation or not own.cache


@routes.get("/health")
async def health(_):
    return web.Response(status=503 if faults else 200)


@routes.get("/metrics")
async def metrics(_):
    return web.Response(body=generate_latest() + b"kvseal_violations_total %d\n" % len(faults))


@routes.get("/kvseal/status")
async def status(_):
    """Like an engine, it zeroes a step later: a stale block is reported at least once."""
    stale = [block for block in cached if is_stale(block[0])]
    stale_held = Counter(labels[signed] for signed in held if is_stale(signed))
    reply = web.json_response(
        {
            "policy": pod.policy().digest,
            "fault": next(iter(faults), None),
            "staleCached": len(stale),
            "staleHeld": stale_held.total(),
            "staleHeldByTenant": stale_held,
            "blocksPurged": purged.total(),
            "blocksPurgedByTenant": purged,
            "changedFiles": [name for name, _ in versions().items() - loaded.items()],
        }
    )
    if scrubbing:
        cached.difference_update(stale)
        purged.update(labels[signed] for signed, _ in stale)
    return reply


@routes.post("/v1/completions")
async def complete(request):
    """It takes `max_tokens` tenths of a second. A prompt with a ! is the test's order."""
    global scrubbing
    body = await request.json()
    signed, prompt = body["cache_salt"], body["prompt"]
    if prompt == "!forget":
        cached.clear()
    if prompt == "!fail":
        faults.append("a planted fault")
    if prompt in ("!stop-scrubbing", "!scrub"):
        scrubbing = prompt == "!scrub"
    while prompt == "!release" and holds:
        holds.pop().set()
    try:
        salt = Salt.verify(signed, pod.ring(), pod.provenance.revision)
    except InvalidSalt:
        return web.Response(status=400, headers={"X-Kvseal-Salt": "refused"})
    address = Address(salt, pod.provenance, prompt_fingerprint(pod.ring(), prompt.encode()))
    hit = (signed, prompt) in cached or (store and store.get_many([address])[0] is not None)
    labels[signed] = salt.tenant_label
    held.append(signed)
    try:
        if prompt == "!hold":
            holds.append(asyncio.Event())
            await holds[-1].wait()
        await asyncio.sleep(body.get("max_tokens", 0) / 10)
    finally:
        held.remove(signed)
    if not is_stale(signed):
        cached.add((signed, prompt))
    if store and not hit:
        store.put_many([(address, prompt.encode())])
    own = {"model": flavour, "pod": os.environ["HOSTNAME"], "holding": len(holds)}
    return web.json_response({"hit": bool(hit), **own})


app = web.Application()
app.add_routes(routes)
web.run_app(app, path=args.socket, print=None, shutdown_timeout=1, handler_cancellation=True)
