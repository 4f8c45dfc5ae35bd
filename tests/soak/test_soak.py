"""Many tenants on two real engines, while everything around them fails."""

import itertools
import random
import subprocess
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from devcluster import images
from devcluster.setup.cache import CHECKOUT
from tests.operator.space import Space
from tests.soak import checks, store, summary
from tests.soak.evidence import BLOCK, EPOCH, TTL, Evidence, Span
from tests.soak.faults import Faults
from tests.soak.models import write_model
from tests.soak.schedule import FAULTS, has_restarts, round_of
from tests.soak.traffic import Traffic, tenants_of
from tests.soak.watching import Watcher
from tests.support.cluster import with_operator

# Its length is an option, and each of its waits has a limit.
pytestmark = [pytest.mark.soak, pytest.mark.timeout(0)]

ENGINE_ARGS = ["--enforce-eager", "--dtype=float32", f"--block-size={BLOCK}"]
ENGINE_ARGS += ["--max-model-len=512", "--num-gpu-blocks-override=40"]
ENGINE_ENV = {
    "OMP_NUM_THREADS": "1",
    # Or it keeps a kernel for each size of batch, over 100 MiB that would hide a leak.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0",
    # Or the first request for log probabilities waits for a compiler.
    "TORCHDYNAMO_DISABLE": "1",
    # The worker then shares the scheduler's process, as on one GPU, and starts sooner.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


@pytest.fixture
def space():
    with with_operator() as cluster:
        yield Space(cluster)


def deploy(space, seed, tenants):
    write_model(space.models / "first", seed)
    space.put_secret("many", {tenant.name: tenant.key for tenant in tenants})
    env = [{"name": name, "value": value} for name, value in ENGINE_ENV.items()]
    space.apply(
        replicas=2,
        model={"uri": "pvc://models/first"},
        engine={"image": images.VLLM, "args": ENGINE_ARGS, "env": env},
        identity={"apiKeys": {"secretName": "many"}},
        cache={"store": {"url": store.URL}, "ttl": f"{TTL}s", "epoch": f"{EPOCH}s"},
        rollout={"maxSurge": 2},
    )


def run_round(faults, lanes, seen):
    """Returns a finding for each fault from which the system did not come back."""

    def run_lane(lane):
        for step in lane:
            time.sleep(step.wait)
            began = time.monotonic()
            try:
                getattr(faults, step.fault)(random.Random(step.seed))
            except Exception:
                return time.monotonic(), f"{step.fault} did not end well: {traceback.format_exc()}"
            finally:
                seen.faults.append(Span(step.fault, began, time.monotonic()))
                print(f"{time.strftime('%X')} {step.fault}: {time.monotonic() - began:.0f} s")
        return None

    with ThreadPoolExecutor(len(lanes)) as threads:
        return list(filter(None, threads.map(run_lane, lanes)))


def test_every_promise_holds_while_everything_around_the_engines_fails(space, request, tmp_path):
    seed, minutes = (request.config.getoption(f"soak_{name}") for name in ("seed", "minutes"))
    describe = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(describe, cwd=CHECKOUT, capture_output=True, text=True).stdout.strip()
    print(f"\nSoaking with seed {seed}")
    seen = Evidence(tenants_of(seed))
    deploy(space, seed, seen.tenants)
    redis = store.Store(space)
    watcher = Watcher(space, redis, seen)
    faults = Faults(space, redis, watcher, seen)

    with watcher.watching():
        faults.serving()
        traffic = Traffic(seed, space.cluster.expose("chat"), seen.requests)
        start = time.monotonic()
        for number in itertools.count(1):
            with traffic.flowing():
                lanes = round_of(seed, number, restarts=has_restarts(number, minutes))
                stuck = run_round(faults, lanes, seen)
            last = stuck or time.monotonic() > start + 60 * minutes
            if not stuck and (last or number % 4 == 0):
                faults.pause()
            if last:
                break
            print(f"Round {number} is over. Findings so far: {checks.findings(seen)[:5]}")

    length = f"{(time.monotonic() - start) / 60:.1f} min"
    print(summary.table(seen, Commit=commit, Seed=seed, Length=length))
    if found := sorted(stuck + checks.findings(seen)):
        for (pod, container), text in seen.logs.items():
            (tmp_path / f"{pod}.{container}.log").write_text(text)
        again = f"make soak SEED={seed} MINUTES={minutes}"
        story = summary.story(seen, found, start)
        pytest.fail(f"{story}\nThe logs are in {tmp_path}. To repeat it: {again}", pytrace=False)
    assert {fault.subject for fault in seen.faults} == set(FAULTS)
    assert [name for name, count in summary.figures(seen).items() if not count] == []
    judged = {container for (container, _), samples in seen.memory.items() if len(samples) >= 10}
    assert judged == checks.GROWTH.keys()
