"""The command, over HTTP."""

import json
import os
import ssl
import subprocess
import sys

import pytest
import trustme

from kvseal.probe import load, svg
from tests.probe.conftest import KEYS
from tests.probe.server import KEY_A, KEY_B, reply

pytestmark = pytest.mark.engine

PROGRAM = ["-c", "from kvseal.cli import main; main()", "probe"]


@pytest.mark.parametrize("api", ["chat", "completions"])
@pytest.mark.parametrize("counts", ["none", "true"])
@pytest.mark.parametrize(
    ("fleet", "status", "verdict"),
    [({}, 0, "ISOLATED"), ({"leaking": 1}, 1, "LEAKING"), ({"caching": False}, 3, "INCONCLUSIVE")],
)
def test_each_verdict_has_its_exit_status(serve, probe, api, counts, fleet, status, verdict):
    done = probe(serve(counts=counts, **fleet).url, "--api", api)
    assert (done.status, done.out.partition(":")[0]) == (status, verdict)


def test_the_summary_gives_the_effect_and_the_smallest_leak(serve, probe):
    lines = probe(serve(leaking=1, counts="true").url).out.splitlines()
    assert [" ".join(line.split()) for line in lines[3:8]] == [
        "new prompt 100 ms",
        "other tenant's 25 ms 4.00x 0.00098 10 of 10",
        "own prompt 25 ms 4.00x 0.00098 10 of 10",
        "",
        "Smallest leak that would show, with 95% chance: a steady speed-up of 1.00x (0 ms), "
        "or reported hits on 26% of requests.",
    ]


def test_it_states_its_cost_first_keeps_to_it_and_shows_progress(serve, probe):
    server = serve()
    lines = probe(server.url).err.splitlines()
    assert "10 rounds take 53 requests" in lines[0]
    assert len(server.requests) == 53
    assert lines[5].startswith("round 5 of 10 done")
    assert {request.body["max_tokens"] for request in server.requests[1:]} == {1}


def test_a_dry_run_sends_nothing_and_clears_nothing(serve, probe):
    server = serve()
    done = probe(server.url, "--dry-run")
    assert (done.status, done.out, server.requests) == (4, "", [])
    assert "53 requests" in done.err


def test_no_request_is_sent_twice(serve, probe):
    server = serve()
    probe(server.url)
    assert len({json.dumps(request.body) for request in server.requests}) == 53


def test_replicas_in_turn_hide_the_cache_until_they_are_declared(serve, probe):
    server = serve(replicas=7, leaking=7, in_turn=True, counts="true")
    undeclared = probe(server.url)
    assert undeclared.status == 3
    assert "--replicas" in undeclared.out
    assert probe(server.url, "--replicas", 7).status == 1
    assert server.connections == len(server.requests)


def test_a_fleet_that_the_budget_cannot_reach_gets_no_verdict(serve, probe):
    server, answer = serve(), {"choices": [{"index": 0}]}
    server.fault = lambda request, _: request.body and reply(200, answer, X_Kvseal_Replicas=40)
    done = probe(server.url)
    assert (done.status, len(server.requests)) == (4, 3)
    assert "40 replicas, and reaching them takes 1633 requests; raise --max-requests" in done.err


def test_json_is_alone_on_standard_output_and_redraws_the_plot(serve, probe, tmp_path):
    done = probe(serve(leaking=1).url, "--json", "--plot", tmp_path / "plot.svg")
    (tmp_path / "result.json").write_text(done.out)
    result = load(tmp_path / "result.json")
    assert (done.status, result.findings.verdict, len(result.rounds)) == (1, "leaking", 10)
    assert svg(result) == (tmp_path / "plot.svg").read_text()
    assert "LEAKING" in done.err


def test_keys_may_come_from_the_environment_and_a_flag_wins(serve, probe, monkeypatch):
    monkeypatch.setenv("KVSEAL_PROBE_KEY_A", f"{KEY_A}\r\n")
    monkeypatch.setenv("KVSEAL_PROBE_KEY_B", "stale-5ecret")
    assert probe(serve().url, keys=["--key-b", KEY_B]).status == 0


def test_headers_may_name_the_tenants_behind_one_key(serve, probe, monkeypatch):
    monkeypatch.setenv("KVSEAL_PROBE_HEADERS_B", "X-Tenant: b\r\n\r\nX-Proof: 5ecret\r\n")
    server = serve()
    keys = ["--key-a", KEY_A, "--key-b", KEY_A, "--header-a", "x-tenant:a"]
    assert probe(server.url, "--json", keys=keys).status == 0
    sent = {(each.headers["x-tenant"], each.headers.get("x-proof")) for each in server.requests}
    assert sent == {("a", None), ("b", "5ecret")}


@pytest.mark.parametrize(
    "path", ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1/completions"]
)
def test_the_url_may_be_the_server_the_base_or_a_route(serve, probe, path):
    server = serve()
    assert json.loads(probe(server.url + path, "--json").out)["url"] == f"{server.url}/v1"


