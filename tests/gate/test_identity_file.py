import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gate.rig import ACME, started
from tests.gate.test_tokens import FLAGS, issuer, token
from tests.support.processes import eventually

pytestmark = pytest.mark.engine


def write(file, *flags):
    """In one step, as a kubelet does."""
    draft = file.with_name("draft")
    draft.write_text(json.dumps([str(flag) for flag in flags]))
    draft.replace(file)


@pytest.fixture(scope="module")
def following(tmp_path_factory):
    file = tmp_path_factory.mktemp("identity") / "identity.json"
    write(file, "--api-keys", tmp_path_factory.mktemp("nobody"))
    with started(identity=["--identity-file", file]) as rig:
        rig.file = file
        yield rig


@pytest.fixture
def gate(following):
    write(following.file, f"--api-keys={following.keys}")
    return following


def test_no_request_fails_while_the_file_changes_from_api_keys_to_tokens_and_back(gate):
    # One credential that is good under both, so that any refusal is the gate's fault.
    both = token(sub="acme")
    (gate.keys / "acme").write_text(f"{ACME}\n{both}")
    eventually(lambda: gate.ask(key=both).status == 200)
    done = threading.Event()

    def statuses():
        return {gate.ask(key=both).status for _ in iter(done.is_set, True)}

    with issuer() as server, ThreadPoolExecutor() as pool:
        clients = [pool.submit(statuses) for _ in range(3)]
        try:
            for _ in range(5):
                write(gate.file, *FLAGS, "--jwks-url", server.url)
                assert [gate.ask(key=key).status for key in (token(), ACME)] == [200, 401]
                write(gate.file, "--api-keys", gate.keys)
                assert [gate.ask(key=key).status for key in (token(), ACME)] == [401, 200]
        finally:
            done.set()
        assert set().union(*(client.result() for client in clients)) == {200}


def test_the_same_name_under_other_settings_starts_cold(gate):
    before = gate.salt()
    with issuer() as server:
        write(gate.file, *FLAGS, "--jwks-url", server.url)
        after = gate.salt(key=token(sub="acme"))
    assert after.tenant_label == before.tenant_label
    assert after.boundary_digest != before.boundary_digest


def test_a_file_that_is_written_again_unchanged_keeps_the_cache_and_the_issuers_keys(gate):
    with issuer() as server:
        write(gate.file, *FLAGS, "--jwks-url", server.url)
        before = gate.salt(key=token())
        server.keys = None
        write(gate.file, *FLAGS, "--jwks-url", server.url)
        assert gate.salt(key=token()).boundary_digest == before.boundary_digest


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a JSON list"),
        ('{"api-keys": "keys"}', "not a JSON list"),
        ("[]", "is required"),
        ('["--api-keys=absent"]', "cannot read the folder"),
        ('["--api-keys=keys", "--port=1"]', "unrecognized arguments"),
        ('["--tenant-header=X-Team"]', "needs --gateway-keys"),
    ],
)
def test_a_damaged_file_is_a_503_until_it_is_mended(gate, text, cause):
    gate.file.write_text(text)
    reply, ready = gate.ask(), gate.admin("/readyz")
    assert (reply.status, reply.error["code"], ready.status) == (503, "files_unavailable", 503)
    assert cause in ready.body.decode()
    write(gate.file, "--api-keys", gate.keys)
    assert gate.ask().status == 200
