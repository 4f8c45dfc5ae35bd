"""Each kind of state, in the cache that vLLM plans: the shared suite, and vLLM's own ways."""

import hashlib
import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.worker import mamba_utils

from kvseal.core.encoding import encode
from kvseal.core.pod import Pod
from kvseal.engines.vllm import formats, recurrent, resolved
from tests.conformance.kinds import Kinds
from tests.vllm.inside import core as rig
from tests.vllm.inside.architectures import FP8, FULL, KINDS, MLA, SCALED, STATE
from tests.vllm.inside.core import BLOCK, ENV, refusal
from tests.vllm.inside.isolation import plant_once
from tests.vllm.inside.planned import Core, Layer, Model
from tests.vllm.inside.rig import Kind
from tests.vllm.models import STAND_INS
from tests.vllm.mounts import set_policy

SECRET = 1000


class TestKinds(Kinds):
    pass


def run(core, name, first, tenant="acme", **more):
    """Returns how many tokens were a hit. The request must have read its own state alone."""
    core.add(name, core.prompt(first), tenant, **more)
    core.drain()
    assert (core.read(name), core.endings[name]) == ({first}, "length")
    return core.hit(name)


def test_these_are_the_kinds_that_the_table_of_models_speaks_of():
    assert KINDS.keys() == STAND_INS


@pytest.mark.parametrize(
    ("name", "store"),
    [*((name, True) for name in KINDS), ("window", False), ("recurrent with a draft", False)],
)
def test_a_crowded_pool_gives_right_answers_and_only_zeroed_blocks_to_another(name, store):
    model = KINDS[name]
    core = Core(model, store=store, asynchronous=store, room=2 - (model.block > BLOCK))
    chance, owners = random.Random(0), {}

    def note_owners(runner):
        for block, owner in core.steps[-1].kvseal_plan.changes["kv"].grants.items():
            assert not runner.holds_data(block)
            owners.setdefault(block, set()).add(owner)

    core.workers[-1].meddle = note_owners
    firsts = {str(number): SECRET * (1 + number % 3) for number in range(7)}
    for number, first in firsts.items():
        prompt = core.prompt(first, chance.randrange(1, 4), chance.randrange(model.block))
        core.add(number, prompt, str(first), max_tokens=BLOCK + 2)
        core.step(chance.randrange(8))
    core.drain()
    assert {n: core.read(n) for n in firsts} == {n: {one} for n, one in firsts.items()}
    assert set(core.endings.values()) == {"length"}
    assert max(map(len, owners.values())) > 1
    assert core.settle()["fault"] is None


@pytest.mark.parametrize(
    ("name", "loaded", "saved"),
    [
        ("window", [2, 4], [4, 4]),
        ("recurrent", [1, 1, 4], [2, 2, 4]),
        ("recurrent with checkpoints", [1, 4], [2, 4]),
    ],
)
def test_a_hit_loads_just_a_window_or_one_state(name, loaded, saved):
    cores = [Core(KINDS[name], store=True) for _ in range(2)]
    assert [run(core, "a", SECRET) for core in cores] == [0, 4 * BLOCK]
    assert (sorted(cores[1].moved("loads")), sorted(cores[0].moved("saves"))) == (loaded, saved)


def in_one_step(**more):
    """A core that takes a whole prompt in a step, and so writes a state from amid it."""
    changes = {f"scheduler_config__max_num_{one}_tokens": 192 for one in ("batched", "scheduled")}
    return Core(KINDS["recurrent with checkpoints"], **changes, **more)


def test_a_state_from_amid_a_step_is_saved():
    run(first := in_one_step(store=True), "a", SECRET)
    assert len([step for step in first.steps if step.num_scheduled_tokens]) == 1
    assert run(in_one_step(store=True), "a", SECRET) == 4 * BLOCK


@pytest.mark.parametrize("scrub", ["Deferred", "Immediate"])
def test_a_state_from_amid_a_step_is_a_hit_and_is_zeroed_like_any_other(scrub, asynchronous):
    set_policy(ENV, scrub=scrub)
    core = in_one_step(asynchronous=asynchronous)
    assert [run(core, name, SECRET) for name in "ab"] == [0, 4 * BLOCK * (scrub == "Deferred")]
    assert core.holds_data() == (scrub == "Deferred")
    set_policy(ENV, generation=1)
    core.settle()
    assert not core.holds_data()


