"""Live engines on tiny models with each kind of state that a CPU can run."""

from dataclasses import asdict

import pytest

from devcluster.setup.tiny_kinds import tiny_model_of
from kvseal.provenance.fingerprint import fingerprint
from tests.conformance.flavour import FORKING, PATIENT
from tests.conformance.steps import apply, empty, scrubbed
from tests.support.processes import eventually
from tests.vllm import pod
from tests.vllm.models import LIVE, POOL
from tests.vllm.pod import ONE_PROCESS, STOCK_ROUTES, signed, tokens

pytestmark = [pytest.mark.engine, pytest.mark.wide, pytest.mark.xdist_group("vllm-kinds")]


@pytest.fixture(scope="module", params=LIVE)
def case(request):
    return LIVE[request.param]


@pytest.fixture(scope="module")
def env_for(runtime, store, home, sockets, tmp_path_factory):
    def env_for(case, path):
        folder = tmp_path_factory.mktemp("kinds")
        stamps = pod.mount(folder, **asdict(fingerprint(tiny_model_of(case.model_type))))
        stamps |= pod.inspectable(folder, path, runtime) | FORKING | PATIENT
        if case.draft:
            stamps["KVSEAL_DRAFT"] = fingerprint(tiny_model_of(case.draft)).weights
        if case.store:
            stamps["KVSEAL_STORE_URL"] = f"{store.url}?timeout={PATIENT['STORE_PATIENCE']}"
        return pod.engine_env(home, **stamps) | ONE_PROCESS | {"TMPDIR": str(sockets)}

    return env_for


@pytest.fixture(scope="module")
def env(env_for, case, sockets):
    return env_for(case, sockets / "kinds.sock")


@pytest.fixture(scope="module")
def sealed(one_at_a_time, case, env, sockets, home):
    path, draft = sockets / "kinds.sock", case.draft and tiny_model_of(case.draft)
    command = pod.launcher(path, *case.args, model=tiny_model_of(case.model_type), draft=draft)
    return one_at_a_time(pod.serving(command, path, home / "kinds.log", env))


def ids(completion):
    return [token for token, _ in completion.output]


def misdirect(engine, case, victim, writer):
    """Point a request's next write, in the first group, at a block that the victim has cached.

    Returns that request's status, and whether the block is as it was.
    """
    prompt = tokens(case.block + 3)
    engine.complete(tokens(case.block + 3), victim, name="victim")
    engine.complete(prompt, writer)
    before = engine.pool()[block := engine.inspect("first_blocks", "victim")[0]]
    engine.inspect("plant", "writer", block, 1)
    body = {"prompt": prompt, "cache_salt": writer}
    return engine.request("/v1/completions", body, "writer")[0], engine.pool()[block] == before


@pytest.mark.parametrize("name", ["windows and full", "linear attention"])
def test_a_stock_engine_shares_state_keeps_it_after_a_flush_and_follows_a_foreign_id(
    name, one_at_a_time, env_for, sockets, home
):
    # A stock engine does not take over a socket's file.
    case, path = LIVE[name], sockets / f"{LIVE[name].model_type}.sock"
    command = pod.stock(path, *case.args, model=tiny_model_of(case.model_type))
    env = env_for(case, path) | STOCK_ROUTES
    stock = one_at_a_time(pod.serving(command, path, home / "unsealed.log", env))
    prompt = tokens(case.block + 3)
    assert [stock.complete(prompt, None, name="kept").cached for _ in "ab"] == [0, case.block]
    assert stock.request("/reset_prefix_cache", {})[0] == 200
    assert stock.pool().keys() >= set(stock.inspect("first_blocks", "kept"))
    assert misdirect(stock, case, "one", "other") == (200, False)


def test_each_kind_of_layer_has_a_pool_of_its_own(sealed, case):
    assert sealed.inspect("groups") == [[kind, case.block] for kind in case.groups]


def test_a_prompt_is_a_hit_within_its_boundary_and_not_across(sealed, case, env):
    prompt = tokens(3 * case.block + 5)
    one, other, again = (sealed.complete(prompt, signed(env, name)) for name in ("a", "b", "a"))
    assert (one.cached, other.cached) == (0, 0)
    # With a draft head, vLLM 0.32 gives up the last block of a hit in the engine.
    assert again.cached in ({2 * case.block} if case.draft else set()) | {3 * case.block}
    assert ids(one) == ids(other) == ids(again)


def test_a_block_is_zero_when_its_next_owner_gets_it(sealed, case, env):
    before = scrubbed(sealed, "evicted")
    for _ in range(POOL // 2):
        sealed.complete(tokens(5 * case.block + 1), signed(env, "earlier"), max_tokens=1)
    sealed.complete(tokens(5 * case.block + 1), signed(env, "later"), name="later")
    assert sealed.inspect("found_in_blocks", "later") == 0
    eventually(lambda: scrubbed(sealed, "evicted") > before)


@pytest.mark.parametrize("change", [{"ttl": 1}, {"generation": 1}], ids=["expiry", "purge"])
def test_every_pool_is_zero_after(change, sealed, case, env):
    empty(sealed, env)
    sealed.complete(tokens(case.block + 3), signed(env, "a"), name=(name := str(*change)))
    for rank in range(case.ranks):
        assert sealed.pool(rank).keys() & set(sealed.inspect("first_blocks", name))
    apply(sealed, env, **change)
    eventually(lambda: not any(map(sealed.pool, range(case.ranks))))
    apply(sealed, env)


def test_a_hit_from_the_store_gives_what_computing_afresh_gives(sealed, case, env, store):
    prompt, salt = tokens(3 * case.block + 5), signed(env, "stored")
    fresh = sealed.complete(prompt, salt, max_tokens=12)
    store.wait_for(3 * len(case.groups) * case.ranks * case.store, env, "stored")
    in_engine = sealed.complete(prompt, salt, max_tokens=12)
    empty(sealed, env)
    assert sealed.complete(prompt, signed(env, "stranger")).cached == 0
    before = sealed.metric("kvseal_prompt_tokens_total", tier="store")
    loaded = sealed.complete(prompt, salt, max_tokens=12)
    assert ids(loaded) == ids(fresh)
    assert loaded == (in_engine if case.store else fresh)
    hits = sealed.metric("kvseal_prompt_tokens_total", tier="store") - before
    assert hits == 3 * case.block * case.store


def test_a_foreign_id_is_caught_before_anything_is_written_or_copied_to_it(sealed, case, env):
    assert misdirect(sealed, case, signed(env, "victim"), signed(env, "writer")) == (500, True)
    eventually(lambda: not sealed.healthy())
    assert sealed.status()["fault"].startswith("violation: the worker's check stopped a request")
