"""An embedding model on two tensor-parallel ranks, which repeats its self-test every second."""

import json
from dataclasses import asdict

import pytest

from devcluster.setup.models import tiny_model
from kvseal.provenance.fingerprint import fingerprint
from tests.conformance.flavour import FORKING
from tests.support.processes import eventually
from tests.vllm.pod import (
    BLOCK,
    engine_env,
    inspectable,
    launcher,
    mount,
    serving,
    set_policy,
    signed,
    tokens,
)

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("vllm-pooling")]
RANKS = (0, 1)


@pytest.fixture(scope="module")
def env(runtime, store, home, sockets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooling")
    stamps = mount(folder, **asdict(fingerprint(tiny_model())))
    stamps |= inspectable(folder, sockets / "pooling.sock", runtime) | FORKING
    stamps["KVSEAL_STORE_URL"] = store.url
    return engine_env(home, **stamps) | {"TMPDIR": str(sockets), "KVSEAL_SELF_TEST_SECONDS": "1"}


@pytest.fixture(scope="module")
def engine(env, sockets, home):
    path = sockets / "pooling.sock"
    args = ["--runner=pooling", "--tensor-parallel-size=2", "--num-gpu-blocks-override=32"]
    command = launcher(path, *args)
    with serving(command, path, home / "pooling.log", env) as engine:
        yield engine


def embed(engine, prompt, salt):
    status, text = engine.request("/v1/embeddings", {"input": prompt, "cache_salt": salt})
    assert status == 200, text
    return json.loads(text)["data"][0]["embedding"]


def test_an_embedding_needs_a_salt_and_is_a_hit_in_its_own_boundary_alone(engine, env, salt):
    prompt = tokens(2 * BLOCK + 3)
    assert engine.request("/v1/embeddings", {"input": prompt})[0] == 400
    cold = embed(engine, prompt, salt)
    assert embed(engine, prompt, signed(env, "zephyr")) == pytest.approx(cold, abs=1e-4)
    assert engine.metric("kvseal_prompt_tokens_total", tier="engine") == 0
    assert embed(engine, prompt, salt) == pytest.approx(cold, abs=1e-4)
    assert engine.metric("kvseal_prompt_tokens_total", tier="engine") == 2 * BLOCK


def test_the_store_is_left_unused_and_status_says_why(engine, env, salt, tenant, store):
    embed(engine, tokens(2 * BLOCK + 1), salt)
    assert engine.status()["store"]["unused"] == "this is a pooling model"
    assert not store.keys(env, tenant)


def test_a_purge_zeroes_the_pool_of_every_rank(engine, env, salt):
    embed(engine, tokens(BLOCK + 3), salt)
    assert all(engine.pool(rank) for rank in RANKS)
    set_policy(env, generation=1)
    for rank in RANKS:
        eventually(lambda rank=rank: not engine.pool(rank))


def test_the_self_test_is_repeated_and_a_failure_takes_the_pod_out(engine):
    def runs(result):
        return engine.metric("kvseal_self_tests_total", result=result)

    eventually(lambda: runs("passed") >= 3, timeout=120)
    assert (runs("failed"), engine.healthy()) == (0, True)
    engine.inspect("move_pool", rank=1)
    eventually(lambda: not engine.healthy(), timeout=120)
    assert engine.status()["fault"].startswith("self-test: ")
    assert runs("failed") == 1
