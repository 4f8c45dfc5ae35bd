"""The official clients, through `kvseal serve`, against vLLM.

tests/vllm/test_stock.py has the controls: what a stock vLLM gives one tenant of another's.
"""

import json
import re
import tempfile
from pathlib import Path

import pytest

from kvseal.gate.screening.engines import ROUTES
from tests.gate import engines
from tests.gate.classifying import unclassified
from tests.gate.clients import (
    LONG,
    OfficialClients,
    engine_client,
    sigterm_lets_a_stream_finish_and_leaves_nothing_behind,
)
from tests.gate.counting import CountedTokens
from tests.gate.engines import MODEL
from tests.gate.rig import COMPLETIONS, MESSAGES, RESPONSES
from tests.gate.streaming import read_events
from tests.support.processes import eventually

pytestmark = [
    pytest.mark.engine,
    pytest.mark.xdist_group("gate-engines"),
    # OpenAI's client says so of /v1/completions.
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]


@pytest.fixture(scope="module")
def served():
    """Not in tmp_path: a socket's path must be short."""
    with tempfile.TemporaryDirectory() as home, engines.serving(Path(home)) as served:
        yield served


class TestOfficialClients(OfficialClients):
    pass


class TestCountedTokens(CountedTokens):
    pass


def test_every_route_and_field_of_the_running_engine_is_classified(served):
    with engine_client(served) as engine:
        table = engine.get("/openapi.json").json()
    # vLLM logs its whole table as it starts. The schema leaves some routes out.
    paths = {*re.findall(r"Route: (/\S*),", served.log_text()), *table["paths"]}
    assert {COMPLETIONS, MESSAGES, RESPONSES, "/invocations", "/openapi.json"} <= paths
    assert not unclassified("vllm", paths)
    unknown = {}
    for path in table["paths"].keys() & ROUTES["vllm"].served.keys() - {"/v1/models"}:
        body = json.dumps(table["paths"][path]["post"]["requestBody"])
        for name in re.findall(r"schemas/([\w-]+)", body):
            fields = table["components"]["schemas"][name]["properties"]
            unknown[path, name] = fields.keys() - ROUTES["vllm"].served[path].rules.keys()
    assert unknown
    assert not {place: fields for place, fields in unknown.items() if fields}


def test_a_disconnect_aborts_the_request_in_the_engine(served):
    def engines_own(name):
        return served.metric(f"vllm:{name}", engine="0", model_name=MODEL)

    before = engines_own("generation_tokens_total")
    body = LONG | {"max_tokens": 1000}
    with served.slowly():
        read_events(served.send(body, path=COMPLETIONS, key=served.key("tenant-a")), 2)
        eventually(lambda: engines_own("num_requests_running") == 0, timeout=120)
    assert 0 < engines_own("generation_tokens_total") - before < 1000


def test_sigterm_lets_a_stream_finish_and_then_leaves_nothing_behind(served):
    sigterm_lets_a_stream_finish_and_leaves_nothing_behind(served)
