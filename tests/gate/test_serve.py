"""`kvseal serve` around a stand-in for the engine. test_real_engine.py has the real one."""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from kvseal.cli import main
from kvseal.provenance.fingerprint import fingerprint
from kvseal.standalone.state import State
from tests.gate.family import family, is_running
from tests.gate.rig import Client
from tests.support.processes import eventually, running

pytestmark = pytest.mark.engine

# It stands for the engine's Python.
PYTHON = f"""#!{sys.executable}
import json, os, signal, sys
if sys.argv[1] == "-c":
    sys.exit(print("0.1"))
sys.path.append({str(Path(__file__).parent)!r})
from stand_in import StandIn
with open("launched.json", "w") as file:
    json.dump({{"words": sys.argv[1:], "env": dict(os.environ)}}, file)
engine = StandIn(next(word[9:] for word in sys.argv if word.startswith("--socket=")), "model")
signal.signal(signal.SIGUSR1, lambda *_: setattr(engine, "status", {{"fault": "self-test: a hit"}}))
while True:
    signal.pause()
"""


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("model/model.safetensors").write_bytes(b"weights")
    Path("python").write_text(PYTHON)
    Path("python").chmod(0o700)
    return ["serve", "model", "--engine-python", "./python", "--state", "state"]


@contextlib.contextmanager
def serving(words, *more):
    client = Client(Path("serve.log"))
    client.log.unlink(missing_ok=True)
    command = [Path(sys.executable).with_name("kvseal"), *words]
    command += ["--port", client.port, "--admin-port", client.admin_port, *more]
    # A shell that runs the tests in the background has them ignore Ctrl-C.
    with running(["env", "--default-signal=INT", *command], client.log) as client.process:
        eventually(lambda: "kvseal: serving model" in client.log_text(), timeout=120)
        client.launched = json.loads(Path("launched.json").read_text())
        _, client.engine = family(client.process.pid)
        socket = next(word[9:] for word in client.launched["words"] if word.startswith("--socket="))
        client.private = Path(socket).parent
        try:
            yield client
        finally:
            shutil.rmtree(client.private, ignore_errors=True)


def test_the_first_use_makes_private_keys_which_later_runs_keep(words):
    with serving(words, "--store", "redis://127.0.0.1:1", "--", "--seed", "1") as first:
        key = Path("state/api-keys/tenant-a").read_text().strip()
        assert [first.ask(key=given).status for given in (key, "wrong")] == [200, 401]
        assert first.launched["words"][-3:] == ["--", "--seed", "1"]
        assert first.launched["env"]["KVSEAL_STORE_URL"] == "redis://127.0.0.1:1"
        assert key not in first.log_text()
        before = first.status()
    for name in ("keyring.json", "api-keys/tenant-a", "api-keys/tenant-b"):
        assert Path("state", name).stat().st_mode & 0o077 == 0
    with serving(words, "--", "--seed", "1") as second:
        assert second.ask(key=key).status == 200
        assert second.status() == before
    Path("model/model.safetensors").write_bytes(b"other weights")
    with serving(words, "--", "--seed", "1") as third:
        assert (revision := third.status()["revision"]) != before["revision"]
    with serving(words, "--draft", "model", "--", "--seed", "1") as drafted:
        assert f"--draft={Path('model').absolute()}" in drafted.launched["words"]
        assert drafted.launched["env"]["KVSEAL_DRAFT"] == fingerprint("model").weights
        assert drafted.status()["revision"] != revision


def test_each_engine_has_its_own_launcher_routes_variables_and_revision(words, monkeypatch):
    def started(engine):
        with serving(words, "--engine", engine) as served:
            assert f"kvseal.engines.{engine}" in served.launched["words"]
            key = Path("state/api-keys/tenant-a").read_text().strip()
            reply = served.ask({"text": "hi"}, path="/generate", key=key)
            assert reply.status == {"vllm": 404, "sglang": 200}[engine]
            return served.status()["revision"]

    first, second = started("vllm"), started("sglang")
    monkeypatch.setenv("VLLM_TUNING", "1")
    assert first != second == started("sglang")
    monkeypatch.setenv("SGLANG_TUNING", "1")
    assert second != started("sglang")


def test_a_rollback_is_a_new_revision(tmp_path):
    state = State(tmp_path)
    first, again, changed, back = (state.revision("model", inputs) for inputs in "aaba")
    assert first == again
    assert len({first, changed, back}) == 3


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_engine_never_outlives_the_command(words, how, status):
    with serving(words) as served:
        served.process.send_signal(how)
        assert served.process.wait(60) == status
        eventually(lambda: not is_running(served.engine))


def test_an_engines_fault_is_shown_once_with_its_cause(words):
    with serving(words) as served:
        os.kill(served.engine, signal.SIGUSR1)
        fault = "the engine is out of service until it is restarted (self-test: a hit)"
        eventually(lambda: fault in served.log_text())
        assert served.admin("/readyz").body.decode().strip() == fault
        key = Path("state/api-keys/tenant-a").read_text().strip()
        assert b"self-test" not in served.ask(key=key).body
        assert served.log_text().count(fault) == 1


def test_the_command_fails_when_its_engine_stops(words):
    with serving(words) as served:
        os.kill(served.engine, signal.SIGKILL)
        assert served.process.wait(60) == 1
        assert served.log_text().endswith("kvseal: the engine stopped with status -9; see above\n")
        assert not served.private.exists()


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--", "--api-key", "x"], "the engine flag --api-key is refused"),
        (["--engine", "sglang", "--", "--log-requests"], "the engine flag --log-requests is"),
        (["--engine-python", "./absent"], "vllm is not installed for ./absent"),
        (["--state", "python"], "cannot use"),
        (["--user-claim", "sub"], "means nothing without --jwt-issuer"),
    ],
)
def test_a_bad_setting_is_named_before_any_engine_starts(words, capsys, more, cause):
    assert main([*words, *more]) == 1
    assert cause in capsys.readouterr().err
    assert not Path("launched.json").exists()


def test_the_engines_own_flag_for_browsers_is_said_to_do_nothing(words, caplog):
    main([*words, "--engine-python", "./absent", "--", "--allowed_origins", '["*"]'])
    assert "give --allowed-origin" in caplog.text


def test_a_model_that_is_neither_a_folder_nor_a_name_is_refused(words, capsys):
    assert main(["serve", "./absent", *words[2:]]) == 1
    assert "there is no folder ./absent" in capsys.readouterr().err
