"""`kvseal measure` against a real S3 server and a hub mirror, both on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from devcluster.setup.programs import program
from kvseal.provenance.download import JOURNAL
from kvseal.provenance.fingerprint import fingerprint
from tests.operator.space import STAND_IN, write_model
from tests.support.processes import eventually, free_port, listening, running

COMMIT = "c" * 40

# One worker starts the servers.
pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("fetch")]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A model, and the env that leads to it as s3://bucket/llm and as hf://acme/private."""
    root = tmp_path_factory.mktemp("served")
    for folder in (root / "bucket" / "llm", root / "hub" / COMMIT):
        (write_model(folder, "weights") / "README.md").write_text("inert")
    write_model(root / "bucket" / "llm2", "another model, whose name starts alike")
    (root / "hub" / "main").write_text(COMMIT)
    s3, hub = free_port(), free_port()
    bucket = [
        program("rclone"),
        "serve",
        "s3",
        root,
        f"--addr=127.0.0.1:{s3}",
        "--dir-cache-time=0",
    ]
    mirror = [sys.executable, STAND_IN / "hub.py", root / "hub", "127.0.0.1", hub, "hf_right"]
    with (
        running([*bucket, "--auth-key=reader,right-secret"], root / "log"),
        running(mirror, root / "log"),
    ):
        eventually(lambda: listening(s3) and listening(hub))
        env = {
            "HOME": str(root),
            "PATH": os.defpath,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "reader",
            "AWS_SECRET_ACCESS_KEY": "right-secret",
            "HF_ENDPOINT": f"http://127.0.0.1:{hub}",
            "HF_TOKEN": "hf_right",
        }
        yield fingerprint(root / "bucket" / "llm"), env


@pytest.fixture
def measure(served, tmp_path):
    def run(uri, *flags, **env):
        (tmp_path / "out").mkdir(exist_ok=True)
        command = [Path(sys.executable).with_name("kvseal"), "measure", uri, tmp_path / "out"]
        subprocess.run([*command, "--report", tmp_path / "report", *flags], env=served[1] | env)
        return json.loads((tmp_path / "report").read_text())

    return run


@pytest.mark.parametrize(
    ("uri", "commit"), [("s3://bucket/llm", None), ("hf://acme/private", COMMIT)]
)
def test_a_download_holds_exactly_the_files_that_are_measured(
    served, measure, tmp_path, uri, commit
):
    model = served[0]
    assert measure(uri) == {
        "weights": model.weights,
        "tokenizer": model.tokenizer,
        "commit": commit,
        "size": sum(file.stat().st_size for file in (tmp_path / "out").glob("[!.]*")),
    }
    files = {file.name for file in (tmp_path / "out").iterdir()}
    assert files == {"model.safetensors", "config.json", "tokenizer.json", JOURNAL}


@pytest.mark.parametrize(
    ("uri", "env", "cause"),
    [
        ("s3://bucket/llm", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
        ("s3://bucket/nothing", {}, "holds no model files"),
        ("hf://acme/private", {"HF_TOKEN": "hf_wrong"}, "401"),
        ("hf://acme/private@gone", {}, "404"),
        ("hf://acme/../private", {}, "must be hf://"),
    ],
)
def test_a_failure_is_reported_with_its_cause_and_no_credential(measure, uri, env, cause):
    error = measure(uri, **env)["error"]
    assert cause in error
    assert "wrong" not in error


def test_a_buckets_file_is_downloaded_again_only_if_it_has_changed(served, measure, tmp_path):
    bucket = write_model(Path(served[1]["HOME"], "bucket", "changing"), "old")
    measure("s3://bucket/changing")
    unchanged = (tmp_path / "out" / "config.json").stat()
    (bucket / "model.safetensors").write_text("newer")
    assert measure("s3://bucket/changing")["weights"] == fingerprint(bucket).weights
    assert os.path.samestat(unchanged, (tmp_path / "out" / "config.json").stat())


def test_a_damaged_copy_in_the_cache_is_replaced(served, measure, tmp_path):
    size = measure("s3://bucket/llm", "--cache=model")["size"]
    assert size == sum(file.stat().st_size for file in tmp_path.glob("out/*/[!.]*"))
    (kept,) = (tmp_path / "out").iterdir()
    (kept / "model.safetensors").write_text("damaged")
    measure("s3://bucket/llm", "--cache=model")
    assert [fingerprint(folder) for folder in (tmp_path / "out").iterdir()] == [served[0]]


def test_a_pod_refuses_a_bucket_that_changed_after_it_was_measured(measure, tmp_path):
    report = measure("s3://bucket/llm", "--cache=model", "--want", tmp_path / "out" / "other")
    assert "no longer what was measured" in report["error"]
