"""What `make demo`, `make cluster` and `make test` do before and after their work."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from devcluster import preflight
from devcluster.client import OPERATOR_NAMESPACE, Client
from devcluster.setup.cache import CHECKOUT, Part, SetupError
from tests.support.processes import eventually


def processes_naming(folder):
    named = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            named += [process.name] if bytes(folder) in (process / "cmdline").read_bytes() else []
        except OSError:
            continue
    return named


@contextlib.contextmanager
def started(folder, ending):
    """Start a bare cluster with its files in `folder`, then signal it. Nothing may be left."""
    with subprocess.Popen(
        [sys.executable, "-m", "devcluster", "cluster"],
        cwd=CHECKOUT,
        env=os.environ | {"TMPDIR": str(folder)},
        stdout=subprocess.PIPE,
        text=True,
        # A shell starts a background job, such as a CI run, with this signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.send_signal(ending)
            process.wait()
    eventually(lambda: not processes_naming(folder))


@pytest.mark.cluster
@pytest.mark.wide
def test_the_bare_cluster_has_the_chart_and_nothing_else_until_ctrl_c(tmp_path):
    with started(tmp_path, signal.SIGINT) as process:
        exports = next(line for line in process.stdout if "export" in line)
        cluster = Client(Path(re.search(r"KUBECONFIG=(\S+)", exports)[1]))
        found = cluster.get("sid,pods", "--all-namespaces")["items"]
        assert {one["metadata"]["namespace"] for one in found} == {OPERATOR_NAMESPACE}
        shell = ["sh", "-ec", f"{exports}\nkubectl kvseal --help; helm list --all-namespaces"]
        assert "deployed" in subprocess.check_output(shell, text=True)
    assert (process.returncode, list(tmp_path.glob("devcluster-*"))) == (130, [])


@pytest.mark.cluster
def test_a_cluster_that_is_killed_leaves_nothing_running(tmp_path):
    with started(tmp_path, signal.SIGKILL):
        eventually(lambda: len(processes_naming(tmp_path / "devcluster-")) >= 4, timeout=300)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (("platform.system", lambda: "Darwin"), "needs Linux"),
        (("platform.machine", lambda: "riscv64"), "no build for riscv64"),
        (("shutil.which", lambda _: None), "install util-linux"),
        (("devcluster.preflight._can_unshare", lambda: False), "user namespaces"),
        (("devcluster.preflight.PYTHONS", ((3, 0), (3, 1))), "needs Python"),
        (("devcluster.preflight.MEMORY_GB", 10**6), "GB of memory"),
    ],
)
def test_a_machine_that_cannot_run_it_is_told_what_is_missing(monkeypatch, capsys, fault, named):
    assert preflight.main("demo") == 0
    monkeypatch.setattr(*fault)
    assert preflight.main("demo") == 1
    assert named in capsys.readouterr().err


def test_the_unit_tier_asks_for_no_engine_no_cluster_and_little_memory(
    monkeypatch, capsys, tmp_path
):
    monkeypatch.setenv("KVSEAL_DEV_CACHE", str(tmp_path))
    monkeypatch.setattr("devcluster.preflight.MEMORY_GB", 10**6)
    monkeypatch.setattr("devcluster.preflight.DISK_GB", 0)
    assert preflight.main("unit") == 0
    said = capsys.readouterr().out
    assert [part for part in ("PyTorch", "vLLM", "Kubernetes") if part in said] == ["PyTorch"]


@pytest.mark.engine
def test_a_cold_run_says_what_it_will_download(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("KVSEAL_DEV_CACHE", str(tmp_path / "cache"))
    preflight.main("demo")
    said = capsys.readouterr().out
    assert all(part in said for part in ("vLLM", "Kubernetes", "SmolLM2", str(tmp_path)))
    assert not (tmp_path / "cache").exists()


def test_an_interrupted_download_is_not_taken_for_a_whole_one(monkeypatch, tmp_path):
    monkeypatch.setenv("KVSEAL_DEV_CACHE", str(tmp_path))
    attempts = []

    def build(folder):
        attempts.append(list(folder.iterdir()))
        (folder / "half").touch()
        if len(attempts) == 1:
            raise ConnectionError("the network went away")

    part = Part("thing", "a thing", 1, "recipe", build)
    with pytest.raises(SetupError, match="could not install a thing: the network went away"):
        part.ensure()
    assert part.ensure() == part.ensure()
    assert attempts == [[], []]
