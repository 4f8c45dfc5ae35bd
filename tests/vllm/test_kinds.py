"""Live engines on tiny models with windows or recurrent state, each after its stock control."""

from dataclasses import asdict, dataclass

import pytest

from devcluster.setup.tiny_kinds import tiny_model_of
from kvseal.provenance.fingerprint import fingerprint
from tests.conformance.flavour import FORKING, PATIENT
from tests.conformance.steps import apply, empty, scrubbed
from tests.support.processes import eventually
from tests.vllm import pod
from tests.vllm.pod import ONE_PROCESS, STOCK_ROUTES, salt_of, signed, tokens

pytestmark = [pytest.mark.engine, pytest.mark.wide, pytest.mark.xdist_group("vllm-kinds")]
POOL = 40


@dataclass(frozen=True)
class Case:
    model_type: str
    groups: tuple[str, ...]
    block: int = 32
    flags: str = ""
    store: bool = True

    @property
    def args(self):
        sizes = [f"--block-size={self.block}", f"--max-model-len={6 * self.block}"]
        return [*sizes, f"--num-gpu-blocks-override={POOL}", *self.flags.split()]


WINDOW, FULL, STATE = "SlidingWindowSpec", "FullAttentionSpec", "MambaSpec"
# The CPU's kernels for recurrent layers need these.
RECURRENT = "--dtype=bfloat16 --enable-prefix-caching --max-num-seqs=4 --max-num-batched-tokens="
CASES = {
    "windows": Case("mistral", (WINDOW,)),
    "windows and full": Case("gemma3_text", (WINDOW, WINDOW, FULL)),
    "linear attention": Case("qwen3_next", (STATE, STATE, FULL), 256, f"{RECURRENT}256"),
    "mamba": Case("nemotron_h", (STATE, STATE, FULL), 128, f"{RECURRENT}128"),
    "mamba, no store": Case("nemotron_h", (STATE, STATE, FULL), 128, f"{RECURRENT}128", False),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def env(case, runtime, store, home, sockets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    stamps = pod.mount(folder, **asdict(fingerprint(tiny_model_of(case.model_type))))
    stamps |= pod.inspectable(folder, sockets / "kinds.sock", runtime) | FORKING | PATIENT
    if case.store:
        stamps["KVSEAL_STORE_URL"] = f"{store.url}?timeout={PATIENT['STORE_PATIENCE']}"
    return pod.engine_env(home, **stamps) | ONE_PROCESS | {"TMPDIR": str(sockets)}


@pytest.fixture(scope="module")
def unsealed(one_at_a_time, case, env, sockets, home):
    path = sockets / "kinds.sock"
    command = pod.stock(path, *case.args, model=tiny_model_of(case.model_type))
    return one_at_a_time(pod.serving(command, path, home / "unsealed.log", env | STOCK_ROUTES))


@pytest.fixture(scope="module")
def sealed(one_at_a_time, case, env, sockets, home):
    path = sockets / "kinds.sock"
    command = pod.launcher(path, *case.args, model=tiny_model_of(case.model_type))
    return one_at_a_time(pod.serving(command, path, home / "kinds.log", env))


def ids(completion):
    return [token for token, _ in completion.output]


def fill(engine, case, salt):
    """Give every block of the pool to new prompts."""
    for _ in range(POOL // 2):
        engine.complete(tokens(5 * case.block + 1), salt, max_tokens=1)


def misdirect(engine, case, victim, writer):
    """Point a request's next write, in the first group, at a block that the victim has cached.

    Returns that request's status, and whether the block is as it was.
    """
    prompt = tokens(case.block + 3)
    engine.complete(tokens(case.block + 3), victim, name="victim")
    engine.complete(prompt, writer)
    before = engine.pool()[block := engine.inspect("first_blocks", "victim")[0]]
    engine.inspect("plant", "writer", block, 1)
    status, _ = engine.request(
        "/v1/completions", {"prompt": prompt, "cache_salt": writer}, "writer"
    )
    return status, engine.pool()[block] == before


def test_a_stock_engine_shares_state_keeps_it_after_a_flush_and_follows_a_foreign_id(
    unsealed, case
):
    prompt = tokens(case.block + 3)
    assert [unsealed.complete(prompt, None, name="kept").cached for _ in "ab"] == [0, case.block]
    assert unsealed.request("/reset_prefix_cache", {})[0] == 200
    assert unsealed.pool().keys() >= set(unsealed.inspect("first_blocks", "kept"))
    assert misdirect(unsealed, case, "one", "other") == (200, False)


def test_each_kind_of_layer_has_a_pool_of_its_own(sealed, case):
    assert sealed.inspect("groups") == [[kind, case.block] for kind in case.groups]


def test_a_prompt_is_a_hit_within_its_boundary_and_not_across(sealed, case, env):
    prompt = tokens(3 * case.block + 5)
    one, other, again = (sealed.complete(prompt, signed(env, name)) for name in ("a", "b", "a"))
    assert (one.cached, other.cached, again.cached) == (0, 0, 3 * case.block)
    assert ids(one) == ids(other) == ids(again)


def test_a_block_is_zero_when_its_next_owner_gets_it(sealed, case, env):
    before = scrubbed(sealed, "evicted")
    fill(sealed, case, signed(env, "earlier"))
    sealed.complete(tokens(5 * case.block + 1), signed(env, "later"), name="later")
    assert sealed.inspect("found_in_blocks", "later") == 0
    eventually(lambda: scrubbed(sealed, "evicted") > before)


@pytest.mark.parametrize("change", [{"ttl": 1}, {"generation": 1}], ids=["expiry", "purge"])
def test_every_pool_is_zero_after(change, sealed, case, env):
    empty(sealed, env)
    sealed.complete(tokens(case.block + 3), signed(env, "a"), name=(name := str(*change)))
    assert sealed.pool().keys() >= set(sealed.inspect("first_blocks", name))
    apply(sealed, env, **change)
    eventually(lambda: not sealed.pool())
    apply(sealed, env)


def test_a_hit_from_the_store_gives_what_computing_afresh_gives(sealed, case, env, store):
    prompt, salt = tokens(3 * case.block + 5), signed(env, "stored")
    fresh, in_engine = (sealed.complete(prompt, salt, max_tokens=12) for _ in range(2))
    store.wait_for(3 * len(case.groups) * case.store, env, "stored")
    empty(sealed, env)
    assert sealed.complete(prompt, signed(env, "stranger")).cached == 0
    loaded = sealed.complete(prompt, salt, max_tokens=12)
    assert ids(loaded) == ids(fresh)
    assert loaded == (in_engine if case.store else fresh)
    label = salt_of(env, "stored").tenant_label
    hits = sealed.metric("kvseal_prompt_tokens_total", tier="store", tenant=label)
    assert hits == 3 * case.block * case.store


def test_a_foreign_id_is_caught_before_anything_is_written_or_copied_to_it(sealed, case, env):
    assert misdirect(sealed, case, signed(env, "victim"), signed(env, "writer")) == (500, True)
    eventually(lambda: not sealed.healthy())
    assert sealed.status()["fault"].startswith("violation: the worker's check stopped a request")