def test_a_state_from_amid_a_spoiled_step_stops_the_request_that_has_hit_it():
    core = in_one_step()
    pool = [spec.kind for spec in core.scheduler.supervisor.pools].index("checkpoint")
    core.add("a", core.prompt(SECRET))
    plant_once(core.worker, "a", 40, column=4, table=pool)
    core.step()
    core.add("b", core.prompt(SECRET))
    core.drain()
    assert (core.hit("b"), core.endings) == (4 * BLOCK, {"a": "error", "b": "error"})


@pytest.mark.parametrize("name", ["window", "recurrent"])
def test_the_store_adds_to_a_shorter_hit_in_the_engine(name):
    core = Core(KINDS[name], store=True)
    core.run("short", core.prompt(SECRET, 3, 1))
    run(Core(KINDS[name], store=True), "long", SECRET)
    assert (run(core, "long", SECRET), max(core.moved("loads"))) == (4 * BLOCK, 1)


@pytest.mark.parametrize("name", ["window", "recurrent", "stages"])
def test_a_load_that_fails_on_one_rank_is_recomputed(name):
    run(Core(KINDS[name], store=True), "a", SECRET)
    core = Core(KINDS[name], store=True)
    with mock.patch.object(core.workers[-1].connector._entries, "get_run", return_value=[]):
        assert run(core, "a", SECRET) == 0


def test_with_a_store_a_window_still_gives_up_the_blocks_that_it_has_left():
    core = Core(KINDS["window"], store=True)
    core.add("a", core.prompt(SECRET), max_tokens=9)
    while len(core.tokens["a"]) < 3:
        core.step()
    held = core.scheduler.kv_cache_manager.get_block_ids("a")
    assert sorted(np.count_nonzero(held, axis=1)) == [3, 5]


# Drafts


@pytest.mark.having("drafts")
@pytest.mark.parametrize("more", [-2, 0, 1, 2])
def test_a_rejected_guess_is_not_stored_by_a_synchronous_scheduler_either(architecture, more):
    stored = Kind(architecture, store=True, asynchronous=False)
    Kinds().test_a_rejected_guess_is_never_stored_wherever_the_prompt_ends(stored, more)


def test_a_null_entry_where_a_state_runs_is_stopped_though_spare_blocks_follow_it():
    core = Core(KINDS["recurrent with a draft"], asynchronous=False)
    pool = [spec.kind for spec in core.scheduler.supervisor.pools].index("checkpoint")
    core.add("a", core.prompt(SECRET), max_tokens=9)
    while not core.tokens["a"]:
        core.step()
    plant_once(core.worker, "a", 0, column=4, table=pool)
    core.drain()
    assert core.endings["a"] == "error"


# Ranks


def written(core):
    """How many entries each rank stores for a prompt."""
    stores = [one.connector._entries for one in core.workers]
    for store in stores:
        store.put_many = mock.Mock(wraps=store.put_many)
    core.run("a", core.prompt(SECRET))
    return [sum(len(call.args[0]) for call in store.put_many.mock_calls) for store in stores]


@pytest.mark.parametrize(("layer", "entries"), [(MLA, [2, 2]), (FULL, [4, 4])])
def test_with_mla_the_ranks_share_one_entry_for_each_block(layer, entries):
    assert written(Core(Model((layer,), ranks=2), store=True)) == entries


def test_what_one_rank_found_keeps_the_other_from_saving_for_both():
    core = Core(Model((MLA,), ranks=2), store=True)
    plant_once(core.workers[1], "a", 40)
    assert (written(core), core.endings["a"]) == ([0, 0], "error")


@pytest.mark.parametrize(
    ("layer", "shape", "shards"),
    [(FULL, "2, 32, 8", [0, 1]), (MLA, "1, 32, 4", [0, 0])],
)
def test_entries_keep_the_format_that_they_were_first_stored_in(layer, shape, shards):
    """With MLA, all ranks now read what the first one has always written."""
    core = Core(Model((layer,), ranks=2), store=True)
    layers = f"[(torch.float16, {shape}, 3, 2, 1)]"
    digests = [hashlib.sha256(encode(1, at, 2, "auto", layers, "TEST ")).digest() for at in shards]
    handshakes = [one.connector.get_handshake_metadata() for one in core.workers]
    assert [one.by_pool[0].digest for one in handshakes] == digests


def formats_of(model):
    workers = Core(model, store=True).workers
    return [form for one in workers for form in one.connector._share.formats.values()]


