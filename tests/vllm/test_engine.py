import base64
import io
import json

import pytest
import torch

from devcluster.setup.models import tiny_model
from tests.conformance.restart import Restart
from tests.vllm.pod import BLOCK, signed, tokens


class TestRestart(Restart):
    pass


def test_the_route_that_goes_round_vllms_own_api_key_needs_a_salt_too(engine, salt):
    body = {"prompt": "Hello", "max_tokens": 1}
    assert engine.request("/invocations", body)[0] == 400
    assert engine.request("/invocations", body | {"cache_salt": salt})[0] == 200


@pytest.mark.parametrize("name", ["kv_transfer_params", "ec_transfer_params"])
def test_transfer_parameters_do_not_stop_the_engine(engine, salt, name):
    assert engine.complete(tokens(9), salt, vllm_xargs={name: "text"}).output
    assert engine.complete(tokens(9), salt, **{name: {"do_remote_prefill": True}}).output


def test_a_prompt_of_embeddings_is_never_stored(engine, env, store, tenant, salt):
    width = json.loads((tiny_model() / "config.json").read_text())["hidden_size"]
    torch.save(torch.randn(2 * BLOCK, width), saved := io.BytesIO())
    body = {"prompt_embeds": base64.b64encode(saved.getvalue()).decode(), "max_tokens": 1}
    assert engine.request("/v1/completions", {**body, "cache_salt": salt})[0] == 200
    # Saves are written in order, so this one arrives after any that the embeddings caused.
    engine.complete(tokens(BLOCK + 1), signed(env, "after embeddings"))
    store.wait_for(1, env, "after embeddings")
    assert store.keys(env, tenant) == set()