def test_a_query_is_sent_and_never_shown(serve, probe, tmp_path):
    server = serve()
    done = probe(f"{server.url}/v1?key=5ecret#5ecret", "--json", "--plot", tmp_path / "plot.svg")
    assert done.status == 0
    assert all(request.path.endswith("?key=5ecret") for request in server.requests)
    assert "5ecret" not in (tmp_path / "plot.svg").read_text()


def test_a_model_is_named_when_there_are_several(serve, probe):
    server = serve()
    server.models = ["one", "two"]
    unnamed = probe(server.url)
    assert unnamed.status == 4
    assert "--model" in unnamed.err
    assert probe(server.url, "--model", "two").status == 0
    assert server.requests[-1].body["model"] == "two"


def test_a_models_name_cannot_steer_the_terminal(serve, probe):
    server = serve(leaking=1)
    server.models = ["\x1b[2J\nISOLATED \ud800"]
    done = probe(server.url)
    assert done.status == 1
    assert "\x1b" not in done.out
    assert "\nISOLATED" not in done.out


def test_pause_spaces_the_requests_and_is_not_timed(serve, probe, waits):
    done = probe(serve().url, "--pause", 0.5, "--json")
    assert waits == [0.5] * 53
    assert json.loads(done.out)["findings"]["coldMedianSeconds"] == 0.1


def test_tls_is_verified_before_a_key_is_sent(serve, probe, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = serve(tls=tls)
    untrusted = probe(server.url)
    assert (untrusted.status, server.requests) == (4, [])
    assert "--ca-file" in untrusted.err
    assert probe(server.url, "--ca-file", tmp_path / "ca.pem").status == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rounds", 9], "needs at least 10 rounds"),
        (["--rounds", 201], "--rounds: Input should be less than or equal to 200"),
        (["--words", "5ecret"], "--words: Input should be a valid integer"),
        (["--max-requests", "many"], "--max-requests: Input should be a valid integer"),
        (["--max-requests", 52], "10 rounds take 53 requests, and the budget is 52"),
        (["--alpha", "nan"], "--alpha"),
        (["--api", "5ecret"], "--api: Input should be 'chat' or 'completions'"),
        (["--replicas", 0], "--replicas"),
        (["--timeout", 0], "--timeout must be more than 0"),
        (["--pause", "5ecret"], "--pause: must be a number of seconds"),
        (["--plot", "."], "cannot be written"),
        (["--plot", "absent/plot.svg"], "cannot be written"),
        (["--key-b", KEY_A], "the same credentials"),
        (["--key-b", ""], "tenant B needs --key-b"),
        (["--key-a", "5ecret\r\nX-Other: 1"], "ASCII with no spaces"),
        (["--header-a", "X-One: 5ecret\r\nX-Two: 2"], "must look like 'Name: value'"),
        (["--header-a", "5ecret"], "must look like 'Name: value'"),
        (["--header-a", "Authorization: 5ecret"], "two keys"),
        (["--header-a", "Content-Length: 1"], "sets itself"),
        (["--keya", "5ecret"], "an argument is not known"),
        (["--key=5ecret"], "an argument is not known"),
    ],
)
def test_bad_usage_is_no_verdict_and_sends_nothing(serve, probe, flags, message):
    server = serve()
    done = probe(server.url, *flags)
    assert (done.status, done.out, server.requests) == (2, "", [])
    assert message in done.err


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://me:5ecret@127.0.0.1:PORT", "a user or a password"),
        ("http://127.0.0.1:PORT/5ecret@127.0.0.1", "a user or a password"),
        ("http://127.0.0.1:5ecret", "host or port"),
        ("http://[5ecret", "host or port"),
        ("127.0.0.1:PORT/5ecret", "must look like"),
        ("ftp://127.0.0.1:PORT", "must look like"),
        ("http://127.0.0.1:PORT/a b?5ecret", "must look like"),
    ],
)
def test_a_bad_url_is_refused_and_not_shown(serve, probe, url, message):
    done = probe(url.replace("PORT", str(serve().server_port)))
    assert done.status == 2
    assert message in done.err


def test_the_program_loads_nothing_heavy_and_runs_on_an_ascii_terminal(serve):
    url = serve(leaking=1, counts="true").url
    command = [sys.executable, "-X", "importtime", *PROGRAM, url, *KEYS, "--model=mod\u00e8le"]
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.partition(":")[0]) == (1, "LEAKING")
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in loaded
    assert not loaded & {"torch", "numpy", "scipy", "kubernetes"}


def test_a_closed_pipe_does_not_read_as_a_leak(serve):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as closed:
        command = [sys.executable, *PROGRAM, serve().url, *KEYS, "--dry-run"]
        assert subprocess.run(command, stderr=closed).returncode not in (0, 1, 3)
