"""The controls, those of tests/gate/test_real_engine.py included."""

import pytest

from tests.conformance.stock import Stock
from tests.gate.clients import APIS
from tests.gate.engines import BLOCK, Clients, secret
from tests.vllm.pod import KEYS

# OpenAI's client says so of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class TestStock(Stock):
    pass


@pytest.fixture
def tenants(stock):
    made = [Clients("http://engine", key, str(stock.socket_path)) for key in KEYS]
    for one, key in zip(made, KEYS, strict=True):
        # The stock engine looks for a key only where OpenAI's client puts it.
        bearer = {"Authorization": f"Bearer {key}"}
        one.anthropic = one.anthropic.with_options(default_headers=bearer)
    return made


@APIS
def test_a_stock_engine_gives_one_tenant_anothers_hit(tenants, cached):
    text = secret()
    assert [cached(clients, text) for clients in tenants] == [0, BLOCK]


def test_a_stock_engine_gives_one_tenant_anothers_stored_response(tenants):
    first = tenants[0].openai.responses.create(input="hi", max_output_tokens=1)
    assert tenants[1].openai.responses.retrieve(first.id).output == first.output
