"""The control for real clients' requests: what the engine answers with no gate."""

import http.client

import pytest

from tests.gate import corpus
from tests.vllm.pod import KEYS


@pytest.mark.parametrize("case", corpus.on("vllm"))
def test_a_stock_engine_answers_each_client_as_the_corpus_says(stock, case):
    connection = http.client.HTTPConnection("engine")
    connection.sock = stock.connect()
    status, text = case.ask(connection, KEYS[0])
    assert status == case.stock, text
