"""Many tenants on two real engines, while everything around them fails."""

import contextlib
import itertools
import random
import resource
import subprocess
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from devcluster import images
from devcluster.cluster import registry_of
from devcluster.node.images import pull, push
from devcluster.setup.cache import CHECKOUT
from tests.operator.space import Space
from tests.soak import checks, store, summary
from tests.soak.abuse import ENGINE_BYTES, GATE_DESCRIPTORS, Abuse
from tests.soak.evidence import EPOCH, REPLICAS, TTL, Evidence, Span
from tests.soak.faults import Faults
from tests.soak.schedule import FAULTS, ONE_AT_A_TIME, has_restarts, round_of
from tests.soak.setups import SETUPS
from tests.soak.traffic import Traffic, asks_of, tenants_of
from tests.soak.watching import Watcher
from tests.support.cluster import with_operator

# Its length is an option, and each of its waits has a limit.
pytestmark = [pytest.mark.soak, pytest.mark.timeout(0)]

# So that the budget keeps track of conversations, though it is too large to refuse a save.
STORE = {"url": store.URL, "maxWriteRate": "100Mi"}


@pytest.fixture
def setup(request):
    return SETUPS[request.config.getoption("soak_on")]


@pytest.fixture
def space(setup):
    # The flood's connections pass through this process and the node, which inherits the limit.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with with_operator() as cluster:
        registry = registry_of(cluster)
        push(
            registry,
            replace(pull(registry, setup.engine["image"]), limits=[f"--data={ENGINE_BYTES}"]),
            replace(pull(registry, images.KVSEAL), limits=[f"--nofile={GATE_DESCRIPTORS}"]),
        )
        yield Space(cluster)


def deploy(space, setup, seed, tenants):
    (folder := space.models / "first").mkdir()
    setup.write_model(folder, seed)
    space.put_secret("many", {tenant.name: tenant.key for tenant in tenants})
    space.apply(
        replicas=REPLICAS,
        model={"uri": "pvc://models/first"},
        engine=setup.engine,
        identity={"apiKeys": {"secretName": "many"}},
        cache={"store": STORE, "ttl": f"{TTL}s", "epoch": f"{EPOCH}s"},
        # With one that is stopping, that is three engines at most.
        rollout={"maxSurge": 0, "maxUnavailable": 1},
    )


def run_round(causes, lanes, seen):
    """Returns a finding for each fault from which the system did not come back."""
    turn = threading.Lock()

    def strike(step):
        (cause,) = (getattr(one, step.fault) for one in causes if hasattr(one, step.fault))
        began = time.monotonic()
        try:
            cause(random.Random(step.seed))
        finally:
            seen.faults.append(Span(step.fault, began, time.monotonic()))
            print(f"{time.strftime('%X')} {step.fault}: {time.monotonic() - began:.0f} s")

    def run_lane(lane):
        for step in lane:
            time.sleep(step.wait)
            try:
                with turn if step.fault in ONE_AT_A_TIME else contextlib.nullcontext():
                    strike(step)
            except Exception:
                return time.monotonic(), f"{step.fault} did not end well: {traceback.format_exc()}"
        return None

    with ThreadPoolExecutor(len(lanes)) as threads:
        return list(filter(None, threads.map(run_lane, lanes)))


def test_every_promise_holds_while_everything_around_the_engines_fails(
    space, setup, request, tmp_path
):
    on, seed, minutes = map(request.config.getoption, ("soak_on", "soak_seed", "soak_minutes"))
    describe = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(describe, cwd=CHECKOUT, capture_output=True, text=True).stdout.strip()
    print(f"\nSoaking on {on} with seed {seed}")
    seen = Evidence(setup, tenants_of(seed), rogues=tenants_of(f"{seed} rogue", 2))
    deploy(space, setup, seed, seen.tenants + seen.rogues)
    redis = store.Store(space)
    watcher = Watcher(space, redis, seen)
    faults = Faults(space, redis, watcher, seen)

    with watcher.watching():
        faults.serving()
        address = space.cluster.expose("chat")
        traffic = Traffic(asks_of(seed, setup.block), address, seen.requests)
        abuse = Abuse(space, address, faults, seen)
        start = time.monotonic()
        for number in itertools.count(1):
            with traffic.flowing():
                lanes = round_of(seed, number, restarts=has_restarts(number, minutes))
                stuck = run_round((faults, abuse), lanes, seen)
            last = stuck or time.monotonic() > start + 60 * minutes
            if not stuck and (last or number % 4 == 0):
                faults.pause()
            if last:
                break
            print(f"Round {number} is over. Findings so far: {checks.findings(seen)[:5]}")

    length = f"{(time.monotonic() - start) / 60:.1f} min"
    print(summary.table(seen, Commit=commit, On=on, Seed=seed, Length=length))
    if found := sorted(stuck + checks.findings(seen)):
        for (pod, container), text in seen.logs.items():
            (tmp_path / f"{pod}.{container}.log").write_text(text)
        again = f"make soak ON={on} SEED={seed} MINUTES={minutes}"
        story = summary.story(seen, found, start)
        pytest.fail(f"{story}\nThe logs are in {tmp_path}. To repeat it: {again}", pytrace=False)
    assert {fault.subject for fault in seen.faults} == set(FAULTS)
    assert [name for name, count in summary.figures(seen).items() if not count] == []
    judged = {container for (container, _), samples in seen.memory.items() if len(samples) >= 10}
    assert judged == checks.GROWTH.keys()
