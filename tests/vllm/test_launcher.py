"""Starts that must fail, each with its cause as the last line. None gets as far as serving."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from dataclasses import asdict

import pytest

from devcluster.setup.models import tiny_model
from kvseal.core.errors import KvsealError
from kvseal.core.pod import Pod
from kvseal.engines.launch.verification import Verification
from kvseal.provenance.fingerprint import fingerprint
from tests.vllm.pod import engine_env, launcher, mount, python

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def measured():
    return asdict(fingerprint(tiny_model()))


@pytest.fixture
def env(runtime, home, measured, tmp_path):
    return engine_env(home, PYTHONPATH=runtime, **mount(tmp_path, **measured))


@pytest.fixture
def path(sockets):
    yield sockets / "engine.sock"
    (sockets / "engine.sock").unlink(missing_ok=True)


@pytest.fixture
def model(tmp_path):
    """The model as links, of which a test may replace any."""
    (folder := tmp_path / "model").mkdir()
    for file in tiny_model().iterdir():
        (folder / file.name).symlink_to(file)
    return folder


def rewrite(file, suffix):
    content = file.read_bytes() + suffix
    file.unlink()
    file.write_bytes(content)


def last_line(command, env):
    """Of a start that must fail. If it serves instead, none of its processes is left behind."""
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, start_new_session=True, **streams) as process:
        try:
            _, errors = process.communicate(timeout=300)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 1, errors
    return errors.splitlines()[-1]


@pytest.mark.parametrize(
    ("file", "part"), [("config.json", "weights"), ("tokenizer.json", "tokenizer")]
)
def test_a_model_that_differs_from_its_stamps_is_not_served(env, path, model, file, part):
    rewrite(model / file, b"\n")
    line = last_line(launcher(path, model=model), env)
    assert line.startswith(f"kvseal: {model} is not the model that was measured: its {part} hash")


def test_a_file_that_changes_between_the_hash_and_the_load_is_noticed(env, model):
    verification = Verification(model, Pod.from_env(env).provenance, on_failure=pytest.fail)
    verification.finish()
    rewrite(model / "config.json", b"")
    with pytest.raises(KvsealError, match=r"config\.json changed while the engine was loading"):
        verification.finish()


def test_a_mismatch_names_the_files_that_were_written_after_the_measurement(env, path, model):
    rewrite(model / "config.json", b"\n")
    os.utime(model / "config.json", (later := time.time() + 100, later))
    line = last_line(launcher(path, model=model), env | {"KVSEAL_MEASURED_AT": str(int(later))})
    assert "(modified since: config.json)" in line


def test_a_draft_model_must_be_given_just_if_it_is_stamped_and_must_match(env, path, model):
    given, stamped = launcher(path, draft=model), env | {"KVSEAL_DRAFT": "0" * 64}
    assert "KVSEAL_DRAFT is not set" in last_line(given, env)
    assert "there is no --draft" in last_line(launcher(path), stamped)
    assert f"{model} is not the draft model that was measured" in last_line(given, stamped)


def test_a_missing_model_folder_is_named(env, path, tmp_path):
    assert str(tmp_path / "nowhere") in last_line(launcher(path, model=tmp_path / "nowhere"), env)


def test_a_refused_flag_is_named(env, path):
    assert "--enable-log-requests" in last_line(launcher(path, "--enable_log_req"), env)


def test_a_refused_variable_is_named(env, path):
    assert "VLLM_SERVER_DEV_MODE" in last_line(launcher(path), env | {"VLLM_SERVER_DEV_MODE": "1"})


@pytest.mark.wide
def test_a_resolved_setting_is_refused_before_the_model_loads(env, path):
    line = last_line(launcher(path, "--load-format", "dummy"), env)
    assert line.startswith("kvseal: --load-format dummy is refused")


def test_a_missing_stamp_is_named(env, path):
    assert "KVSEAL_REVISION is not set" in last_line(launcher(path), env | {"KVSEAL_REVISION": ""})


@pytest.mark.parametrize(
    "seconds", ["0", "10m", "-1", "1.5", "9" * 5000], ids=lambda text: text[:4]
)
def test_a_self_test_interval_that_is_no_count_of_seconds_is_refused(env, path, seconds):
    line = last_line(launcher(path), env | {"KVSEAL_SELF_TEST_SECONDS": seconds})
    assert "KVSEAL_SELF_TEST_SECONDS must be a whole number" in line


def test_a_store_url_that_is_not_valid_is_refused_at_once(env, path):
    line = last_line(launcher(path), env | {"KVSEAL_STORE_URL": "ftp://me:hunter2@127.0.0.1"})
    assert "URL" in line
    assert "hunter2" not in line
    assert not path.exists()


def test_a_socket_that_is_in_use_is_left_alone(env, path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(os.fspath(path))
        server.listen()
        assert "another server is listening" in last_line(launcher(path), env)
    assert path.is_socket()


def test_a_file_in_the_sockets_place_is_left_alone(env, path):
    path.write_text("mine")
    assert "is not a socket" in last_line(launcher(path), env)
    assert path.read_text() == "mine"


def test_the_cause_in_a_child_process_outranks_its_effects(env):
    child = "from kvseal.engines.launch import fatal; fatal.record(ValueError('the\\\\ncause'))"
    parent = f"""
import subprocess, sys
from kvseal.engines.launch import fatal
fatal.print_at_exit()
subprocess.run([sys.executable, "-c", "{child}"])
with fatal.recording():
    raise RuntimeError("an effect")
"""
    assert last_line([python(), "-c", parent], env) == "kvseal: ValueError: the cause"
