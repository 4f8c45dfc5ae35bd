"""Live engines, each with a store: other kinds of model, a draft, and several ranks."""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest

from kvseal.core.policy import TenantPolicy
from kvseal.provenance.fingerprint import fingerprint
from tests.conformance.flavour import FORKING, PATIENT, declare_plugin
from tests.conformance.steps import apply
from tests.sglang import pod, tiny_models
from tests.support.processes import eventually
from tests.vllm.mounts import mount
from tests.vllm.pod import BLOCK, signed, tokens

pytestmark = [pytest.mark.engine, pytest.mark.wide, pytest.mark.xdist_group("sglang-models")]

DRAFTING = "--speculative-num-steps=3 --speculative-eagle-topk=1 --speculative-num-draft-tokens=4"


@dataclass(frozen=True)
class Case:
    kind: str
    args: str = ""
    ranks: int = 1
    groups: int = 1
    entries: int = 1
    """For each page, in the store."""
    drafts: bool = False
    window_pool: bool = False


CASES = {
    "window": Case("gemma2", window_pool=True),
    "window, in one pool": Case("gemma2"),
    "MLA on two ranks": Case("deepseek_v3", "--tp-size=2", ranks=2),
    "draft": Case("llama", f"--speculative-algorithm=EAGLE {DRAFTING}", entries=2, drafts=True),
    "data-parallel attention": Case("qwen3", "--tp-size=2 --attn-dp-size=2", ranks=2, groups=2),
    "pipeline": Case("llama", "--pp-size=2", ranks=2, entries=0),
}


@contextlib.contextmanager
def serving(model, args, folder, runtime, sockets, store, draft=None, ranks=1, **more):
    path = sockets / "model.sock"
    declare_plugin(folder, "sglang.srt.plugins", "kernels")
    shutil.copy(Path(__file__).with_name("kernels.py"), folder)
    env = mount(folder, **asdict(fingerprint(model))) | pod.inspectable(folder, path, runtime)
    env |= FORKING | PATIENT | {"KVSEAL_STORE_URL": f"{store.url}?timeout=10"}
    env |= {"KVSEAL_DRAFT": fingerprint(draft).weights} if draft else {}
    env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(
        [",".join(map(str, os.sched_getaffinity(0)))] * ranks
    )
    env = pod.engine_env(folder, TMPDIR=str(sockets), **env, **more)
    also = {"qwen3", "gemma2", "deepseek_v2", "llama_eagle", "qwen2_vl"}
    unused = set(env["SGLANG_DISABLED_MODEL_ARCHS"].split(",")) - also
    env["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)
    command = pod.launcher(path, "--max-total-tokens=1024", *args, model=model, draft=draft)
    with pod.serving(command, path, folder / "engine.log", env) as engine:
        yield engine, env


@pytest.fixture(scope="module", params=CASES)
def live(request, runtime, sockets, store, tmp_path_factory):
    case, folder = CASES[request.param], tmp_path_factory.mktemp("live")
    model = tiny_models.write(case.kind, folder / "model")
    draft = tiny_models.write_draft(folder / "draft") if case.drafts else None
    more = runtime, sockets, store, draft, case.ranks
    env = {"MAPPED_WINDOWS": "1"} if case.window_pool else {}
    with serving(model, case.args.split(), folder, *more, **env) as (engine, env):
        yield case, engine, env


def said(completion):
    return [token for token, _ in completion.output]


def test_each_group_gives_a_hit_in_a_boundary_alone_and_a_purge_zeroes_every_rank(live):
    case, engine, env = live
    apply(engine, env)
    for group in range(case.groups):
        prompt = tokens(2 * BLOCK + 3)
        answers = [
            engine.complete(prompt, signed(env, tenant), 12, routed_dp_rank=group)
            for tenant in ("acme", "zephyr", "acme")
        ]
        assert [one.cached for one in answers] == [0, 0, 2 * BLOCK]
        assert said(answers[0]) == said(answers[1]) == said(answers[2])
    assert all(map(engine.pool, range(case.ranks)))
    assert engine.inspect("window_has_data") == case.window_pool
    apply(engine, env, tenants=dict.fromkeys(("acme", "zephyr"), TenantPolicy(generation=1)))
    assert not any(map(engine.pool, range(case.ranks)))
    assert not engine.inspect("window_has_data")


def test_a_hit_from_the_store_gives_the_same_tokens_in_any_group(live, store):
    case, engine, env = live
    apply(engine, env, scrub="Immediate")
    prompt, salt = tokens(2 * BLOCK + 3), signed(env, "stored")
    afresh = engine.complete(prompt, salt, 12, routed_dp_rank=0)
    # A window has left the first page by then.
    store.wait_for(2 * case.entries + case.window_pool, env, "stored")
    eventually(lambda: not any(map(engine.pool, range(case.ranks))))
    again = engine.complete(prompt, salt, 12, routed_dp_rank=case.groups - 1)
    assert (again.cached, said(again)) == (2 * BLOCK * bool(case.entries), said(afresh))
    assert ("unused" in engine.status()["store"]) == (not case.entries)


@pytest.mark.parametrize(("batching", "mixes"), [("Shared", True), ("PerBoundary", False)])
def test_per_boundary_alone_keeps_tenants_out_of_one_step_on_all_ranks(live, batching, mixes):
    case, engine, env = live
    apply(engine, env)
    prompts = {f"{tenant}{number}": tokens(9) for tenant in "az" for number in range(2)}

    def ask(name):
        group = "az".index(name[0]) % case.groups
        salt = signed(env, name[0])
        return said(engine.complete(prompts[name], salt, 60, name, routed_dp_rank=group))

    alone = list(map(ask, prompts))
    apply(engine, env, batching=batching)
    for rank in range(case.groups):
        engine.inspect("take_steps", rank=rank)
    with ThreadPoolExecutor(len(prompts)) as threads:
        with engine.slowly():
            answers = threads.map(ask, prompts)
            eventually(lambda: engine.inspect("count_steps") > 6)
        assert list(answers) == alone
    steps = zip(*(engine.inspect("take_steps", rank=n) for n in range(case.groups)), strict=False)
    assert any(len({name[0] for part in step for name in part}) > 1 for step in steps) == mixes


def test_no_scheduler_takes_its_requests_from_a_tcp_port(live):
    case, engine, _ = live
    for rank in range(case.groups):
        assert engine.inspect("address", rank=rank).startswith("ipc://")


def test_anothers_page_in_the_last_ranks_table_stops_that_request_alone(live):
    case, engine, env = live
    apply(engine, env, enabled=False)
    apply(engine, env)
    last = {"routed_dp_rank": case.groups - 1}
    engine.complete(tokens(BLOCK + 3), signed(env, "victim"), 1, **last)
    eventually(lambda: len(engine.pool(case.ranks - 1)) == 1)
    theirs = engine.pool(case.ranks - 1)
    engine.inspect("plant", "reader", *theirs, rank=case.ranks - 1)
    body = {"input_ids": tokens(9), "cache_salt": signed(env, "acme"), **last}
    body["sampling_params"] = {"max_new_tokens": 20, "ignore_eos": True}
    assert engine.request("/generate", body, name="reader")[0] == 500
    eventually(lambda: not engine.healthy())
    assert engine.status()["fault"].startswith("violation")
    assert theirs.items() <= engine.pool(case.ranks - 1).items()
