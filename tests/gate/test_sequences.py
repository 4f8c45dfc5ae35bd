import json

import pytest

from kvseal.gate.refusal import Refusal
from kvseal.gate.screening.engines import ROUTES
from kvseal.gate.screening.screened import screen
from tests.gate.rig import CHAT, COMPLETIONS, HELLO

# Each makes so many sequences.
ON_BOTH = [
    (CHAT, lambda count: HELLO | {"n": count}),
    (COMPLETIONS, lambda count: {"prompt": [1, 2, 3], "n": count}),
    (COMPLETIONS, lambda count: {"prompt": [[1]] * count}),
    (COMPLETIONS, lambda count: {"prompt": ["a"] * 64, "n": -(-count // 64)}),
]
ON_VLLM = [
    ("/v1/embeddings", lambda count: {"input": ["a"] * count}),
    ("/v1/score", lambda count: {"queries": "a", "documents": ["b"] * count}),
    ("/v1/rerank", lambda count: {"query": "a", "documents": ["b"] * count}),
]
CASES = [(engine, *case) for engine in ROUTES for case in ON_BOTH] + [("vllm", *c) for c in ON_VLLM]


def screened(engine, path, body):
    return screen(ROUTES[engine].served[path], json.dumps(body).encode())


@pytest.mark.parametrize(("engine", "path", "body"), CASES)
def test_a_request_makes_at_most_4096_sequences_on_either_engine(engine, path, body):
    assert screened(engine, path, body(4096)).before_salt
    with pytest.raises(Refusal, match=r"4,?096") as refused:
        screened(engine, path, body(4097))
    assert refused.value.status == 400


@pytest.mark.parametrize("engine", ROUTES)
@pytest.mark.parametrize("n", ["16384", 16384.0])
def test_no_other_spelling_of_a_number_gets_past_the_cap(engine, n):
    with pytest.raises(Refusal, match="4096 at most"):
        screened(engine, CHAT, HELLO | {"n": n})


@pytest.mark.parametrize("engine", ROUTES)
def test_the_engine_gets_the_number_that_the_gate_read(engine):
    for n in ("2", 2.0):
        assert b'"n":2,' in screened(engine, CHAT, HELLO | {"n": n}).before_salt
    for n in ("many", 2.5, [2]):
        with pytest.raises(Refusal, match="must be an integer"):
            screened(engine, CHAT, HELLO | {"n": n})


def test_one_long_prompt_of_token_ids_is_one_sequence():
    assert screened("vllm", "/v1/embeddings", {"input": [1] * 5000}).before_salt
