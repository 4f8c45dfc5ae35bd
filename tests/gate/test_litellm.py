"""Header identity behind a real LiteLLM proxy, set up as examples/litellm says."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import yaml

from devcluster.setup.litellm import LITELLM_ENV, litellm
from kvseal.core.salt import Salt
from tests.gate.rig import ACME, HELLO, STAMPS, started
from tests.support.processes import eventually, free_port, listening, running

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("litellm")]

EXAMPLE = Path(__file__).parents[2] / "examples" / "litellm"
# In the place of LiteLLM's database of keys.
TEAMS = """
from litellm.proxy._types import UserAPIKeyAuth

async def auth(request, api_key):
    team = {"sk-ada": "acme", "sk-zed": "zephyr", "sk-loner": None}[api_key]
    return UserAPIKeyAuth(api_key=api_key, team_id=team, user_id=api_key.removeprefix("sk-"))
"""
ASK = HELLO | {"model": "chat"}
CLAIMS = [{"x-tenant": "zephyr"}, {"X-Tenant": "zephyr", "X-User": "zed"}]


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("litellm")
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    (folder / "teams.py").write_text(TEAMS)
    (folder / "keys").write_text(ACME)
    config = yaml.safe_load((EXAMPLE / "config.yaml").read_text())
    config["model_list"].append(config["model_list"][0] | {"model_name": "spare"})
    # The worst case: LiteLLM passes on every x- header that a client sends.
    config["general_settings"] = {"forward_client_headers_to_llm_api": True}
    config["general_settings"]["custom_auth"] = "teams.auth"
    config["router_settings"]["num_retries"] = 0
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    flags = ["--tenant-header=X-Tenant", "--user-header=X-User", "--gateway-keys", folder / "keys"]
    with started(identity=flags) as rig:
        rig.proxy_port, log = free_port(), folder / "log"
        command = [litellm(), "--config", folder / "config.yaml", "--host", "127.0.0.1"]
        env = {"KVSEAL_URL": f"http://127.0.0.1:{rig.port}/v1", "KVSEAL_GATEWAY_KEY": ACME}
        env |= {"HOME": str(folder), "LITELLM_MASTER_KEY": "sk-" + "5e" * 24, **LITELLM_ENV}
        with running([*command, "--port", rig.proxy_port], log, env) as proxy:
            eventually(lambda: proxy.poll() is not None or listening(rig.proxy_port), timeout=600)
            assert proxy.poll() is None, log.read_text()[-8000:]
            yield rig


def client(gate, key):
    url = f"http://127.0.0.1:{gate.proxy_port}/v1"
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0)


def boundaries(gate):
    salts = (received.body["cache_salt"] for received in gate.engine.received)
    return [Salt.verify(salt, gate.ring, STAMPS["revision"]).boundary_digest for salt in salts]


def boundary(gate, key, **more):
    gate.engine.reset()
    client(gate, key).chat.completions.create(**ASK, **more)
    [found] = boundaries(gate)
    return found


def test_each_team_is_a_tenant_though_litellm_holds_one_key(gate):
    assert boundary(gate, "sk-ada") == gate.digest("acme")
    assert boundary(gate, "sk-zed") == gate.digest("zephyr")
    assert gate.status()["tenantsSeen"] == 2


def test_a_clients_session_goes_through_and_is_its_users_own(gate):
    found = boundary(gate, "sk-ada", extra_headers={"X-Kvseal-Session": "s1"})
    assert found == gate.digest("acme", user="ada", session="s1")


@pytest.mark.parametrize("claim", CLAIMS)
def test_a_client_that_sets_the_header_itself_stays_in_its_own_tenant(gate, claim):
    assert boundary(gate, "sk-ada", extra_headers=claim) == gate.digest("acme")


@pytest.mark.parametrize("claim", CLAIMS)
@pytest.mark.parametrize("field", ["headers", "extra_headers"])
def test_a_client_that_puts_the_header_in_its_body_stays_in_its_own_tenant(gate, field, claim):
    assert boundary(gate, "sk-ada", extra_body={field: claim}) == gate.digest("acme")


def test_a_client_that_gives_the_header_for_the_provider_stays_in_its_own_tenant(gate):
    given = {"custom_llm_provider": "hosted_vllm", "extra_headers": CLAIMS[0]}
    found = boundary(gate, "sk-ada", extra_body={"provider_specific_header": given})
    assert found == gate.digest("acme")


def test_a_client_that_gives_the_header_for_a_fallback_stays_in_its_own_tenant(gate):
    gate.engine.reset()
    succeed = gate.engine.answer
    gate.engine.answer = lambda exchange: (
        succeed(exchange) if gate.engine.received[1:] else exchange.reply(500, b"{}")
    )
    fallbacks = [{"model": "spare", "extra_headers": CLAIMS[0]}]
    client(gate, "sk-ada").chat.completions.create(**ASK, extra_body={"fallbacks": fallbacks})
    assert boundaries(gate) == [gate.digest("acme")] * 2


def test_a_key_of_no_team_cannot_name_one_and_its_401_stops_nobody_else(gate):
    with pytest.raises(openai.AuthenticationError, match="named no tenant"):
        boundary(gate, "sk-loner", extra_headers=CLAIMS[0])
    assert not gate.engine.received
    assert boundary(gate, "sk-ada") == gate.digest("acme")


def test_a_client_that_goes_round_litellm_is_refused(gate):
    """The control: with the gateway's key, the same header is believed."""
    claim = list(CLAIMS[0].items())
    assert gate.ask(key="sk-ada", headers=claim).status == 401
    assert gate.salt(key=ACME, headers=claim).boundary_digest == gate.digest("zephyr")


def test_anthropics_client_stays_in_its_own_tenant_too(gate):
    import anthropic  # slow, so only the worker that needs it pays

    gate.engine.reset()
    url = f"http://127.0.0.1:{gate.proxy_port}"
    with anthropic.Anthropic(base_url=url, api_key="sk-ada", max_retries=0) as theirs:
        theirs.messages.create(
            **ASK, max_tokens=8, extra_headers=CLAIMS[0], extra_body={"extra_headers": CLAIMS[0]}
        )
    assert boundaries(gate) == [gate.digest("acme")]


def test_requests_of_two_teams_at_once_are_not_mixed_up(gate):
    def ask(key):
        messages = [{"role": "user", "content": key}]
        client(gate, key).chat.completions.create(model="chat", messages=messages)

    gate.engine.reset()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, ["sk-ada", "sk-zed"] * 8))
    keys = [received.body["messages"][0]["content"] for received in gate.engine.received]
    found = set(zip(keys, boundaries(gate), strict=True))
    assert found == {("sk-ada", gate.digest("acme")), ("sk-zed", gate.digest("zephyr"))}
