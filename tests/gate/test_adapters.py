import hashlib
import json

import pytest

from kvseal.core.errors import ConfigError
from kvseal.gate.adapters import AdapterTenants
from tests.gate.rig import ACME, BODIES, HELLO, ZEPHYR, started

pytestmark = pytest.mark.engine

LOADED = ["acme-legal", "terse", "unlisted"]
TENANTS = {"acme-legal": ["acme"], "terse": ["*"]}


def allow(file, tenants):
    file.with_name("draft").write_text(json.dumps(tenants))
    file.with_name("draft").replace(file)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    allow(path := tmp_path_factory.mktemp("adapters") / "adapters.json", TENANTS)
    return path


@pytest.fixture(scope="module")
def adapted(file):
    with started("--adapter-tenants", file, adapters=LOADED) as rig:
        yield rig


@pytest.fixture
def served(adapted, file):
    allow(file, TENANTS)
    adapted.engine.reset()
    return adapted


def listed(gate, key):
    return json.loads(gate.ask(b"", method="GET", path="/v1/models", key=key).body)["data"]


@pytest.mark.parametrize("path", [*BODIES, "/tokenize", "/v1/messages/count_tokens"])
def test_to_other_tenants_an_adapter_is_a_name_that_was_never_there(served, path):
    def ask(model, key):
        return served.ask(BODIES.get(path, HELLO) | {"model": model}, path=path, key=key)

    replies = [ask(model, ZEPHYR) for model in ("never-there", "acme-legal", "unlisted")]
    assert {(reply.status, reply.body) for reply in replies} == {(404, replies[0].body)}
    assert not served.engine.received
    allowed = [("acme-legal", ACME), ("terse", ZEPHYR), ("smol", ZEPHYR), ("", ZEPHYR)]
    assert [ask(*one).status for one in allowed] == [200] * 4


def test_a_body_that_is_screened_in_another_process_is_held_to_the_same(served):
    body = {"model": "acme-legal", "messages": [{"role": "user", "content": "x" * 2**19}]}
    assert [served.ask(body, key=key).status for key in (ZEPHYR, ACME)] == [404, 200]


def test_a_tenant_lists_only_the_adapters_that_it_may_use(served):
    assert listed(served, ZEPHYR) == [
        {"id": "smol", "root": "/0"},
        {"id": "terse", "root": "terse"},
    ]
    assert [model["id"] for model in listed(served, ACME)] == ["smol", "acme-legal", "terse"]


def test_a_change_holds_at_once_even_for_an_upload_that_has_begun(served, file):
    send_the_rest = served.begin_upload(body := HELLO | {"model": "acme-legal"})
    allow(file, {"acme-legal": ["zephyr"]})
    assert (send_the_rest().status, served.ask(body, key=ZEPHYR).status) == (404, 200)
    assert served.status()["adapters"] == hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def test_sglangs_own_ways_to_name_an_adapter_are_held_to_the_same(file):
    allow(file, TENANTS)
    with started("--engine=sglang", "--adapter-tenants", file, adapters=LOADED) as gate:
        for body in (
            {"text": "hi", "lora_path": "acme-legal"},
            {"text": ["a", "b", "c"], "lora_path": [None, "terse", "acme-legal"]},
        ):
            replies = [gate.ask(body, path="/generate", key=key) for key in (ZEPHYR, ACME)]
            assert [reply.status for reply in replies] == [404, 200]
        # SGLang's own answer to these lists every adapter that it has.
        for names in ("smol", "", ["", ""]):
            assert (
                gate.ask({"text": ["a", "b"], "lora_path": names}, path="/generate").status == 404
            )
        assert gate.ask(HELLO | {"model": "smol:acme-legal"}, key=ZEPHYR).status == 404
        assert (
            gate.ask({"text": ["a"], "lora_path": [["acme-legal"]]}, path="/generate").status == 400
        )


def test_with_no_file_an_engines_adapters_are_nobodys():
    with started(adapters=LOADED) as gate:
        assert [gate.ask(HELLO | {"model": name}).status for name in ("terse", "smol")] == [
            404,
            200,
        ]
        assert [model["id"] for model in listed(gate, ACME)] == ["smol"]


def test_an_engine_with_no_adapter_judges_names_itself(gate):
    assert gate.ask(HELLO | {"model": "default"}).status == 200
    assert gate.engine.received[0].body["model"] == "default"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_is_read_as_editors_save_it(encoding):
    tenants = AdapterTenants.loads('{\r\n"légal": ["acme"]\r\n}\r\n'.encode(encoding))
    assert [tenants.allows(name, "légal") for name in ("acme", "Acme")] == [True, False]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"a": "acme"}', '{"a": [1]}', '{"a": [""]}', '{"a": [], "a": ["*"]}']
)
def test_a_file_of_another_form_is_refused(text):
    with pytest.raises(ConfigError, match=r"JSON object"):
        AdapterTenants.loads(text.encode())


def test_a_slip_in_the_file_is_named_by_its_place():
    with pytest.raises(ConfigError, match="line 2, column 1"):
        AdapterTenants.loads(b'{"a": []\n"b": []}')
