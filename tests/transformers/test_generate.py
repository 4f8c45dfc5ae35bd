"""Small random models cover the architectures, and the example runs one from its files."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from devcluster.setup.models import tiny_model
from kvseal import Keyring, SealedCache
from tests.store.rig import ACME, GLOBEX, LONG_EPOCH, Raw, counting
from tests.support.processes import free_port

# Only the worker that runs these pays for importing transformers.
pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("transformers")]

PROMPT = torch.arange(3, 33)[None]
GREEDY = {"max_new_tokens": 8, "do_sample": False}
SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.3}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 32, "head_dim": 8}
ARCHITECTURES = {
    "gpt2": {},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma2": GROUPED | {"sliding_window": 6},
}


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, torch's threads spend most of their time waiting for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def generate(*args, **kwargs):
    from kvseal.engines import transformers

    return transformers.generate(*args, **kwargs)


def small(kind="llama", **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SMALL | ARCHITECTURES.get(kind, {}) | settings)
    return AutoModelForCausalLM.from_config(config).eval()


def connect(url="memory://"):
    return SealedCache.connect(url, Keyring.generate(), epoch=LONG_EPOCH)


def resumed(cache, model, prompt=PROMPT, boundary=ACME, **options):
    """How many tokens the model skipped. It fails unless the output is an uncached run's."""
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True} | options
    torch.manual_seed(1)
    expected = model.generate(prompt, **options)
    fed = []
    embedding = model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, ids: fed.append(ids[0].shape[1])):
        torch.manual_seed(1)
        output = generate(cache, boundary, model, prompt, block_size=4, **options)
    assert output.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(output.logits, expected.logits, atol=1e-3, rtol=1e-3)
    return prompt.shape[1] - fed[0]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_resumed_run_skips_the_shared_blocks_and_gives_the_same_tokens(kind):
    cache, model = connect(), small(kind)
    assert resumed(cache, model) == 0
    assert resumed(cache, model) == 28
    assert resumed(cache, model, PROMPT[:, :28]) == 24
    assert resumed(cache, model, torch.cat([PROMPT[:, :10], PROMPT], dim=1)) == 8
    assert resumed(cache, model, PROMPT[:, :1]) == 0
    assert resumed(cache, model, do_sample=True, repetition_penalty=1.3, use_cache=True) == 28


def test_a_chats_next_turn_resumes_its_answer_too_and_stores_only_what_is_new():
    cache, model = connect(), small()
    answered = generate(cache, ACME, model, PROMPT, block_size=4, **GREEDY)
    with counting() as counts:
        assert resumed(cache, model, torch.cat([answered, PROMPT[:, :3]], dim=1)) == 36
    assert counts == {"kv_hit": 9, "kv_miss:absent": 1, "kv_write": 3}


def test_only_the_boundary_that_computed_a_prefix_gets_its_speed(redis_url):
    cache, model = connect(f"{redis_url}?timeout=30"), small()
    resumed(cache, model)
    for other in (GLOBEX, replace(ACME, user="alice"), replace(ACME, weights="3" * 64)):
        assert resumed(cache, model, boundary=other) == 0
    # The control: whoever shares the boundary does skip the work.
    assert resumed(cache, model) == 28


def test_the_same_files_loaded_another_way_share_nothing():
    cache = connect()
    resumed(cache, small())
    assert resumed(cache, small().double()) == 0
    assert resumed(cache, small(rope_parameters={"rope_type": "default", "rope_theta": 9.0})) == 0
    with torch.autocast("cpu"):
        assert resumed(cache, small()) == 0
    assert resumed(cache, small()) == 28


def test_a_dead_or_damaged_store_changes_no_token(redis_url):
    model = small()
    assert resumed(connect(f"redis://127.0.0.1:{free_port()}"), model) == 0
    cache, raw = connect(f"{redis_url}?timeout=30"), Raw(f"{redis_url}?timeout=30")
    resumed(cache, model)
    for key in raw.keys("kv:"):
        raw.set(key, raw.get(key)[:-1])
    assert resumed(cache, model) == 0
    assert resumed(cache, model) == 28


def having(model, **attributes):
    vars(model).update(attributes)
    return model


def defaulting_to(**defaults):
    model = small()
    model.generation_config.update(**defaults)
    return model


PADDED = torch.cat([torch.zeros(1, 2, dtype=torch.long), PROMPT], dim=1)
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("make", "prompt", "options", "reason"),
    [
        (small, PROMPT.repeat(2, 1), {}, "not a batch of one"),
        (small, PROMPT, {"num_beams": 2}, "it has num_beams"),
        (small, PROMPT, {"use_cache": False}, "it has use_cache"),
        (small, PROMPT, {"position_ids": PROMPT}, "it has position_ids"),
        (small, PROMPT, {"attention_mask": (PROMPT > 5).long()}, "masked"),
        (small, PADDED, {}, "masked"),
        (lambda: small().train(), PROMPT, {}, "training mode"),
        (lambda: small(rope_parameters=DYNAMIC_ROPE), PROMPT, {}, "RoPE"),
        (lambda: small("mamba"), PROMPT, {}, "state other than keys and values"),
        (lambda: having(small(), peft_config={"default": 1}), PROMPT, {}, "adapters"),
        (lambda: defaulting_to(num_beams=2), PROMPT, {}, "generation_config"),
        (lambda: defaulting_to(cache_implementation="static"), PROMPT, {}, "generation_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_call_that_token_ids_do_not_determine_runs_uncached(make, prompt, options, reason):
    model = make()
    with counting() as counts, pytest.warns(UserWarning, match=f"does not cache.*{reason}"):
        output = generate(connect(), ACME, model, prompt, block_size=4, **GREEDY, **options)
    assert counts == {}
    assert torch.equal(output, model.generate(prompt, **GREEDY, **options))


def test_the_example_resumes_a_model_for_one_tenant_alone(redis_url, monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples/library/generate.py"
    monkeypatch.setattr(sys, "argv", ["", str(tiny_model()), f"{redis_url}?timeout=30"])
    # Held still, so that no epoch ends between two runs.
    monkeypatch.setitem(SealedCache.__init__.__kwdefaults__, "clock", lambda: 1_800_000_000)
    runpy.run_path(str(example))
    *runs, acme, globex = capsys.readouterr().out.splitlines()
    # The first run is an uncached one.
    assert len(runs) == 3
    assert len({run.partition(" s ")[2] for run in runs}) == 1
    assert int(acme.removeprefix("blocks resumed by acme: ")) > 0
    assert globex == "blocks resumed by globex: 0"