def test_no_two_groups_stages_or_shapes_of_state_have_one_format():
    turned = Layer({"shapes": ((8, 3), (4, 16))}, recurrent=True)
    assert len(set(formats_of(Model((FULL, FULL), stages=2)))) == 2
    assert len(set(formats_of(Model((STATE, STATE, FULL))))) == 3
    assert len({*formats_of(Model((STATE, FULL))), *formats_of(Model((turned, FULL)))}) == 3


def test_each_draft_model_has_formats_of_its_own(monkeypatch):
    found = set()
    for stamp in ("", "a" * 64, "b" * 64):
        monkeypatch.setenv("KVSEAL_DRAFT", stamp)
        found.update(formats_of(Model((FULL,))))
    assert len(found) == 3


def test_scales_are_inside_the_pages_that_are_stored_or_the_store_is_refused():
    spec = Layer(FP8).declared(BLOCK, 0)
    spec = TritonAttentionBackend.customize_spec(getattr(spec, "spec", spec))
    assert spec.state_content_bytes == SCALED.spec["state_content_bytes"]
    whole = torch.zeros(3, 2, BLOCK, 16, dtype=torch.uint8)
    assert refusal(formats._require_whole_pages, whole, spec, 3) is None
    for tensor in (whole[..., :8], whole[:, :, :16], whole[:, 0]):
        assert "does not know the KV layout" in refusal(
            formats._require_whole_pages, tensor, spec, 3
        )


# Refusals


def test_a_group_that_vllm_keeps_from_connectors_is_refused_with_a_store():
    (kept := rig.group()).enable_kv_transfer = False
    assert "rebuilds a part" in refusal(rig.scheduler_for, rig.config(store=True), [kept], 9)


def test_what_moves_a_recurrent_state_unchecked_is_refused_by_name():
    model = KINDS["recurrent with a draft"]
    said = refusal(Core, KINDS["recurrent"], cache_config__prefix_match_unit=BLOCK // 2)
    assert "--prefix-match-unit" in said
    with mock.patch.object(type(rig.config().model_config), "is_hybrid", True):
        assert "--pipeline-parallel-size" in refusal(Core, replace(model, stages=2))
        assert refusal(Core, model) is None


@pytest.mark.parametrize(("modules", "is_refused"), [(1, False), (3, True)])
def test_a_draft_of_several_modules_is_refused_since_it_keeps_hidden_states(modules, is_refused):
    settings = Core(KINDS["indexer with a draft"]).settings
    settings.speculative_config.method = "mtp"
    described = settings.model_config.hf_config
    described.n_predict = described.num_nextn_predict_layers = modules
    said = refusal(resolved.check, settings, Pod.from_env())
    assert ("more than one MTP module" in said) if is_refused else (said is None)


def test_a_recurrent_layer_or_model_state_that_nobody_has_read_is_refused_by_name():
    def judged(layer, state):
        runner = rig.Runner(9, [0])
        methods = dict.fromkeys(MambaBase.__abstractmethods__)
        runner.compilation_config.static_forward_context["0"] = type(layer, (MambaBase,), methods)()
        runner.model_state = type(state, (), {})()
        return refusal(
            rig.worker._pools, runner, rig.Core(False, blocks=9).scheduler.supervisor.pools
        )

    assert judged("MambaMixer2", "MambaHybridModelState") is None
    assert "with ZayaCCA is refused" in judged("ZayaCCA", "MambaHybridModelState")
    assert "with KimiK3ModelState is refused" in judged("MambaMixer2", "KimiK3ModelState")


def test_the_older_runner_copies_a_state_by_the_checked_table_and_not_by_its_own_list():
    table = SimpleNamespace(block_table=SimpleNamespace(np=np.array([[9, 9], [3, 0]])))
    batch = mock.Mock(req_id_to_index={"a": 1}, block_table=mock.Mock(block_tables=[table]))
    request = SimpleNamespace(req_id="a", block_ids=([3, 5],))
    with (
        mock.patch.object(recurrent.RECURRENT_V1, "verify"),
        mock.patch.object(mamba_utils, "collect_mamba_copy_meta", create=True) as collect,
    ):
        recurrent.copy_by_checked_tables(mock.Mock(input_batch=batch))
        mamba_utils.collect_mamba_copy_meta(*range(7), request, {})
    assert collect.call_args.args[7].block_ids == [[3, 0]]
